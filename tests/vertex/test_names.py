import re
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import stepscope
from stepscope.vertex import names
from tests.helpers import run_script

ALIKE = [".", "default", "profile", "a/b", "a_b", "a-b", "A-b", "a--b", "é", "ü", "\udcff", "-"]


@given(st.sets(st.text(min_size=1) | st.text("ab-_/A", min_size=1)))
@example({*ALIKE, "x" * 200, "x" * 201, names.named("a/b").id})
def test_runs_that_differ_get_legal_names_that_differ(folders):
    runs = [*map(names.run_of, folders - {"./default", "./profile"}), names.ROOT_TRACES]
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{0,127}", run.id) for run in runs)
    assert all(run.shown.encode() and len(run.shown) <= 128 for run in runs)
    assert len({run.id for run in runs}) == len({run.shown for run in runs}) == len(runs)


def test_a_legal_name_is_kept_and_a_uri_may_escape_a_slash():
    assert names.run_of("train-2") == ("train-2", "train-2")
    assert names.parse_uri("vertex://p/l/a%2Fb/e/") == ("p", "l", "a/b", "e")


@pytest.fixture
def _no_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud", None)


@pytest.mark.usefixtures("_no_client")
@pytest.mark.parametrize(
    ("dest", "cause"),
    [
        ("vertex://p/us-central1/team", "PROJECT/LOCATION/INSTANCE/EXPERIMENT"),
        ("vertex://p/us-central1-a/team/e", "it is a zone. Use its region, us-central1"),
        ("vertex://p/Iowa/team/e", "not a region"),
        ("vertex://My Project/us-central1/team/e", "give its id"),
        ("vertex://p/us-central1/team/e", 'Install stepscope\'s "vertex" extra'),
    ],
)
def test_a_bad_destination_is_refused_before_any_request(tmp_path, dest, cause):
    with pytest.raises(stepscope.StepscopeError, match=cause):
        stepscope.sync(tmp_path, dest)


@pytest.mark.usefixtures("_no_client")
def test_a_logdir_is_needed(tmp_path):
    uri = "vertex://p/us-central1/team/e"
    for source, dest, cause in [
        (uri, tmp_path, "only be the destination"),
        (None, uri, "name the logdir"),
        (tmp_path / "typo", uri, "no such folder"),
    ]:
        with pytest.raises(stepscope.StepscopeError, match=cause):
            stepscope.sync(source, dest)


def test_importing_loads_no_client():
    code = """
        import sys, stepscope.compat.cloud_accelerator_diagnostics
        print({"grpc", "google.cloud.aiplatform_v1", "pandas", "tensorboard"} & set(sys.modules))
    """
    assert run_script(code).stdout == "set()\n"
