"""What this machine remembers of the jobs that were submitted from it."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs


def folder() -> Path:
    default = platformdirs.user_state_path("stepscope") / "jobs"
    return Path(os.environ.get("STEPSCOPE_JOBS_DIR") or default).expanduser().absolute()


def add(job_id: str) -> None:
    with suppress(OSError):  # the job is running, whether or not this can be noted
        folder().mkdir(0o700, parents=True, exist_ok=True)
        with (folder() / "submitted.txt").open("a", encoding="utf-8") as file:
            file.write(f"{job_id}\n")


def ids() -> list[str]:
    """Oldest first."""
    with suppress(FileNotFoundError):
        return (folder() / "submitted.txt").read_text("utf-8").splitlines()
    return []
