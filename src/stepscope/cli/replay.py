"""``stepscope replay``."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer

from stepscope.cli.output import JsonOption, literal, print_json
from stepscope.errors import StepscopeError, describe


def replay(
    uri: Annotated[str, typer.Argument(metavar="RUN", help="A run with an incident.")],
    step: Annotated[int, typer.Option(min=0, help="The incident's step.")],
    model: Annotated[
        str, typer.Option(metavar="MODULE:FACTORY", help="A function that builds the model.")
    ],
    rank: Annotated[
        int | None, typer.Option(min=0, help="By default, the one on which the trouble began.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a saved step again, and name the operation that went non-finite."""
    from stepscope.api import replaying

    with redirect_stdout(sys.stderr):  # the user's code may print
        result = replaying.replay(uri, step, _build(model), rank=rank)
    if as_json:
        print_json(result)
    else:
        print(*(literal(line).plain for line in str(result).split("\n")), sep="\n")


def _build(name: str) -> object:
    if ":" not in name:
        raise typer.BadParameter("--model takes module:factory, such as train:make_model.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return resolve_name(name)()
    except (Exception, SystemExit) as error:
        raise StepscopeError(f"Cannot build a model with {name}(): {describe(error)}.") from None
