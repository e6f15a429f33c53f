"""``stepscope ls``."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from stepscope.cli.output import (
    BAD_INPUT,
    STYLES,
    JsonOption,
    complain,
    console,
    literal,
    print_json,
)

if TYPE_CHECKING:
    from stepscope.read.contents import RunContents


def ls(
    logdir: Annotated[str, typer.Argument(metavar="LOGDIR", help="A folder of runs.")] = "runs",
    as_json: JsonOption = False,
) -> None:
    """List the runs below a logdir."""
    from stepscope.read.logdir import Logdir
    from stepscope.storage.parallel import in_parallel
    from stepscope.storage.uris import open_for_reading

    found = Logdir(open_for_reading(logdir))
    found.refresh()
    rows = [_describe(run) for run in found.runs.values()]
    if as_json:
        configs = in_parallel(lambda run: run.config, found.runs.values())
        print_json([row | {"config": each} for row, each in zip(rows, configs, strict=True)])
    elif rows:
        console().print(_table(rows))
    elif not found.unreadable:
        console().print(literal(f"There are no runs in {found.uri}."))
    for error in found.unreadable.values():
        complain(error)
    if found.unreadable:
        raise typer.Exit(BAD_INPUT)


def _describe(run: "RunContents") -> dict[str, Any]:
    return {
        "run": run.name,
        "status": run.status,
        "last_step": run.last_step,
        "attempts": len({manifest.attempt for manifest in run.manifests}),
        "updated": run.latest.heartbeat if run.latest else run.modified,
        "error": run.latest and run.latest.error,
    }


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("run", overflow="fold")
    table.add_column("status", no_wrap=True)
    table.add_column("last step", justify="right", no_wrap=True)
    table.add_column("updated", no_wrap=True)
    table.add_column("error" if any(row["error"] for row in rows) else "")
    for row in rows:
        table.add_row(
            literal(row["run"]),
            literal(row["status"], STYLES.get(row["status"], "")),
            "-" if row["last_step"] is None else str(row["last_step"]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(row["updated"]))
            if row["updated"]
            else "-",
            literal((row["error"] or "").partition("\n")[0][:200]),
        )
    return table
