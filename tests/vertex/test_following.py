"""An upload's life beside a job."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stepscope
from stepscope.vertex import service
from tests.helpers import cli, log_all, run_script, wait_until
from tests.vertex.events import append, image, line, scalars, trace

pytestmark = pytest.mark.cloud

SESSION = "2030_01_02_03_04_05"


def our_threads():
    return [each for each in threading.enumerate() if each.name == "stepscope-upload"]


def test_it_follows_until_it_is_stopped_and_then_drains(cloud, tmp_path):
    logdir = tmp_path / "not-yet"
    with cloud.upload(logdir, follow=True) as upload:
        for end in 10, 20:
            append(logdir, *scalars(range(end - 10, end)))
            wait_until(lambda end=end: cloud.values() == line(range(end)))
        append(logdir / "new", *scalars(range(5)), image(0))
    assert (cloud.values(run="new"), list(cloud.values("image", "new"))) == (line(range(5)), [0])
    assert (upload.points, cloud.fake.written, upload.error, our_threads()) == (26, 26, None, [])


def test_it_follows_a_job_that_writes_to_a_bucket(cloud, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_UPLOAD_INTERVAL", "0.1")
    logdir = f"{cloud.storage.uri}/logs"
    with stepscope.sync(logdir, cloud.uri, follow=True), stepscope.start(f"{logdir}/a") as recorder:
        for step in range(3):
            recorder.log({"loss": step})
            recorder.flush()
            wait_until(lambda step=step: step in cloud.values(run="a"))
        recorder.log({"loss": 3})
    assert cloud.values(run="a") == line(range(4))


def test_an_exception_in_the_job_leaves_no_thread_and_loses_nothing(cloud, tmp_path):
    def job():
        with cloud.upload(tmp_path, follow=True):
            append(tmp_path, *scalars(range(3)))
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        job()
    assert (cloud.values(), our_threads()) == (line(range(3)), [])


def test_files_that_are_still_being_written_arrive_whole(cloud, tmp_path):
    records = append(tmp_path / "whole", *scalars(range(2))).read_bytes()
    logdir = tmp_path / "logdir"
    file = append(logdir)
    file.write_bytes(records[:-7])
    trace(logdir, "a.xplane.pb", b"one")
    with cloud.upload(logdir, follow=True) as upload:
        wait_until(lambda: cloud.values() and cloud.values(SESSION, "profile"))
        assert cloud.values() == {0: 0}
        with file.open("ab") as growing:
            growing.write(records[-7:])
        trace(logdir, "a.xplane.pb", b" two")
        trace(logdir, "b.xplane.pb", b"late")
    assert (cloud.values(), upload.skipped) == (line(range(2)), [])
    whole = {"a.xplane.pb": b"one two", "b.xplane.pb": b"late"}
    assert cloud.values(SESSION, "profile") == {0: whole}


def test_traces_that_another_host_writes_over_are_named_again(cloud, tmp_path):
    trace(tmp_path, "a.xplane.pb", b"ours")
    with cloud.upload(tmp_path, follow=True):
        wait_until(lambda: cloud.values(SESSION, "profile"))
        with cloud.fake.lock:
            (points,) = cloud.fake.points.values()
            points[0].blobs.values[0].id = "b.xplane.pb"
    assert [blob.id for blob in points[0].blobs.values] == ["a.xplane.pb", "b.xplane.pb"]


def test_files_may_be_replaced_and_deleted(cloud, tmp_path):
    file, other = append(tmp_path, *scalars(range(3))), append(tmp_path / "old", *scalars([0]))
    with cloud.upload(tmp_path, follow=True) as upload:
        wait_until(lambda: cloud.values() and cloud.values(run="old"))
        other.unlink()
        append(tmp_path, *scalars(range(4), offset=10), name="draft").replace(file)
    assert (cloud.values(), upload.error) == (line(range(4), 10), None)


def test_a_job_that_restarts_while_it_is_followed_overwrites_its_steps(cloud, tmp_path, capsys):
    with cloud.upload(tmp_path, follow=True):
        log_all(tmp_path, [9] * 5)
        wait_until(lambda: len(cloud.values()) == 5)
        log_all(tmp_path, [1, 2], step=2)
    assert list(cloud.values().values()) == [9, 9, 1, 2, 9]
    assert "up to step 4" in capsys.readouterr().err


def test_an_outage_is_told_once_and_loses_nothing(cloud, failure, tmp_path, capsys):
    refused = []

    def down(method, request):
        refused.append(method)
        raise failure("UNAVAILABLE", "Down.")

    with cloud.upload(tmp_path, follow=True) as upload:
        append(tmp_path, *scalars(range(5)))
        wait_until(lambda: upload.points == 5)
        cloud.fake.failure = down
        append(tmp_path, *scalars(range(5, 10)), image(0))
        wait_until(lambda: len(refused) > 12)
        cloud.fake.failure = None
    assert (cloud.values(), cloud.fake.written, upload.error) == (line(range(10)), 11, None)
    assert capsys.readouterr().err.count("it is not answering (Down). Retrying.") == 1


def test_stopping_waits_out_a_short_outage(cloud, failure, tmp_path):
    refusals = iter(range(30))

    def down_for_a_while(method, request):
        if next(refusals, None) is not None:
            raise failure("UNAVAILABLE", "Down.")

    with cloud.upload(tmp_path, follow=True) as upload:
        cloud.fake.failure = down_for_a_while
        append(tmp_path, *scalars(range(5)))
    assert (cloud.values(), upload.error) == (line(range(5)), None)


@pytest.mark.parametrize("hangs", [False, True], ids=["refusing", "hanging"])
def test_stopping_gives_up_on_a_dead_service(cloud, failure, tmp_path, monkeypatch, capsys, hangs):
    monkeypatch.setenv("STEPSCOPE_CLOSE_TIMEOUT", "1")
    monkeypatch.setattr(service, "TIMEOUT", 500)
    back = threading.Event()
    with cloud.upload(tmp_path, follow=True) as upload:
        cloud.fake.failure = (lambda *_: back.wait(500)) if hangs else failure("UNAVAILABLE", "No.")
        append(tmp_path, *scalars(range(5)))
    wait_until(lambda: not our_threads())
    back.set()
    assert upload.error
    assert capsys.readouterr().err.count("Run upload again to finish.") == 1
    cloud.fake.failure = None
    cloud.upload(tmp_path)
    assert cloud.values() == line(range(5))


def test_a_request_that_hangs_is_tried_again(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "TIMEOUT", 1)
    hangs, done = iter([True]), threading.Event()
    cloud.fake.failure = lambda name, _: "Write" in name and next(hangs, False) and done.wait(500)
    append(tmp_path, *scalars(range(5)))
    try:
        assert cloud.upload(tmp_path).points == 5
        assert cloud.values() == line(range(5))
    finally:
        done.set()


def test_a_bucket_that_refuses_holds_up_no_curve(cloud, tmp_path, capsys):
    append(tmp_path, image(0))
    with cloud.storage.checking_credentials():
        upload = cloud.upload(tmp_path, follow=True)
        wait_until(lambda: upload.error, 60)
        append(tmp_path, *scalars(range(5)))
        wait_until(lambda: upload.points == 5, 60)
    upload.close()
    assert "roles/storage.objectUser" in capsys.readouterr().err
    assert (list(cloud.values("image")), upload.error) == ([0], None)


def test_several_uploads_run_at_once(cloud, tmp_path):
    def job(number):
        logdir, experiment = tmp_path / str(number), "own" if number == 3 else "exp"
        with cloud.upload(logdir, experiment, follow=True) as upload:
            append(logdir, *scalars(range(10 * number, 10 * number + 10)))
        return upload.error

    cloud.fake.fail_every = 11
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, range(4))) == [None] * 4
    assert len(cloud.fake.named("tensorboards")) == 1
    assert cloud.values() == line(range(30))
    assert cloud.values(experiment="own") == line(range(30, 40))


def test_a_script_that_forks_and_never_closes_still_drains(cloud, tmp_path):
    code = """
        import multiprocessing, sys, stepscope
        stepscope.vertex.upload(*sys.argv[1:])
        recorder = stepscope.start(sys.argv[1])
        for step in range(3):
            with multiprocessing.get_context("fork").Pool(2) as workers:
                recorder.log({"loss": sum(workers.map(abs, [step]))})
        raise SystemExit(3)
    """
    result = run_script(code, tmp_path, *cloud.place)
    assert (result.returncode, cloud.values()) == (3, line(range(3))), result.stderr


def test_the_command_uploads_once_and_says_what_it_skipped(cloud, shared_data):
    result = cli("sync", shared_data / "events" / "gan-custom-scalars", cloud.uri)
    url, sent, skipped = result.stdout.splitlines()
    assert (result.returncode, url.endswith("+experiments+exp")) == (0, True)
    assert sent.startswith(f"Uploaded {cloud.fake.written} points and 0 files")
    assert skipped.endswith("in .: Vertex AI has no custom_scalars plugin.")


def test_the_command_follows_and_drains_when_it_is_told_to_stop(cloud, tmp_path):
    command = [sys.executable, "-m", "stepscope", "sync", tmp_path, cloud.uri, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("https://")
            assert process.stdout.readline().startswith("Following")
            append(tmp_path, *scalars(range(5)))
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) == 0
        finally:
            process.kill()
    assert cloud.values() == line(range(5))
