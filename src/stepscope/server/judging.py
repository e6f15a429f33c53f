"""Running the rules over a run while the dashboard goes on answering."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import ClassVar, Self

from stepscope.api.checking import diagnose
from stepscope.api.configuring import RuleSet
from stepscope.records import Finding, Record
from stepscope.rules.base import Rule
from stepscope.rules.diagnosis import of_run
from stepscope.server.catalog import Listed
from stepscope.server.chores import Traffic
from stepscope.server.library import Library


class _GiveWay(Rule):
    """Finds nothing. As a rule it sees every record, so a long judgement can pause in it."""

    name: ClassVar[str] = "give_way"

    def __init__(self, traffic: Traffic, pause: Callable[[], None]) -> None:
        self._traffic, self._pause = traffic, pause

    def observe(self, record: Record) -> Iterator[Finding]:
        if self._traffic.count:
            self._pause()
        return iter(())

    def __deepcopy__(self, memo: object) -> Self:
        return self


def judge(library: Library, rules: RuleSet, traffic: Traffic, listed: Listed) -> list[Finding]:
    """What ``check`` says of a run that has ended, and what the live rules said of any other."""
    if not listed.files:  # it has only traces
        return []
    with ExitStack() as stack:
        names = [listed.name, *listed.held_out, *filter(None, [listed.training])]
        runs = {name: stack.enter_context(library.open(name, in_passing=True)) for name in names}
        run = runs[listed.name].contents
        run.held_out = [runs[name].contents for name in listed.held_out]
        run.training = runs[listed.training].contents if listed.training else None

        def pause() -> None:
            # The stream of records has its own hold on what it reads, so others may have the run.
            for each in runs.values():
                each.lock.release()
            traffic.wait_for_a_lull()
            for each in runs.values():
                each.lock.acquire()

        polite = replace(rules, rules=rules.rules | {_GiveWay.name: _GiveWay(traffic, pause)})
        is_over = listed.status != "running"
        try:
            found = diagnose(run, polite, finish=is_over, replay=is_over)
        finally:
            run.held_out, run.training = [], None  # or they could not be dropped from memory
    return [of_run(finding, listed.name) for finding in found]
