"""Switching on or off, for a while, a trial's looking for new steps."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from stepscope.compat.smdebug.trials import Trial

Trials = TypeVar("Trials", bound=Trial | Iterable[Trial])


def no_refresh(trials: Trials) -> AbstractContextManager[Trials]:
    return _refreshing(trials, False)


def refresh(trials: Trials) -> AbstractContextManager[Trials]:
    return _refreshing(trials, True)


@contextmanager
def _refreshing(trials: Trials, is_on: bool) -> Iterator[Trials]:
    before = {
        each: each.dynamic_refresh
        for each in (trials if isinstance(trials, Iterable) else [trials])
    }
    for each in before:
        each.dynamic_refresh = is_on
    try:
        yield trials
    finally:
        for each, was_on in before.items():
            each.dynamic_refresh = was_on
