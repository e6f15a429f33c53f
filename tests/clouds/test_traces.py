import json

import pytest

import stepscope
from stepscope.errors import NotFoundError
from stepscope.storage.uris import open_store
from tests.traces import span

pytestmark = pytest.mark.cloud


def test_traces_are_read_and_merged_in_a_bucket(uri):
    for rank in (0, 1):
        open_store(uri).write(f"rank-{rank}.json", [json.dumps([span("op", rank, 1)]).encode()])
    assert stepscope.read_trace(f"{uri}/rank-1.json").rank == 1
    stepscope.read_traces(uri).merge(f"{uri}/all.json.gz")
    assert list(stepscope.read_trace(f"{uri}/all.json.gz").spans().start_us) == [0, 1]
    with pytest.raises(NotFoundError):
        stepscope.read_trace(f"{uri}/absent.json")
