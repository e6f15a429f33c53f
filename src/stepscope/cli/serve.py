"""``stepscope serve``."""

from typing import Annotated

import typer

from stepscope.cli.output import ConfigOption, complain, literal

HostOption = Annotated[str, typer.Option(help="The address to listen on.")]
PortOption = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="By default 6007, or any free port if that is taken."),
]


def serve(
    logdir: Annotated[
        str | None, typer.Argument(metavar="[LOGDIR]", help="A folder of runs. By default runs.")
    ] = None,
    named_logdir: Annotated[
        str | None, typer.Option("--logdir", help="The same, as TensorBoard spells it.")
    ] = None,
    host: HostOption = "127.0.0.1",
    port: PortOption = None,
    config: ConfigOption = None,
) -> None:
    """Show the runs below a logdir in the dashboard."""
    from stepscope.api.configuring import resolve_rules
    from stepscope.read.logdir import Logdir
    from stepscope.server.serving import Server
    from stepscope.storage.uris import open_for_reading

    if logdir and named_logdir:
        raise typer.BadParameter("give the logdir once, with or without --logdir.")
    store = open_for_reading(logdir or named_logdir or "runs")
    rules, found = resolve_rules(config, store), Logdir(store)
    found.refresh()
    if found.unreadable and not found.runs:
        found.require_runs()
    server = Server(found, rules, host, port)
    if not server.is_private:
        complain(f"Anyone who can reach {host} can read these runs.")
    print(f"Serving {literal(found.uri).plain} at {server.url} (Ctrl-C to stop)", flush=True)
    server.run()
