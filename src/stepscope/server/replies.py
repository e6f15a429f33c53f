"""Answers as strict JSON."""

import json
from collections.abc import Mapping

from starlette.responses import Response


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, because a folder's name need not be valid Unicode.
    body = json.dumps(content, allow_nan=False, separators=(",", ":"))
    return Response(body, status, headers, media_type="application/json")


def refusal(status: int, why: str, headers: Mapping[str, str] | None = None) -> Response:
    return reply({"detail": why}, status, headers)


def attachment(name: str) -> dict[str, str]:
    """The header that has a browser save an answer."""
    return {"Content-Disposition": f'attachment; filename="{name}"'}
