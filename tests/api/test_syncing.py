import signal
import subprocess
import sys

import pytest

import stepscope
from stepscope.api import syncing
from stepscope.storage import retries
from tests.fake_bucket import unreachable
from tests.helpers import cli, log_all, points, remote_points, wait_until


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(syncing, "FOLLOW_INTERVAL", 0.02)
    monkeypatch.setattr(retries, "PAUSES", (0,))


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_it_resumes_where_it_stopped(bucket, shared_data):
    source = shared_data / "events" / "tf1-cookbook-many-files"
    bucket.failure = lambda *request: len(bucket.objects) >= 20 and unreachable(*request)
    with pytest.raises(OSError, match="the store is down"):
        stepscope.sync(source, bucket.uri)
    bucket.failure = None
    assert stepscope.sync(source, bucket.uri).files == 41
    assert bucket.objects == files(source)


def test_a_local_copy_grows_in_place_by_the_new_bytes_only(bucket, tmp_path):
    name, copy = "events.out.tfevents.1", tmp_path / "events.out.tfevents.1"
    bucket.objects[name] = bytes(range(256)) * 100
    stepscope.sync(bucket.uri, tmp_path)
    inode = copy.stat().st_ino
    bucket.objects[name] += b"more"
    assert stepscope.sync(bucket.uri, tmp_path).bytes == 4
    assert (copy.read_bytes(), copy.stat().st_ino) == (bucket.objects[name], inode)


@pytest.mark.parametrize("name", ["events.out.tfevents.1", "config.json"])
@pytest.mark.parametrize("size", [50, 100, 200])
def test_a_file_that_was_replaced_is_copied_afresh(bucket, tmp_path, name, size):
    (source := tmp_path / "source").mkdir()
    for data in b"a" * 100, b"b" * size:
        (source / name).write_bytes(data)
        stepscope.sync(source, bucket.uri)
        stepscope.sync(bucket.uri, tmp_path / "back")
        assert bucket.objects == files(tmp_path / "back") == {name: data}


def test_nothing_is_deleted_and_no_name_leads_out_of_the_folder(bucket, tmp_path, capsys):
    (dest := tmp_path / "dest").mkdir()
    (dest / "mine").write_text("kept")
    bucket.objects = {"../escape": b"1", "a/../../escape": b"2", "fine": b"3"}
    stepscope.sync(bucket.uri, dest)
    assert files(tmp_path) == {"dest/mine": b"kept", "dest/fine": b"3"}
    assert capsys.readouterr().err.count("leads out of the folder") == 2


def test_following_waits_for_the_logdir_outlasts_an_outage_and_drains(bucket, tmp_path, capsys):
    failed = []
    with (
        stepscope.sync(tmp_path / "logs", bucket.uri, follow=True),
        stepscope.SummaryWriter(tmp_path / "logs") as writer,
    ):
        writer.add_scalar("loss", 0)
        writer.flush()
        wait_until(lambda: remote_points(bucket.uri))
        bucket.failure = lambda *request: failed.append(request) or unreachable(*request)
        writer.add_scalar("loss", 1)
        writer.flush()
        wait_until(lambda: len(failed) > 2)
        bucket.failure = None
        writer.add_scalar("loss", 2)
    assert points(bucket.uri) == [(0, 0), (1, 1), (2, 2)]
    assert capsys.readouterr().err.count("the store is down") == 1


def test_the_command_fails_if_its_last_pass_does(tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    command = [sys.executable, "-m", "stepscope", "sync", source, dest, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert "Following" in process.stdout.readline()
        process.send_signal(signal.SIGTERM)  # the source never appeared
        assert "Copied 0 files" in process.stdout.read()
    assert process.returncode == 2


def test_the_command_makes_a_last_pass_when_it_is_told_to_stop(tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    command = [sys.executable, "-m", "stepscope", "sync", source, dest, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert "Following" in process.stdout.readline()
        try:
            log_all(source, [1, 2])
        finally:
            process.send_signal(signal.SIGTERM)
        assert "Copied" in process.stdout.read()
    assert (process.returncode, files(dest)) == (0, files(source))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent", "dest"], "no such folder"),
        (["run"], "name a destination"),
        (["run", "run/copy"], "inside it"),
    ],
)
def test_bad_places_get_one_line(tmp_path, arguments, cause):
    log_all(tmp_path / "run", [1])
    result = cli("sync", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr
