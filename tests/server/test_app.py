import math

import pytest

from tests.helpers import get, log_all, mlp, serving, train


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    log_all(root / "secret", [1])
    train(root / "logs" / "watched", mlp(), 3)
    log_all(root / "logs" / "a+b [1]", [1, math.nan], config={"clip": math.inf})
    log_all(root / "logs" / "newer", [1])
    next(root.glob("logs/newer/stepscope/*/writer.json")).write_text('{"format_version": 9}')
    with serving("serve", root / "logs") as (url, _):
        yield url


def test_it_listens_on_loopback_and_answers_only_to_loopback_names(url):
    assert url.startswith("http://127.0.0.1:")
    hosts = ["localhost:6007", "[::1]:6007", "elsewhere.invalid"]
    assert [get(url, {"Host": host})[0] for host in hosts] == [200, 200, 403]


def test_runs_are_listed_beside_those_that_cannot_be_read(url):
    _, reply = get(f"{url}api/v1/runs")
    odd, watched = reply["runs"]
    assert (odd["name"], odd["findings"][0]["rule"]) == ("a+b [1]", "non_finite")
    assert (watched["status"], watched["last_step"], watched["tags"]) == ("finished", 2, ["loss"])
    assert "format version 9" in reply["problems"][0]


def test_figures_hold_the_runs_data(url):
    _, figure = get(f"{url}api/v1/figures/scalars", run="a+b [1]", tag="loss")
    assert figure["data"][0]["y"] == [1, None]
    heatmap = get(f"{url}api/v1/figures/gradients", run="watched")[1]["data"][0]
    assert (heatmap["x"], heatmap["y"]) == ([0, 1, 2], ["0", "2", "4"])
    assert get(f"{url}api/v1/figures/gradients", run="a+b [1]") == (200, None)


def test_bad_requests_are_refused(url):
    assert get(f"{url}api/v1/figures/scalars", run="../secret", tag="loss")[0] == 404
    assert get(f"{url}api/v1/figures/gradients", run="watched", width=999_999)[0] == 422
    assert get(f"{url}%2e%2e/app.py")[0] == 404
