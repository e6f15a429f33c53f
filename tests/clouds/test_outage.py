import time
from contextlib import ExitStack

import pytest

import stepscope
from tests.helpers import points, remote_points, wait_until

pytestmark = pytest.mark.cloud


def test_twenty_seconds_without_any_store_cost_no_step_and_no_point(use_service, spool, capfd):
    services = [use_service(name) for name in ("s3", "gs", "az", "oci")]
    recorders = [stepscope.start(f"{service.uri}/outage", rules=[]) for service in services]
    steps = 0

    def train_for(seconds):
        nonlocal steps
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for recorder in recorders:
                recorder.log({"loss": 1})
                recorder.flush()
            steps += 1
            time.sleep(0.05)

    train_for(1)
    with ExitStack() as outage:
        for service in services:
            outage.enter_context(service.gate.down())
        train_for(20)  # a call that waited for a store would never return
    for recorder in recorders:
        wait_until(lambda uri=recorder.uri: len(remote_points(uri)) == steps, 90)
    train_for(1)
    for recorder in recorders:
        recorder.close()
        assert points(recorder.uri, history="all") == [(step, 1) for step in range(steps)]
    assert list(spool.iterdir()) == []
    said = capfd.readouterr().err.splitlines()
    assert all(line.startswith("stepscope") for line in said), said
    assert len(said) <= 2 * len(services)
