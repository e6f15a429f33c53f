"""The profiler's own folder, which leads to the run where a hook keeps its profile."""

import json
import os
from contextlib import suppress
from pathlib import Path

from stepscope.storage.local import LocalStore
from stepscope.storage.uris import open_store

_POINTER = "framework/stepscope-run.json"
_ON_SAGEMAKER = "/profiler-output"


def point(local_path: str, out_dir: str) -> None:
    """By a relative path, so that the two folders can be moved together."""
    folder, run = open_store(local_path), open_store(out_dir)
    if isinstance(folder, LocalStore) and isinstance(run, LocalStore):
        relative = os.path.relpath(run.root.resolve(), folder.root.resolve())
        if relative != ".":
            folder.write(_POINTER, [json.dumps({"run": relative}).encode()])


def runs_beside(path: str) -> list[str]:
    """Where else to look for the profile of a job that was told to put it here."""
    if not isinstance(store := open_store(path), LocalStore):
        job = store.uri.removesuffix(_ON_SAGEMAKER)
        return [f"{job}/debug-output", f"{job}/tensorboard-output"] * (job != store.uri)
    with suppress(OSError, ValueError, KeyError, TypeError):
        relative = Path(json.loads((store.root / _POINTER).read_bytes())["run"])
        return [str((store.root / relative).resolve())]
    return []
