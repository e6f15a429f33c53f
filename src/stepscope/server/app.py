"""The HTTP routes."""

import ipaddress
import json
import mimetypes
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from stepscope.api.configuring import RuleSet
from stepscope.errors import NotFoundError, StepscopeError
from stepscope.read.logdir import Logdir
from stepscope.server.board import Board

Width = Annotated[int, Query(ge=1, le=4000)]

_HEADERS = {
    # plotly.js sets styles inline, and paints a heatmap into a data URL.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(logdir: Logdir, rules: RuleSet, *, loopback: bool) -> FastAPI:
    board = Board(logdir, rules)
    app = FastAPI(title="stepscope", openapi_url=None)
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say otherwise

    @app.middleware("http")
    async def protect(request: Request, send: Callable[[Request], Awaitable[Response]]) -> Response:
        # Any web page can point a name of its own at 127.0.0.1, and then read what is there.
        if loopback and not is_loopback(request.url.hostname or ""):
            return _json({"detail": "This dashboard answers only to localhost."}, 403)
        response = await send(request)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(StepscopeError)
    def explain(_: Request, error: StepscopeError) -> Response:
        return _json({"detail": str(error)}, 404 if isinstance(error, NotFoundError) else 503)

    @app.get("/api/v1/runs")
    def runs() -> Response:
        return _json(board.runs())

    @app.get("/api/v1/figures/scalars")
    def scalars(run: Annotated[list[str], Query()], tag: str, width: Width = 800) -> Response:
        return _json(board.scalar_figure(run, tag, width))

    @app.get("/api/v1/figures/gradients")
    def gradients(run: str, width: Width = 400) -> Response:
        return _json(board.gradient_figure(run, width))

    @app.get("/plotly.min.js")
    def plotly() -> Response:
        spec = find_spec("plotly")  # only its script is needed, so it is not imported
        assert spec is not None
        return FileResponse(Path(str(spec.origin)).parent / "package_data" / "plotly.min.js")

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True))
    return app


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _json(content: object, status: int = 200) -> Response:
    # Escaped to ASCII, because a folder's name need not be valid Unicode.
    body = json.dumps(content, allow_nan=False, separators=(",", ":"))
    return Response(body, status, media_type="application/json")
