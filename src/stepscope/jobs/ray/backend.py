"""Ray Jobs, on a cluster that is already up."""

import logging
import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

from stepscope.errors import ConfigError, NotFoundError, RefusedError, StepscopeError, describe
from stepscope.jobs import bundle
from stepscope.jobs.base import Backend, Launch
from stepscope.jobs.spec import Status, ending_in
from stepscope.rules.settings import Between
from stepscope.storage.uris import is_remote

DRIVER = "stepscope_driver.py"

_ADDRESSES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_STOP_WAIT = "600"  # Ray would kill the job after 3 s, in the middle of its last upload


@dataclass
class Ray(Backend):
    """``docs/ray.md`` describes the options."""

    name: ClassVar[str] = "ray"
    where: ClassVar[str] = "address"
    poll_interval: ClassVar[float] = 0.5

    address: str | None = None
    cpus: Annotated[float, Between(0)] | None = None
    gpus: Annotated[int, Between(0)] | None = None
    start_timeout: timedelta = timedelta(minutes=15)

    def request(self, launch: Launch) -> dict[str, Any]:
        spec = launch.spec
        if not (spec.output and (is_remote(spec.output) or spec.output.startswith("/"))):
            raise ConfigError(
                "A Ray job needs an output that every node can reach: a URI, or the absolute "
                "path of a shared folder."
            )
        options = {"cpus": self.cpus, "gpus": self.gpus, "wait": self.start_timeout.total_seconds()}
        given = [f"--{name}={value}" for name, value in options.items() if value is not None]
        return {
            "submission_id": spec.name,
            "entrypoint": shlex.join(["exec", "python", DRIVER, *given]),
            "runtime_env": {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": _STOP_WAIT} | launch.env},
            "metadata": {"stepscope_output": spec.output},
        }

    def submit(self, launch: Launch, request: dict[str, Any]) -> str:
        launch.files[DRIVER] = Path(__file__).with_name("driver.py")
        with tempfile.TemporaryDirectory() as folder:
            # As an archive, since Ray would apply ignore rules of its own to a folder.
            (archive := Path(folder, "job.zip")).write_bytes(bundle.as_zip(launch))
            runtime = request["runtime_env"] | {"working_dir": str(archive)}
            with self._explained("submit the job"):
                return str(self._client.submit_job(**request | {"runtime_env": runtime}))

    def status(self, key: str) -> Status:
        job = self._job(key)
        match job.status.value:
            case "PENDING":
                return Status("pending", job.message)
            case "SUCCEEDED":
                return Status("succeeded", exit_code=0)
            case "STOPPED":
                return Status("stopped")
            case "FAILED":  # the message ends with the last lines of the log
                ending = ending_in(job.message or "")
                if ending and ending.state == "failed":
                    return ending
                return Status("failed", job.message, job.driver_exit_code)
        return Status("running")

    def output(self, key: str) -> str | None:
        output: str | None = (self._job(key).metadata or {}).get("stepscope_output")
        return output

    def logs(self, key: str, *, follow: bool) -> Iterator[str]:
        read = 0
        for _ in self.rounds(key, follow=follow):
            if self._job(key).status.value != "PENDING":
                with self._explained(f"read the log of {key}"):
                    text = self._client.get_job_logs(key)
                yield text[read:]
                read = max(read, len(text))

    def stop(self, key: str) -> None:
        with self._explained(f"stop {key}"):
            self._client.stop_job(key)

    def url(self, key: str) -> str:
        return f"{self._client.get_address()}/#/jobs/{key}"

    def _job(self, key: str) -> Any:
        with self._explained(f"open the job {key}"):
            return self._client.get_job_info(key)

    @cached_property
    def _client(self) -> Any:
        try:
            from ray.job_submission import JobSubmissionClient
        except ImportError:
            raise RefusedError(
                'Cannot reach Ray: it is not installed. Install stepscope\'s "ray" extra.'
            ) from None
        for name in "dashboard_sdk", "job.sdk":
            logging.getLogger(f"ray.dashboard.modules.{name}").setLevel(logging.WARNING)
        # Ray lets these override an address that it is given, which would find another cluster.
        hidden = {n: os.environ.pop(n) for n in _ADDRESSES if self.address and n in os.environ}
        try:
            client = JobSubmissionClient(self.address)
        finally:
            os.environ.update(hidden)
        self.address = client.get_address()
        return client

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except StepscopeError:
            raise
        except Exception as error:
            place = f"{action} on {self.address or 'the Ray cluster'}"
            if "status code 404" in str(error):
                raise NotFoundError(f"Cannot {place}: it does not exist.") from error
            raise StepscopeError(f"Cannot {place}: {describe(error).rstrip('.')}.") from error
