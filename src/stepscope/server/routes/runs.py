"""The runs, what each holds, and the figure of a sweep."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from stepscope.charts.figure import RUN_COLOURS
from stepscope.charts.sweep import Trial, sweep_figure
from stepscope.errors import StepscopeError
from stepscope.server.board import Board
from stepscope.server.digests import digest
from stepscope.server.replies import reply
from stepscope.server.routes.parameters import Runs, Served
from stepscope.storage.parallel import in_parallel

router = APIRouter()


@router.get("/runs")
def runs(
    request: Request,
    since: Annotated[str, Query(max_length=32)] = "",
    wait: Annotated[float, Query(ge=0, le=60)] = 10,
) -> Response:
    board: Board = request.app.state.board
    board.catch_up(wait)
    about = {
        "logdir": board.catalog.uri,
        "outage": board.catalog.outage,
        "problems": board.catalog.problems,
        "pause": board.catalog.pause,
        "colours": RUN_COLOURS,
    }
    return reply(about | board.changes(since))


@router.get("/tags")
def tags(board: Served, run: Runs) -> Response:
    def of(name: str) -> dict[str, Any]:
        try:
            with board.library.open(name) as opened:
                contents = opened.contents
                scalars = contents.tags()
                kinds = {t: m[0].kind for each in contents.sources for t, m in each.media.items()}
                return {"name": name, "scalars": scalars, "media": kinds, "problem": None}
        except StepscopeError as error:
            return {"name": name, "scalars": [], "media": {}, "problem": str(error)}

    return reply(in_parallel(of, [board.catalog.find(name).name for name in run]))


@router.get("/figures/sweep")
def sweep(
    board: Served,
    run: Runs,
    key: Annotated[list[str], Query(max_length=16)],
    tag: str,
    of: Literal["last", "min", "max"] = "last",
) -> Response:
    def trial(name: str) -> Trial:
        if not (read := board.digests.result(name)):
            with board.library.open(name, in_passing=True) as opened:
                read = digest(opened.contents)
        result = read.metrics.get(tag, {}).get(of)
        return Trial(name, read.config, result if isinstance(result, float) else None)

    return reply(sweep_figure([trial(name) for name in run], key, f"{of} {tag}"))
