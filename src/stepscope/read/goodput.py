"""Where a run's wall time went, over all of its attempts. See ``docs/reference/profiling.md``.

Ranks move in step, so only each attempt's lowest is read, and of that only the small tables.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.formats.manifest import Manifest
from stepscope.read.reader import RunReader
from stepscope.read.tables import Tables
from stepscope.schema.phases import (
    BACKWARD,
    DATA,
    EVALUATION,
    FORWARD,
    OPTIMIZER,
    OTHER,
    steps_covered,
    totals,
)
from stepscope.schema.table import Columns, Table, join
from stepscope.schema.tables import PHASES, SPANS, STARTUPS, SYSTEM, UPDATES

PARTS: Final = (
    "useful", "startup", "data", "ranks", "evaluation", "checkpoints", "other", "redone", "stalled",
    "down", "untimed",
)  # fmt: skip

_UNACCOUNTED = 0.01
"""The share of an attempt by which a device's clock and the host's may differ."""
_USUAL_STEPS, _SKEW = 100, 10.0


@dataclass(frozen=True)
class AttemptTime:
    """One attempt, from ``start`` to ``end`` in Unix seconds, with the time down before it."""

    attempt: int
    start: float
    end: float
    seconds: Mapping[str, float]
    steps_redone: int


@dataclass(frozen=True)
class Goodput:
    """A run's wall time, in parts that add up to it."""

    attempts: tuple[AttemptTime, ...]
    data_is_inferred: bool = False
    """No data loader was seen, so ``data`` is all of the pause before each forward pass."""

    @property
    def seconds(self) -> dict[str, float]:
        return {part: math.fsum(it.seconds[part] for it in self.attempts) for part in PARTS}

    @property
    def wall_seconds(self) -> float:
        return self.attempts[-1].end - self.attempts[0].start if self.attempts else 0.0

    @property
    def steps_redone(self) -> int:
        return sum(each.steps_redone for each in self.attempts)

    @property
    def share(self) -> float | None:
        """The useful share of the wall time, or ``None`` if over a tenth was not timed."""
        seconds, wall = self.seconds, self.wall_seconds
        return seconds["useful"] / wall if seconds["untimed"] < 0.1 * wall else None


class Leader(NamedTuple):
    """The writer that speaks for an attempt."""

    manifest: Manifest
    tables: Tables
    """All of its rows, superseded or not."""
    cutoff: float
    phases: Columns | None
    began: float


def rows_of(tables: Tables, table: Table) -> Columns | None:
    return join(blocks) if (blocks := [*tables.scan(table)]) else None


def leaders_of(run: RunReader) -> Iterator[Leader]:
    ranks: dict[int, int] = {}
    for manifest in run.manifests:
        ranks[manifest.attempt] = min(manifest.rank, ranks.get(manifest.attempt, manifest.rank))
    of_rank = cache(lambda rank: run.tables("all", rank))
    for attempt, rank in ranks.items():
        tables = next(
            (it for it in of_rank(rank) if it.source.attempt == attempt and it.source.manifest),
            None,
        )
        if tables and (its := tables.source.manifest):
            phases, began = rows_of(tables, PHASES), its.started
            if startups := rows_of(tables, STARTUPS):
                began = min(began, float(startups.wall_time[0] - startups.seconds[0]))
                # A log() before watch() has timed a step that was none.
                phases = phases and phases.select(phases.wall_time >= startups.wall_time[0])
            if phases and its.status == "failed" and _ended_mid_step(tables, int(phases.step[-1])):
                phases = phases[:-1]  # a hang's whole wait is in that step, which was of no use
            yield Leader(its, tables, run.cutoff(tables.source), phases or None, began)


def _ended_mid_step(tables: Tables, step: int) -> bool:
    last = (it.select(it.step == step) for it in tables.outlines(UPDATES)[-1:])
    return any(each.outcome.equal("unfinished").any() for each in last)


def goodput_of(run: RunReader) -> Goodput:
    """Where each attempt's time went. Another tool's run has no attempts."""
    leaders = sorted(leaders_of(run), key=lambda each: each.manifest.started)
    while leaders[1:] and _only_added_results(leaders[-1]):
        leaders.pop()
    attempts: list[AttemptTime] = []
    for leader in leaders:
        attempts.append(_attempt_time(leader, attempts[-1].end if attempts else leader.began))
    timed = [each.phases for each in leaders if each.phases]
    is_inferred = any(2 * each.data_is_inferred.sum() > len(each) for each in timed)
    return Goodput(tuple(attempts), is_inferred)


def _only_added_results(leader: Leader) -> bool:
    """As an evaluation does, perhaps days after training has ended."""
    its = leader.manifest
    has_steps = its.last_step is not None and its.last_step > its.first_step
    return its.status == "finished" and not (has_steps or rows_of(leader.tables, STARTUPS))


