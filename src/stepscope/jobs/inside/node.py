"""The supervisor of a job on one machine: it runs the entry point, and sees the output home."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from stepscope.api.job_run import LEFT_TO_SCRIPT, RECORDED
from stepscope.api.outboxes import is_disabled
from stepscope.errors import NotFoundError, StepscopeError
from stepscope.jobs.inside import processes
from stepscope.jobs.inside.masking import masked_output
from stepscope.jobs.inside.mirroring import mirroring
from stepscope.jobs.spec import ENDING, STOPPED, Spec, exit_message, failure_path
from stepscope.notices import notify
from stepscope.secrets import mask, remember
from stepscope.storage import settings
from stepscope.storage.local import LocalStore
from stepscope.storage.polling import Poller
from stepscope.storage.retries import first_contact, retry
from stepscope.storage.sagemaker import container_root, container_run
from stepscope.storage.spool import deliver_abandoned
from stepscope.storage.store import Store
from stepscope.storage.uris import open_store


class NodeSupervisor:
    """Runs a job's entry point on one machine, passes signals on, and delivers the output."""

    def __init__(self, home: Path, more_args: list[str]) -> None:
        self._home, self._spec = home, Spec.receive(home)
        self._args = [*self._spec.args, *more_args]
        remember(dict(os.environ))
        remember(self._args)
        self._mark = self._spec.name + ("" if self._spec.is_local else f"-{os.urandom(4).hex()}")
        self._parent = os.getppid()
        self._signal: int | None = None
        self._output: Store | None = None
        self._line_prefix = ""

    def run(self) -> int:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._asked_to_stop)
        spec, code, reason = self._spec, 0, None
        try:
            self._output = output = self._open_output()
            with nullcontext() if spec.is_local else mirroring(self._home, spec.exclude, output):
                code = self._supervise(output)
                reason = self._reason(code) if code else None
                if spec.record and not (code or self._signal or is_disabled()):
                    self._tell_if_unrecorded()
                if not isinstance(output, LocalStore):  # a killed rank leaves its spool
                    retry(lambda: deliver_abandoned(output))
        except StepscopeError as error:
            if code or self._signal:  # then this is not what the job is reported to have died of
                notify(error)
            else:
                code, reason = 1, str(error)
        return self._report(code, reason)

    def _asked_to_stop(self, number: int, _: object) -> None:
        self._signal = self._signal or number

    def _open_output(self) -> Store:
        """A job that could keep nothing should fail now, and not after it has trained."""
        store = open_store((container_run() if self._spec.is_managed else self._spec.output) or "")
        if isinstance(store, LocalStore):
            with suppress(OSError):
                store.root.mkdir(parents=True, exist_ok=True)
            if not (store.root.is_dir() and os.access(store.root, os.W_OK)):
                raise StepscopeError(f"Cannot write to {store.uri}. Name another output.")
        else:
            with suppress(NotFoundError):
                first_contact(store.uri, store.scan)
        return store

    def _supervise(self, output: Store) -> int:
        grace = settings.stop_grace()
        with masked_output(self._args, self._line_prefix) as pipe:
            env = self._environment(output)
            child = subprocess.Popen(self._command(), env=env, stdout=pipe, stderr=pipe)
            pipe.close()
            return self._wait_for(child, grace)

    def _wait_for(self, child: subprocess.Popen[bytes], grace: float) -> int:
        for _ in Poller(0.1):
            if child.poll() is not None or self._signal:
                break
            if os.getppid() != self._parent and not self._spec.is_local:
                self._signal = signal.SIGTERM  # whoever could have stopped the job is gone
        if self._signal:
            family = psutil.Process().children(recursive=True)
            child.send_signal(self._signal)
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace)
            processes.end({*family, *processes.marked(self._mark)})
        code = child.wait()
        return code if code >= 0 else 128 - code

    def _command(self) -> list[str]:
        spec = self._spec
        if spec.entry.endswith(".ipynb"):
            return [sys.executable, "-P", "-m", "stepscope.jobs.inside.notebook", spec.entry]
        script = [f"./{spec.entry}" if spec.entry.startswith("-") else spec.entry, *self._args]
        module = ["-m"] if spec.entry_is_module else []
        if spec.is_managed or (spec.nodes == 1 and spec.processes is None):
            return [sys.executable, *module, *script]
        options = [f"--nnodes={spec.nodes}", f"--nproc-per-node={spec.processes or 1}"]
        if spec.nodes == 1:  # otherwise the backend has set torchrun's own variables
            with socket.create_server(("127.0.0.1", 0)) as free:
                options += ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        torchrun = [sys.executable, "-P", "-m", "stepscope.frameworks.torch.torchrun"]
        return [*torchrun, *options, *module, "--", *script]

    def _environment(self, output: Store) -> dict[str, str]:
        mirrored = "" if self._spec.is_local else str(Path.cwd())
        # As each service would have it, a remote script can import from its source's root.
        paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH"), mirrored]
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "STEPSCOPE_RUN": output.uri,
            "STEPSCOPE_JOB": str(self._home),
            "STEPSCOPE_ENTRY": self._spec.entry,
            "STEPSCOPE_RECORD": "1" if self._spec.record and not is_disabled() else "",
            "STEPSCOPE_MIRRORED": mirrored,
            processes.MARK: self._mark,
        }

    def _tell_if_unrecorded(self) -> None:
        claims = {path.name.split("-")[1] for path in self._home.glob("claim-*")}
        if RECORDED not in claims:
            what = (
                "only its TensorBoard log was recorded"
                if "logdir" in claims
                else "no training was recorded"
            )
            why = (
                "has a call of stepscope.start() and never made it. Make that call, or remove it"
                if LEFT_TO_SCRIPT in claims
                else "trained no model with a PyTorch optimizer. To record any other loop, call "
                "stepscope.start() in it or use one of stepscope.callbacks"
            )
            notify(f"{what}, as the script {why}.")

    def _reason(self, code: int) -> str | None:
        with suppress(OSError):
            reason = mask((note := self._home / "error.txt").read_text("utf-8"))
            with suppress(OSError):
                written = note.stat().st_mtime
                note.write_text(reason, "utf-8")
                os.utime(note, (written, written))  # it tells which node failed first
            return reason
        if code == 128 + signal.SIGKILL:
            return "it was killed, perhaps for lack of memory"
        with suppress(ValueError):
            return f"it got {signal.Signals(code - 128).name}"
        return None

    def _report(self, code: int, reason: str | None) -> int:
        """Say how the job ended, and return the supervisor's exit code."""
        message = STOPPED if self._signal else mask(exit_message(code, reason))
        line, has_failed = f"stepscope: {message}".encode(), code and not self._signal
        with suppress(OSError):
            (self._home / ENDING).write_bytes(line)
            if has_failed and self._spec.is_managed:  # the first rank to fail knows best
                with (container_root() / "output" / "failure").open("xb") as file:
                    file.write(line)
            elif has_failed and self._output and not self._spec.is_local:
                self._output.write(failure_path(self._spec.name), [line])
        if has_failed or not self._spec.is_managed:
            notify(message)
        return 128 + self._signal if self._signal else code


if __name__ == "__main__":
    sys.exit(NodeSupervisor(Path(sys.argv[1]), sys.argv[2:]).run())
