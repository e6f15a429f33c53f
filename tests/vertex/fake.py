"""Vertex AI's TensorBoard service on loopback, held to the limits that Google documents."""

import random
import re
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from google.cloud.aiplatform_v1 import types
from google.longrunning.operations_pb2 import GetOperationRequest, Operation
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

PROJECT, NUMBER, LOCATION = "my-project", "4711", "us-central1"
_VALUES = {1: "scalar", 2: "tensor", 3: "blobs"}
_PASSING = ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "INTERNAL", "DEADLINE_EXCEEDED"]


class Failure(Exception):
    def __init__(self, code, message, reason=None):
        self.code, self.message, self.reason = code, message, reason

    def status(self):
        status = status_pb2.Status(code=grpc.StatusCode[self.code].value[0], message=self.message)
        if self.reason:
            status.details.add().Pack(error_details_pb2.ErrorInfo(reason=self.reason))
        return rpc_status.to_status(status)


def check(condition, message, code="INVALID_ARGUMENT"):
    if not condition:
        raise Failure(code, message)


class Fake:
    """Each method that is named like an RPC is one, on plain protobuf messages."""

    service = ""

    def __init__(self):
        self.calls = Counter()
        self.failure = None
        """What every call gets, or a function of the method and request that may raise it."""
        self.fail_every = 0
        """If set, one call in so many fails: in turn before and after it has taken effect."""
        self.lock = threading.RLock()

    def handlers(self):
        methods = {
            name: grpc.unary_unary_rpc_method_handler(
                partial(self._answer, name),
                getattr(types, f"{name}Request").pb().FromString,
                lambda reply: reply.SerializeToString(),
            )
            for name in dir(self)
            if name[0].isupper()
        }
        return [grpc.method_handlers_generic_handler(self.service, methods)]

    def _answer(self, name, request, context):
        try:
            if isinstance(failure := self.failure, Failure):
                raise failure
            if failure:
                failure(name, request)
            with self.lock:
                self.calls[name] += 1
                turn, rest = divmod(self.calls.total(), self.fail_every or 10**9)
                check(rest or turn % 2, "Try again.", _PASSING[turn // 2 % 4])
                reply = getattr(self, name)(request)
                check(rest, "The answer was lost.", "UNAVAILABLE")
                return type(reply).FromString(reply.SerializeToString())
        except Failure as failure:
            context.abort_with_status(failure.status())


def serve(*fakes, certificate=None):
    handlers = [handler for fake in fakes for handler in fake.handlers()]
    server = grpc.server(ThreadPoolExecutor(8, "fake"), handlers)
    if certificate:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([certificate]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, f"127.0.0.1:{port}"


class Tensorboards(Fake):
    service = "google.cloud.aiplatform.v1.TensorboardService"

    def __init__(self, blob_prefix):
        super().__init__()
        self.blob_prefix = blob_prefix
        self.resources = {}
        self.points = defaultdict(dict)
        self.written = 0
        self.page_size = 3
        self.operations = {}
        self.creates_slowly = False

    def children(self, parent):
        with self.lock:
            found = self.resources.items()
            return [each for name, each in found if name.rsplit("/", 2)[0] == parent]

    def named(self, kind):
        with self.lock:
            return [each for name, each in self.resources.items() if name.split("/")[-2] == kind]

    def ListTensorboards(self, request):
        found = self.children(self._location(request.parent))
        return self._page(types.ListTensorboardsResponse, "tensorboards", found, request)

    def CreateTensorboard(self, request):
        instance = request.tensorboard
        check(instance.display_name, "A display name is required.")
        instance.name = f"{self._location(request.parent)}/tensorboards/{self._new_id()}"
        instance.blob_storage_path_prefix = self.blob_prefix
        self.resources[instance.name] = instance
        (response := Any()).Pack(instance)
        name = f"{instance.name}/operations/1"
        self.operations[name] = Operation(name=name, done=True, response=response)
        return Operation(name=name) if self.creates_slowly else self.operations[name]

    def handlers(self):
        get = grpc.unary_unary_rpc_method_handler(
            lambda request, _: self.operations[request.name],
            GetOperationRequest.FromString,
            Operation.SerializeToString,
        )
        service = "google.longrunning.Operations"
        polling = grpc.method_handlers_generic_handler(service, {"GetOperation": get})
        return [*super().handlers(), polling]

    def ListTensorboardExperiments(self, request):
        reply = types.ListTensorboardExperimentsResponse
        return self._list(reply, "tensorboard_experiments", request)

    def CreateTensorboardExperiment(self, request):
        return self._create(request, "tensorboard_experiment", "experiments")

    def ListTensorboardRuns(self, request):
        return self._list(types.ListTensorboardRunsResponse, "tensorboard_runs", request)

    def CreateTensorboardRun(self, request):
        return self._create(request, "tensorboard_run", "runs")

    def ListTensorboardTimeSeries(self, request):
        reply = types.ListTensorboardTimeSeriesResponse
        return self._list(reply, "tensorboard_time_series", request)

    def CreateTensorboardTimeSeries(self, request):
        series = request.tensorboard_time_series
        check(series.value_type in _VALUES, "A value type is required.")
        check(len(series.plugin_data) <= 65_000, "The plugin data is too large.")
        request.tensorboard_time_series_id = request.tensorboard_time_series_id or self._new_id()
        return self._create(request, "tensorboard_time_series", "timeSeries", "INVALID_ARGUMENT")

    def UpdateTensorboardTimeSeries(self, request):
        series = self._get(request.tensorboard_time_series.name)
        check(not {"value_type", "plugin_name"} & {*request.update_mask.paths}, "It is immutable.")
        request.update_mask.MergeMessage(request.tensorboard_time_series, series)
        return series

    def ExportTensorboardTimeSeriesData(self, request):
        points = list(self.points[self._get(request.tensorboard_time_series).name].values())
        random.Random(0).shuffle(points)
        reply = types.ExportTensorboardTimeSeriesDataResponse
        return self._page(reply, "time_series_data_points", points, request, 50)

    def WriteTensorboardRunData(self, request):
        run, data = self._get(request.tensorboard_run), request.time_series_data
        check(request.ByteSize() <= 64 << 10, "The request is too large.")
        check(0 < sum(len(each.values) for each in data) <= 5000, "Too many points, or none.")
        writes = {}
        for each in data:
            series = self._get(f"{run.name}/timeSeries/{each.tensorboard_time_series_id}")
            check(each.value_type == series.value_type, "The value type is not the series'.")
            for point in each.values:
                check(point.WhichOneof("value") == _VALUES[each.value_type], "The wrong value.")
                check(len(point.tensor.value) <= 16 << 10, "The tensor is too large.")
                check(0 <= point.wall_time.nanos < 10**9, "The time is invalid.")
                check(0 <= point.wall_time.seconds < 253_402_300_800, "The time is invalid.")
                check((series.name, point.step) not in writes, "A step is there twice.")
                writes[series.name, point.step] = point
        for (name, step), point in writes.items():
            self.points[name][step] = point
        self.written += len(writes)
        return types.WriteTensorboardRunDataResponse.pb()()

    def _location(self, parent):
        _, project, _, location = parent.split("/")
        # What a host that serves no such region answers.
        check(location == LOCATION, "Received http2 header with status: 404", "UNIMPLEMENTED")
        if project not in (PROJECT, NUMBER):
            message = f"Permission denied on resource project {project}."
            raise Failure("PERMISSION_DENIED", message, "CONSUMER_INVALID")
        return f"projects/{NUMBER}/locations/{location}"

    def _new_id(self):
        return str(1000 + len(self.resources))

    def _get(self, name):
        check(name in self.resources, f"{name} is not found.", "NOT_FOUND")
        return self.resources[name]

    def _create(self, request, field, kind, taken="ALREADY_EXISTS"):
        resource, new_id = getattr(request, field), getattr(request, f"{field}_id")
        check(re.fullmatch(r"[a-z0-9][a-z0-9-]{0,127}", new_id), f"{new_id!r} is no legal id.")
        check(resource.display_name, "A display name is required.")
        resource.name = f"{self._get(request.parent).name}/{kind}/{new_id}"
        others = {each.display_name for each in self.children(request.parent)}
        is_free = resource.name not in self.resources and resource.display_name not in others
        check(is_free, f"{resource.display_name} already exists.", taken)
        return self.resources.setdefault(resource.name, resource)

    def _list(self, reply, field, request):
        return self._page(reply, field, self.children(self._get(request.parent).name), request)

    def _page(self, reply, field, items, request, scale=1):
        start = int(request.page_token or 0)
        end = start + min(request.page_size or 50, self.page_size * scale)
        token = str(end) if end < len(items) else ""
        return reply.pb()(**{field: items[start:end]}, next_page_token=token)


class Metadata(Fake):
    """What Google's SDK needs to start a run and log its parameters."""

    service = "google.cloud.aiplatform.v1.MetadataService"

    def __init__(self):
        super().__init__()
        self.contexts = {}

    def GetMetadataStore(self, request):
        return types.MetadataStore.pb()(name=request.name)

    def GetArtifact(self, request):
        raise Failure("NOT_FOUND", "There is no such artifact.")

    def GetContext(self, request):
        check(request.name in self.contexts, "There is no such context.", "NOT_FOUND")
        return self.contexts[request.name]

    def CreateContext(self, request):
        request.context.name = f"{request.parent}/contexts/{request.context_id}"
        return self.contexts.setdefault(request.context.name, request.context)

    def UpdateContext(self, request):
        self.contexts[request.context.name] = request.context
        return request.context

    def AddContextChildren(self, request):
        return types.AddContextChildrenResponse.pb()()