def _attempt_time(leader: Leader, since: float) -> AttemptTime:
    """What overlaps the time before ``since`` has been counted for an earlier attempt."""
    its, phases, seconds = leader.manifest, leader.phases, dict.fromkeys(PARTS, 0.0)
    start = max(leader.began, since)
    end = max(_end(leader), start)
    seconds["down"] = start - since
    last_step = its.first_step - 1 if its.last_step is None else its.last_step
    if phases is None:
        first = min(max(its.started, start), end) if last_step > its.first_step else end
        seconds["startup"], seconds["untimed"] = first - start, end - first
    else:
        last_step, times = int(phases.step[-1]), _step_seconds(phases)
        ends, lengths = phases.wall_time, times.sum(axis=1)
        first, last = (min(max(float(it), start), end) for it in (ends[0] - lengths[0], ends[-1]))
        weights = ((ends - start) / lengths.clip(min=1e-9)).clip(0, 1)
        timed = float(lengths @ weights)
        if timed > (1 - _UNACCOUNTED) * (last - first):
            weights *= (last - first) / timed
        else:  # some rows were lost
            seconds["untimed"] = last - first - timed
        seconds |= _parts(leader, phases, times, weights)
        seconds["startup"] += first - start
        has_died = leader.tables.source.status in ("failed", "lost")
        saving = min(_checkpoints_after(leader, last), end - last)
        seconds["checkpoints"] += saving
        seconds["stalled" if has_died else "other"] += end - last - saving
    redone = max(last_step + 1 - max(leader.cutoff, its.first_step), 0)
    return AttemptTime(its.attempt, start, end, seconds, int(redone))


def _end(leader: Leader) -> float:
    """Its last sign of life.

    A heartbeat is dated by the clock of the run's folder, and all else by the job's. So where the
    host's samples show that clock to be off, the last of them stands in for it.
    """
    its, samples = leader.manifest, leader.tables.source.log.blocks(SYSTEM)
    last = float(leader.phases.wall_time[-1]) if leader.phases else its.started
    if len(samples) and len(times := samples[-1].wall_time) > 1:
        patience = _SKEW + 2 * float(np.diff(times).max())
        if abs(its.heartbeat - times[-1]) > patience:
            return max(float(times[-1]), last)
    return max(its.heartbeat, last)


def _step_seconds(phases: Columns) -> NDArray[np.float64]:
    """By step and phase, and in a last column what the first step took beyond a usual one."""
    times = np.column_stack([totals(phases)[0], np.zeros(len(phases))])
    if len(times) > 1:
        usual = np.minimum(times[0], np.median(times[1:_USUAL_STEPS], axis=0))
        usual[EVALUATION] = times[0, EVALUATION]
        usual[-1] = times[0].sum() - usual.sum()
        times[0] = usual
    return times


def _parts(
    leader: Leader, phases: Columns, times: NDArray[np.float64], weights: NDArray[np.float64]
) -> dict[str, float]:
    # A row stands for several steps where few are logged, and a restart may fall among them.
    redone = ((phases.step + 1 - leader.cutoff) / steps_covered(phases.step)).clip(0, 1)
    kept = weights * (1 - redone)
    saving = np.minimum(_checkpoints(leader, phases), times[:, OTHER])
    rest = times[:, OTHER] - saving
    has_forward = times[:, FORWARD] > 0  # or the step's own work is in "other"
    work = [FORWARD, BACKWARD, OPTIMIZER]
    waits = np.minimum(totals(phases)[1][:, work], times[:, work]).sum(axis=1)
    columns: dict[str, Any] = {
        "useful": times[:, work].sum(axis=1) - waits + rest * ~has_forward,
        "data": times[:, DATA],
        "ranks": waits,
        "evaluation": times[:, EVALUATION],
        "checkpoints": saving,
        "other": rest * has_forward,
    }
    return {part: float(column @ kept) for part, column in columns.items()} | {
        "redone": float(times[:, :-1].sum(axis=1) @ (weights * redone)),
        "startup": float(times[:, -1] @ weights),
    }


def _checkpoint_spans(leader: Leader) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """When each ended, and how long it took."""
    if not (spans := rows_of(leader.tables, SPANS)):
        return np.zeros(0), np.zeros(0)
    own = spans[spans.name == "checkpoint"]
    return own.wall_time, own.seconds


def _checkpoints(leader: Leader, phases: Columns) -> NDArray[np.float64]:
    ends, seconds = _checkpoint_spans(leader)
    rows = phases.wall_time.searchsorted(ends)
    return np.bincount(rows, seconds, len(phases) + 1)[:-1].astype(float)


def _checkpoints_after(leader: Leader, time: float) -> float:
    ends, seconds = _checkpoint_spans(leader)
    return float(seconds[ends > time].sum())
