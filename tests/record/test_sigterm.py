"""SIGTERM, as preemption sends it. The machine then vanishes, so only the bucket counts."""

import signal
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

import stepscope
from stepscope.record import sigterm
from tests.helpers import points, run_script

# Nothing would be written or uploaded in the job's lifetime, were it not for the signal.
JOB = """
import ctypes, os, signal, sys, time, stepscope
from stepscope.record import worker
from stepscope.storage import mirror
worker.INTERVAL = mirror.FIRST_INTERVAL = 3600
{before}
recorder = stepscope.start(sys.argv[1])
writer = stepscope.SummaryWriter(sys.argv[1] + "-events")
{after}
for step in range(50):
    recorder.log({{"loss": step}})
    writer.add_scalar("loss", float(step), step)
print(flush=True)
{wait}
print("went on")
"""
LOGGED = [(step, step) for step in range(50)]
STUCK = (
    "lock = ctypes.create_string_buffer(64)\n"
    "for _ in range(2): ctypes.{}(None).pthread_mutex_lock(lock)"
)


def preempt(folder, before="", after="", wait="time.sleep(100)"):
    code = JOB.format(before=before, after=after, wait=wait)
    command = [sys.executable, "-c", code, f"local://{folder}/run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            job.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(0.3)  # for it to get to where it waits
            job.terminate()
            return job.wait(60), job.stdout.read()
        finally:
            job.kill()


@pytest.mark.parametrize("wait", ["time.sleep(100)", STUCK.format("CDLL")])
def test_everything_reaches_the_bucket_and_the_process_dies_of_the_signal(tmp_path, wait):
    assert preempt(tmp_path, wait=wait) == (-signal.SIGTERM, "")
    assert points(tmp_path / "run") == points(tmp_path / "run-events") == LOGGED
    (crash,) = stepscope.load(tmp_path / "run").findings()
    assert (crash.rule, crash.step) == ("crashed", 49)
    assert crash.message.startswith("The job was killed by SIGTERM, at <string>:1")


def test_a_second_signal_does_not_keep_the_run_from_ending(tmp_path):
    again = """
        from stepscope.record.writer import Writer
        hurry = Writer.hurry
        Writer.hurry = lambda *args: (signal.raise_signal(15), hurry(*args))
    """
    patient = "from stepscope.record import sigterm; sigterm._MAIN_PATIENCE = 30"
    assert preempt(tmp_path, textwrap.dedent(again), patient) == (-signal.SIGTERM, "")
    assert stepscope.load(tmp_path / "run").status == "failed"


@pytest.mark.skipif(not find_spec("stepscope.record._sigterm"), reason="needs the C extension")
@pytest.mark.slow
def test_it_dies_though_native_code_holds_the_gil(tmp_path):
    hasty = "from stepscope.record import sigterm; sigterm._GIL_PATIENCE = 1"
    assert preempt(tmp_path, hasty, wait=STUCK.format("PyDLL")) == (-signal.SIGTERM, "")


@pytest.mark.slow
def test_it_dies_though_the_bucket_never_answers(tmp_path):
    silent = """
        from stepscope.record import sigterm
        from stepscope.storage.remote import RemoteStore
        sigterm.DEADLINE, RemoteStore.write = 1, lambda *_: time.sleep(1000)
    """
    assert preempt(tmp_path, after=textwrap.dedent(silent)) == (-signal.SIGTERM, "")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("handler", "code"),
    [
        ("os._exit(7)", 7),
        ("(signal.signal(15, signal.SIG_DFL), os.kill(os.getpid(), 15))", -signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_the_scripts_handler_runs_once_the_data_is_safe(tmp_path, when, handler, code):
    install = f"signal.signal(15, lambda *_: (print('saved', flush=True), {handler}))"
    assert preempt(tmp_path, **{when: install}) == (code, "saved\n")
    assert points(tmp_path / "run") == points(tmp_path / "run-events") == LOGGED


def test_a_script_that_handles_it_and_finishes_has_finished(tmp_path):
    install = "stop = []; signal.signal(15, lambda *_: stop.append(1))"
    wait = "while not stop: time.sleep(0.01)"
    assert preempt(tmp_path, after=install, wait=wait) == (0, "went on\n")
    assert stepscope.load(tmp_path / "run").status == "finished"


def test_the_scripts_handler_runs_once_though_the_signal_did_not_interrupt_its_wait(tmp_path):
    install = "signal.signal(15, lambda *_: (print('saved'), time.sleep(0.6), sys.exit(3)))"
    # Another thread takes it, as if it had come just before the wait began.
    wait = "signal.pthread_sigmask(signal.SIG_BLOCK, [15]); time.sleep(100)"
    assert preempt(tmp_path, after=install, wait=wait) == (3, "saved\n")


def test_a_script_sees_the_handlers_that_it_would_have(tmp_path):
    def mine(*_):
        pass

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with stepscope.start(tmp_path) as recorder:
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            assert signal.signal(signal.SIGTERM, mine) is signal.SIG_DFL
            recorder.log({"loss": 1})
            assert signal.getsignal(signal.SIGTERM) == mine
    finally:
        last = signal.signal(signal.SIGTERM, before)
    assert last is mine or sigterm._watchdog.clients  # another test may have left a recorder open


@pytest.mark.slow
def test_ending_a_forked_worker_ends_nothing_else(tmp_path):
    code = """
        import multiprocessing, sys, time, stepscope
        with stepscope.start(sys.argv[1]) as recorder:
            for step in range(20):
                worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
                worker.start()
                worker.terminate()
                worker.join()
                recorder.log({"code": worker.exitcode})
            time.sleep(0.5)
    """
    assert run_script(code, tmp_path).returncode == 0
    assert points(tmp_path, "code") == [(step, -signal.SIGTERM) for step in range(20)]


@pytest.mark.slow
def test_it_dies_as_failed_though_it_was_stopped_while_writing_to_stderr(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    full = "os.dup2(os.pipe()[1], 2)"
    wait = "sys.stderr.write('x' * 10**6); sys.stderr.flush()"
    assert preempt(tmp_path, after=full, wait=wait) == (-signal.SIGTERM, "")
    assert stepscope.load(tmp_path / "run").status == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("is_leaving", ["", "yes"])
def test_a_pool_that_ends_its_idle_workers_fails_no_run(tmp_path, is_leaving):
    code = """
        import multiprocessing.util, sys, time, stepscope
        def task():
            stepscope.start(sys.argv[1]).log({"loss": 1})
            multiprocessing.util.Finalize(None, time.sleep, [20], exitpriority=1 << 30)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(task)
            if sys.argv[2]:
                pool.close()
            time.sleep(0.5)
    """
    run_script(code, tmp_path, is_leaving)
    assert stepscope.load(tmp_path).status == "finished"
