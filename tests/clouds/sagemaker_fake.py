"""SageMaker training and its CloudWatch logs on loopback. S3, STS and IAM are moto's.

Each instance is a process of the real ``sagemaker-training`` package, with an ``/opt/ml`` of its
own. Jobs do not check their role, and there is no smdistributed.
"""

import json
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3

from tests.clouds.containers import Container, Throttle, container_env
from tests.helpers import free_port

ROLE = "arn:aws:iam::123456789012:role/training"
LOG_GROUP = "/aws/sagemaker/TrainingJobs"
UPLOADED = {
    "TensorBoardOutputConfig": ("tensorboard", "tensorboard-output"),
    "DebugHookConfig": ("tensors", "debug-output"),
    "ProfilerConfig": ("profiler", "profiler-output"),
}
PAGE = 400


class Refusal(Exception):
    """Its arguments are the error's code and message."""


class SageMakerFake(ThreadingHTTPServer):
    def __init__(self, folder, aws_env):
        super().__init__(("127.0.0.1", 0), _Handler)
        url = f"http://127.0.0.1:{self.server_port}"
        self.env = aws_env | {
            "AWS_ENDPOINT_URL_SAGEMAKER": url,
            "AWS_ENDPOINT_URL_CLOUDWATCH_LOGS": url,
        }
        self.folder, self.jobs, self.throttle = folder, {}, Throttle(every=15)
        self.denied = {}
        """For each operation that is to be refused, the permission that is said to be missing."""
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        session = boto3.Session(**keys, region_name="us-east-1")
        self.s3 = session.client("s3", endpoint_url=aws_env["AWS_ENDPOINT_URL"])
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def add(self, name, status="Completed", **request):
        """A job that someone else launched, and that is not run. Change its ``state`` at will."""
        job = self.jobs[name] = TrainingJob(self, {"TrainingJobName": name, **request})
        job.state = {"TrainingJobStatus": status, "SecondaryStatus": status}
        return job

    def server_close(self):
        for job in self.jobs.values():
            for container in job.containers:
                container.stop(grace=0)
        self.shutdown()
        super().server_close()

    def CreateTrainingJob(self, request):
        if (name := request["TrainingJobName"]) in self.jobs:
            raise Refusal("ResourceInUse", "Training job names must be unique")
        self.jobs[name] = TrainingJob(self, request)
        threading.Thread(target=self.jobs[name].run, daemon=True).start()
        return {"TrainingJobArn": f"arn:aws:sagemaker:us-east-1:123456789012:training-job/{name}"}

    def DescribeTrainingJob(self, request):
        job = self._job(request)
        return job.request | job.state

    def StopTrainingJob(self, request):
        job = self._job(request)
        if (status := job.state["TrainingJobStatus"]) != "InProgress":
            raise Refusal("ValidationException", f"The training job is in status {status}.")
        job.state = {"TrainingJobStatus": "Stopping", "SecondaryStatus": "Stopping"}
        job.stopping.set()
        return {}

    def CreatePresignedDomainUrl(self, request):
        host = f"{request['DomainId']}.studio.us-east-1.sagemaker.aws"
        return {"AuthorizedUrl": f"https://{host}/auth?token={request['UserProfileName']}"}

    def DescribeUserProfile(self, request):
        return {"UserSettings": {}}

    def DescribeDomain(self, request):
        return {"DefaultUserSettings": {"ExecutionRole": f"{ROLE}-of-{request['DomainId']}"}}

    def DescribeLogStreams(self, request):
        """One stream a page."""
        if request["logGroupName"] != LOG_GROUP or not (streams := self._streams()):
            raise Refusal("ResourceNotFoundException", "The specified log group does not exist.")
        names = [name for name in streams if name.startswith(request["logStreamNamePrefix"])]
        at = int(request.get("nextToken", 0))
        more = {"nextToken": str(at + 1)} if names[at + 1 :] else {}
        return {"logStreams": [{"logStreamName": name} for name in names[at : at + 1]], **more}

    def GetLogEvents(self, request):
        """A full page is followed by an empty one. At the end, the token comes back as it went."""
        lines = self._streams()[request["logStreamName"]]
        token = request.get(
            "nextToken", "f/0" if request.get("startFromHead") else f"f/{len(lines)}"
        )
        kind, at = token.split("/")
        page = [] if kind == "gap" else lines[int(at) : int(at) + PAGE]
        events = [{"timestamp": int(when * 1000), "message": text} for when, text in page if text]
        kind = "gap" if len(page) == PAGE else "f"
        return {"events": events, "nextForwardToken": f"{kind}/{int(at) + len(page)}"}

    def _job(self, request):
        if request["TrainingJobName"] not in self.jobs:
            raise Refusal("ValidationException", "Requested resource not found.")
        return self.jobs[request["TrainingJobName"]]

    def _streams(self):
        return {
            f"{name}/algo-{number}-1700000000": container.lines
            for name, job in list(self.jobs.items())
            for number, container in enumerate(job.containers, 1)
            if container.lines
        }


