"""What a run cost: its headline numbers, and the figures of its goodput and its throughput."""

from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

import numpy as np

from stepscope.charts.figure import NEUTRAL, Figure, numbers
from stepscope.charts.panels import axis, scaled
from stepscope.charts.step_time import PARTS, BarPart, stacked_bars
from stepscope.read.goodput import Goodput
from stepscope.read.throughput import Throughput
from stepscope.rules.words import duration

TIME_PARTS: Final[Mapping[str, tuple[str, str]]] = {
    "useful": ("useful steps", "#12a594"),
    "startup": ("start-up", "#a56eff"),
    "data": ("waiting for data", PARTS["data"]),
    "ranks": ("waiting for other ranks", "#9c2f6e"),
    "evaluation": ("evaluation", PARTS["evaluation"]),
    "checkpoints": ("checkpoints", "#3e7bfa"),
    "other": ("other work", NEUTRAL),
    "redone": ("steps redone", "#c9a400"),
    "stalled": ("stalled before failing", "#d6409f"),
    "down": ("down", "#e5484d"),
    "untimed": ("not timed", "#a18072"),
}
"""What each part of the wall time is called, and its colour."""

_MOST_ATTEMPTS, _MOST_POINTS = 8, 200
_PREFIXES = (("E", 1e18), ("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


class Tile(NamedTuple):
    """One headline number."""

    label: str
    value: str
    detail: str


class Row(NamedTuple):
    """One part of the wall time."""

    part: str
    time: str
    share: str


class Cost(NamedTuple):
    """What the report and the Performance view say of a run's cost, in the same words."""

    goodput: Goodput
    throughput: Throughput

    def tiles(self) -> list[Tile]:
        return [*self._goodput_tiles(), *self._rate_tiles()] if self.goodput.attempts else []

    def rows(self) -> list[Row]:
        wall, redone = self.goodput.wall_seconds, self.goodput.steps_redone
        names = {part: name for part, (name, _) in TIME_PARTS.items()}
        names["redone"] += f" ({redone:,})"
        return [
            Row(names[part].capitalize(), duration(seconds), f"{seconds / wall:.1%}")
            for part, seconds in self.goodput.seconds.items()
            if seconds > 0 and wall
        ]

    def notes(self) -> list[str]:
        notes = [*self.throughput.notes]
        if self.goodput.data_is_inferred:
            notes.append(
                "No DataLoader was seen, so all of the pause before each forward pass counts as "
                "waiting for data."
            )
        return notes if self.goodput.attempts else []

    def goodput_figure(self) -> Figure | None:
        """A bar for the whole run, and one for each of its last few attempts."""
        if not self.goodput.wall_seconds:
            return None
        attempts, bars = self.goodput.attempts, {"whole run": self.goodput.seconds}
        for each in attempts[-_MOST_ATTEMPTS:] if attempts[1:] else ():
            bars[f"attempt {each.attempt}"] = dict(each.seconds)
        unit, size = scaled("s", self.goodput.wall_seconds)
        parts = (
            BarPart(
                name,
                colour,
                lengths=[each[part] / size for each in bars.values()],
                shares=[each[part] / (sum(each.values()) or 1) for each in bars.values()],
                hover=f"{name}: %{{x:.3~g}} {unit}, %{{customdata:.1%}}<extra></extra>",
            )
            for part, (name, colour) in TIME_PARTS.items()
            if bars["whole run"][part] > 0
        )
        return stacked_bars([*bars], parts, f"{unit} of wall time", max(130 + 30 * len(bars), 240))

    def throughput_figure(self) -> Figure | None:
        """Tokens a second, or else samples, over equal stretches of the steps that stand."""
        its, steps = self.throughput, self.throughput.steps
        if not (its.tokens_per_second or its.samples_per_second):
            return None
        name = "tokens" if its.tokens_per_second else "samples"
        counts = getattr(steps, name)
        known = np.isfinite(counts) & (steps.seconds > 0)
        edges = np.unique(np.linspace(0, known.sum(), _MOST_POINTS + 1).astype(int))[:-1]
        done, seconds = (np.add.reduceat(it[known], edges) for it in (counts, steps.seconds))
        line = {
            "type": "scatter",
            "mode": "lines",
            "x": steps.step[known][edges].tolist(),
            "y": numbers(done / seconds),
            "line": {"color": PARTS["forward"], "width": 1.5},
            "hovertemplate": f"from step %{{x}}: %{{y:,.4~r}} {name} a second<extra></extra>",
        }
        rate = axis(f"{name} a second", rangemode="tozero")
        return {"data": [line], "layout": {"xaxis": axis("step"), "yaxis": rate}}

    def _goodput_tiles(self) -> Iterator[Tile]:
        its, count = self.goodput, len(self.goodput.attempts)
        yield Tile("Wall time", duration(its.wall_seconds), f"{count:,} attempt{'s' * (count > 1)}")
        if its.share is None:
            yield Tile("Goodput", "unknown", "steps were not timed")
        else:
            useful = duration(its.seconds["useful"])
            yield Tile("Goodput", f"{its.share:.0%}", f"{useful} in useful steps")

    def _rate_tiles(self) -> Iterator[Tile]:
        its = self.throughput
        for name, rate in ("Samples", its.samples_per_second), ("Tokens", its.tokens_per_second):
            if rate:
                yield Tile(f"{name} a second", _amount(rate).strip(), "the whole job")
        if its.flops_per_second and its.flops_per_step:
            each_step = f"{_amount(its.flops_per_step)}FLOP a step"
            yield Tile("Model FLOPs", f"{_amount(its.flops_per_second)}FLOP/s", each_step)
            share = "unknown" if its.mfu is None else f"{its.mfu:.1%}"
            yield Tile("FLOPs utilisation", share, f"{its.device}, {its.precision}")


FIGURES: Final = {"goodput": Cost.goodput_figure, "throughput": Cost.throughput_figure}


def _amount(number: float) -> str:
    """Such as ``12.3 M``, ready for a unit to follow."""
    prefix, size = next((it for it in _PREFIXES if number >= 0.9995 * it[1]), ("", 1.0))
    return f"{number / size:.3g} {prefix}"
