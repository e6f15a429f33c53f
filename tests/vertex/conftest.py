import uuid
from typing import NamedTuple
from urllib.request import urlopen

import pytest
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_ndarray

import stepscope
from stepscope.storage import retries
from stepscope.vertex import sending, service, uploading
from tests.clouds.conftest import start_service, use_service  # noqa: F401
from tests.clouds.services import BUCKET


class Series(NamedTuple):
    plugin: str
    plugin_data: bytes
    values: dict
    wall_times: dict


class Cloud:
    """A fake service and its bucket, and what has arrived in them."""

    place = ("my-project", "us-central1", "team", "exp")
    uri = "vertex://" + "/".join(place)

    def __init__(self, fake, storage):
        self.fake, self.storage = fake, storage

    def upload(self, logdir, experiment="exp", *, follow=False):
        return stepscope.vertex.upload(logdir, *self.place[:3], experiment, follow=follow)

    def series(self, experiment="exp"):
        """By the display names of run and series. Blobs are read with Google's own client."""
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import storage

        bucket = storage.Client("my-project", AnonymousCredentials()).bucket(BUCKET)
        folder = self.fake.blob_prefix.partition("/")[2]

        def value(series, point):
            if point.HasField("scalar"):
                return point.scalar.value
            if point.HasField("tensor"):
                return make_ndarray(TensorProto.FromString(point.tensor.value))
            path = "{}/tensorboard-{}/{}/{}/{}".format(folder, *series.name.split("/")[5::2])
            ids = [blob.id for blob in point.blobs.values]
            assert len(set(ids)) == len(ids)
            return {each: bucket.blob(f"{path}/{each}").download_as_bytes() for each in ids}

        with self.fake.lock:
            return {
                (run.display_name, series.display_name): Series(
                    series.plugin_name,
                    series.plugin_data,
                    {step: value(series, point) for step, point in points},
                    {step: point.wall_time.ToNanoseconds() / 1e9 for step, point in points},
                )
                for run in self.fake.named("runs")
                if f"/experiments/{experiment}/" in run.name
                for series in self.fake.children(run.name)
                if (points := sorted(self.fake.points[series.name].items()))
            }

    def values(self, tag="loss", run="default", experiment="exp"):
        found = self.series(experiment).get((run, tag))
        return found.values if found else {}


@pytest.fixture
def cloud(use_service, monkeypatch):  # noqa: F811
    storage = use_service("gs")  # it refuses to start outside a loopback-only namespace
    from tests.vertex.fake import Tensorboards, serve

    fake = Tensorboards(f"{BUCKET}/{uuid.uuid4().hex}")
    server, address = serve(fake)
    monkeypatch.setenv("STEPSCOPE_VERTEX_EMULATOR_HOST", address)
    monkeypatch.setattr(retries, "PAUSES", (0.01, 0.01, 0.05))
    monkeypatch.setattr(service, "PAUSE", 0)
    monkeypatch.setattr(sending, "WIDTH", 4)  # the emulator lets only five connections wait
    monkeypatch.setattr(uploading, "INTERVAL", 0.05)
    yield Cloud(fake, storage)
    server.stop(0)
    urlopen(f"{storage.gate.url}/wipe?keep-buckets=true").close()  # each object slows it down


@pytest.fixture
def failure():
    from tests.vertex.fake import Failure

    return Failure
