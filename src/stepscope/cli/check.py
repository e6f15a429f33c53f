"""``stepscope check``."""

from typing import Annotated

import typer

from stepscope.cli.output import FOUND_PROBLEMS, JsonOption, print_findings, print_json


def check(
    uri: Annotated[str, typer.Argument(metavar="RUN", help="A run, or a logdir of runs.")],
    as_json: JsonOption = False,
) -> None:
    """Say what went wrong, and where. Exits 1 on a warning or worse."""
    from stepscope.api import checking

    findings = checking.check(uri)
    problems = sum(finding.severity != "info" and not finding.caused_by for finding in findings)
    if as_json:
        print_json(findings)
    else:
        print_findings(findings)
        print(f"{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    if any(finding.severity != "info" for finding in findings):
        raise typer.Exit(FOUND_PROBLEMS)
