"""``stepscope check``."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepscope.cli.output import (
    FOUND_PROBLEMS,
    ConfigOption,
    JsonOption,
    complain,
    literal,
    print_findings,
    print_json,
)

if TYPE_CHECKING:
    from stepscope.records import Finding


def check(
    uri: Annotated[str, typer.Argument(metavar="RUN", help="A run, or a logdir of runs.")],
    config: ConfigOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep watching until the run ends, or until stopped.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the runs over this Ray cluster.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what went wrong, and where. Exits 1 on a warning or worse."""
    from stepscope.api import checking, replaying

    if follow and ray:
        raise typer.BadParameter("give either --follow or --ray.")
    if follow:
        findings = _follow(uri, config, as_json=as_json)
    else:
        findings = _on_ray(uri, ray, config) if ray else checking.check(uri, rules=config)
        (print_json if as_json else print_findings)(findings)
    if not as_json:
        for line in replaying.advice(uri, findings):
            print(literal(line).plain)
        print(_verdict(findings))
    if any(finding.severity != "info" for finding in findings):
        raise typer.Exit(FOUND_PROBLEMS)


def _verdict(findings: "list[Finding]") -> str:
    from stepscope.rules.base import NOT_MEASURED

    if problems := sum(each.severity != "info" and not each.caused_by for each in findings):
        return f"{problems} problem{'' if problems == 1 else 's'} found."
    is_partial = any(each.rule == NOT_MEASURED for each in findings)
    return "No problems found in what was measured." if is_partial else "No problems found."


def _on_ray(uri: str, address: str, config: Path | None) -> "list[Finding]":
    from stepscope.jobs.ray.checking import check_on_ray

    return check_on_ray(uri, address, config)


def _follow(uri: str, config: Path | None, *, as_json: bool) -> "list[Finding]":
    from stepscope.api.following import Follower

    follower = Follower(uri, config)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        complain(f"Following {uri}. Press Ctrl-C to stop.")
        for news in follower:
            if as_json:
                for finding in news:
                    print_json(finding, indent=None)
            else:
                print_findings(news)
            sys.stdout.flush()
    return follower.standing
