"""What reading a trace yields: events, a header, and notes on what was wrong with it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeAlias

Event: TypeAlias = dict[str, Any]

_EXAMPLE = 80


@dataclass
class Header:
    """What a file says beside its events. It may say so after them."""

    origin_ns: int = 0
    """The Unix time that the events' ``ts`` counts from."""
    rank: int | None = None
    merged: bool = False
    """Whether stepscope made this file out of other traces."""


class Notes:
    """One line for each kind of fault, however often it comes."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, fault: str, example: object = None, *, times: int = 1) -> None:
        self._counts[fault] += times
        if example is not None and fault not in self._examples:
            self._examples[fault] = repr(" ".join(str(example)[:1000].split())[:_EXAMPLE])

    def cut_short(self) -> None:
        """The compression and the JSON inside it may both notice one cut."""
        self._counts["The file is cut short. What came before the cut was read"] = 1

    def lines(self) -> list[str]:
        return [
            fault
            + (f" ({count:,} times)" if count > 1 else "")
            + (f": {self._examples[fault]}" if fault in self._examples else ".")
            for fault, count in self._counts.items()
        ]