class TrainingJob:
    def __init__(self, service, request):
        self.request, self.containers, self.stopping = request, [], threading.Event()
        self.state = {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Starting"}
        self._service, self._name, self._sent = service, request["TrainingJobName"], {}

    def run(self):
        count, port = self.request["ResourceConfig"]["InstanceCount"], free_port()
        hosts = [f"127.0.0.{number + 1}" for number in range(count)]
        roots = [self._service.folder / self._name / host for host in hosts]
        self.containers = [self._start(root, hosts, port) for root in roots]
        if not self.stopping.is_set():
            self.state = self.state | {"SecondaryStatus": "Training"}
        while not self.stopping.wait(0.3):
            codes = [container.exit_code for container in self.containers]
            self._upload(roots)
            if any(codes) or None not in codes:
                break
        failed = [root for root, each in zip(roots, self.containers, strict=True) if each.exit_code]
        for container in self.containers:
            container.stop()
        self._upload(roots)
        status = "Stopped" if self.stopping.is_set() else "Failed" if failed else "Completed"
        state = {"TrainingJobStatus": status, "SecondaryStatus": status}
        if status == "Failed":
            text = (failed[0] / "output" / "failure").read_text()[:1024]
            state["FailureReason"] = f"AlgorithmError: {text}, exit code: 1"
        # Dated back, as these logs never lag, and so a reader need not wait for them.
        self.state = state | {"TrainingEndTime": time.time() - 4.5}

    def _start(self, root, hosts, port):
        channels = self.request.get("InputDataConfig", [])
        config = {
            "hyperparameters": self.request.get("HyperParameters", {}),
            "inputdataconfig": {each["ChannelName"]: {} for each in channels},
            "resourceconfig": {"current_host": root.name, "hosts": hosts},
        }
        for name in UPLOADED.keys() & self.request.keys():
            config[name.lower()] = self.request[name] | {"LocalPath": str(self._local(root, name))}
        for folder in "input/config", "model", "output/data":
            (root / folder).mkdir(parents=True)
        for name, content in config.items():
            (root / "input" / "config" / f"{name}.json").write_text(json.dumps(content))
        for channel in channels:
            uri = channel["DataSource"]["S3DataSource"]["S3Uri"]
            self._download(uri, root / "input" / "data" / channel["ChannelName"])
        shutil.copy(Path(__file__).with_name("sagemaker_container.py"), root)
        env = container_env(root) | self._service.env | self.request.get("Environment", {})
        env |= {"SAGEMAKER_BASE_DIR": str(root), "TRAINING_JOB_NAME": self._name}
        env |= {"SAGEMAKER_TRAINING_MODULE": "sagemaker_container:main"}
        env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(port)}  # for a lone host
        train = "from sagemaker_training import trainer; trainer.train()"
        return Container([sys.executable, "-c", train], env, root)

    def _local(self, root, config):
        path = self.request[config].get("LocalPath", f"/opt/ml/output/{UPLOADED[config][0]}")
        return root / os.path.relpath(path, "/opt/ml")

    def _download(self, uri, folder):
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        s3 = self._service.s3
        for item in s3.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", ()):
            path = folder / item["Key"].removeprefix(prefix).lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            s3.download_file(bucket, item["Key"], str(path))

    def _upload(self, roots):
        for config, (_, suffix) in UPLOADED.items():
            if not (uri := self.request.get(config, {}).get("S3OutputPath")):
                continue
            place = f"{uri.removeprefix('s3://').rstrip('/')}/{self._name}/{suffix}"
            bucket, _, prefix = place.partition("/")
            for folder in (self._local(root, config) for root in roots):
                for path in sorted(folder.rglob("*")):
                    with suppress(FileNotFoundError, IsADirectoryError):
                        if (data := path.read_bytes()) != self._sent.get(path):
                            key = f"{prefix}/{path.relative_to(folder)}"
                            self._service.s3.put_object(Bucket=bucket, Key=key, Body=data)
                            self._sent[path] = data


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        operation = self.headers["X-Amz-Target"].partition(".")[2]
        try:
            if self.server.throttle.refuses():
                raise Refusal("ThrottlingException", "Rate exceeded")
            if permission := self.server.denied.get(operation):
                message = f"User: someone is not authorized to perform: {permission} on resource: x"
                raise Refusal("AccessDeniedException", message)
            status, reply = 200, getattr(self.server, operation)(request)
        except Refusal as refusal:
            status, reply = 400, dict(zip(["__type", "message"], refusal.args, strict=True))
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/x-amz-json-1.1")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)
