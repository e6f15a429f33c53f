"""Answers, as strict JSON or as a file."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from starlette.background import BackgroundTask
from starlette.responses import FileResponse, Response


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, because a folder's name need not be valid Unicode.
    body = json.dumps(content, allow_nan=False, separators=(",", ":"))
    return Response(body, status, headers, media_type="application/json")


def refusal(status: int, why: str, headers: Mapping[str, str] | None = None) -> Response:
    return reply({"detail": why}, status, headers)


def download(name: str, kind: str, write: Callable[[Path], object]) -> Response:
    """A file to save. It is whole before it is sent, so a failure is never a short file."""
    folder = TemporaryDirectory(prefix="stepscope-")  # if the client leaves, it goes when collected
    write(path := Path(folder.name, name))
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return FileResponse(path, 200, headers, kind, BackgroundTask(folder.cleanup))
