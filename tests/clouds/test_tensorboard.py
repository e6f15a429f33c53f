"""Stock TensorBoard follows a live run from segment to segment."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest

import stepscope
from stepscope.api import syncing
from stepscope.storage.uris import open_store
from tests.helpers import free_port, get, remote_points, wait_until

pytestmark = pytest.mark.cloud


@contextmanager
def tensorboard(logdir, *options):
    """Gives a function that returns the points of ``loss`` that it shows."""
    port = free_port()
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", f"--port={port}"]
    command += ["--host=127.0.0.1", "--reload_interval=1", *options]
    url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars"

    def shown():
        with suppress(OSError):
            _, rows = get(url, run="run", tag="loss")
            return [(step, value) for _, step, value in rows or ()]
        return []

    # Its S3 client has a variable of its own.
    env = os.environ | {"S3_ENDPOINT": os.environ.get("AWS_ENDPOINT_URL", "")}
    # ocifs lists a folder once, and would never show TensorBoard a new file.
    oci = json.loads(env.get("FSSPEC_OCI", "{}")) | {"use_listings_cache": False}
    env["FSSPEC_OCI"] = json.dumps(oci)
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as process:
        try:
            yield shown
        finally:
            process.kill()  # it does not always obey SIGTERM


@pytest.mark.parametrize(("name", "synced"), [("s3", False), ("oci", False), ("s3", True)])
def test_it_shows_every_point_of_a_run_of_many_segments(
    use_service, tmp_path, monkeypatch, name, synced
):
    monkeypatch.setattr(syncing, "FOLLOW_INTERVAL", 0.1)
    logdir, logged = f"{use_service(name).uri}/{tmp_path.name}", []
    with ExitStack() as stack:
        recorder = stack.enter_context(stepscope.start(f"{logdir}/run"))
        if synced:
            stack.enter_context(stepscope.sync(logdir, tmp_path, follow=True))
        board = tensorboard(tmp_path, "--load_fast=true") if synced else tensorboard(logdir)
        shown = stack.enter_context(board)
        for upload in range(64):
            for step in range(len(logged), len(logged) + 10):
                recorder.log({"loss": 1000 - step})
                logged.append((step, 1000 - step))
            recorder.flush()
            wait_until(lambda: len(remote_points(recorder.uri)) == len(logged))
            if upload % 9 == 0:
                wait_until(lambda: shown() == logged, 90)
    assert sum("tfevents" in path for path in open_store(logdir).scan()) > 10
