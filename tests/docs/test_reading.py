"""The examples that read, export and serve a logdir."""

import csv
import json
import re
import shutil

import pandas as pd
import pytest

import stepscope
from tests.conftest import require
from tests.docs.examples import runs
from tests.helpers import get

RUNS = ["base", "lr-0.1", "lr-0.2"]


@pytest.fixture(autouse=True)
def _logdir(project):
    for name in RUNS:
        with stepscope.start(f"runs/{name}") as recorder:
            for value in 3, 2:
                recorder.log(dict.fromkeys(["loss", "train/loss", "val/loss"], value))


def served(url):
    return sorted(run["name"] for run in get(f"{url}api/v1/runs")[1]["runs"])


@runs("reading.md", example="read_scalars")
def test_losses_are_read_with_a_column_for_each_run(example):
    (table,) = example.execute()["shown"]
    assert table.to_dict("list") == {name: [3, 2] for name in RUNS}


@runs("commands.md", example="stepscope export")
def test_export_keeps_the_runs_and_tags_that_match(example):
    example.run()
    frame = pd.read_parquet("losses.parquet")
    assert (set(frame["run"]), set(frame["tag"])) == (set(RUNS[1:]), {"loss", "val/loss"})
    assert len(frame) == 8


@runs("README.md", example="stepscope serve")
def test_the_dashboard_lists_the_runs(example):
    with example.serving() as url:
        assert served(url) == RUNS


@runs("dashboard.md", serve="stepscope serve")
@runs("http-api.md", listing="v1/runs", scalars="v1/scalars.csv")
def test_curl_gets_the_runs_and_their_points(serve, listing, scalars):
    require(shutil.which("curl"), "curl is not on PATH")
    with serve.serving() as url:
        answers = [each.swap("http://127.0.0.1:6007/", url).run() for each in (listing, scalars)]
    assert sorted(run["name"] for run in json.loads(answers[0])["runs"]) == RUNS
    rows = csv.DictReader(answers[1].splitlines())
    assert [(row["tag"], row["step"]) for row in rows] == [("train/loss", s) for s in "01"] * 3


@pytest.mark.slow
@runs("dashboard.md", example="%load_ext")
def test_a_notebooks_cell_frames_the_dashboard(example, project):
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    cell = new_code_cell(example.swap("%stepscope", "%stepscope --port 0").read())
    client = NotebookClient(new_notebook(cells=[cell]), shutdown_kernel="immediate", timeout=120)
    with client.setup_kernel(cwd=str(project)):
        (frame,) = client.execute_cell(cell, 0).outputs
        assert served(re.search(r'src="(.*?)"', frame.data["text/html"])[1]) == RUNS
