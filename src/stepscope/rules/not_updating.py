"""Parameters that ought to be learning and are not."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding, Flag, Parameter, Record, Severity, TensorStats, Update
from stepscope.rules.base import not_measured
from stepscope.rules.layers import common_layer, lineage
from stepscope.rules.skimming import Chunk, Skimmed, SkimmingRule
from stepscope.rules.stored import Updates

_SHORTEST_RUN = 5
_MAX_FINDINGS = 6
_CUT_ADVICE = "Look for detach(), .data, torch.no_grad() or an unused output after this layer."


class _Wording(NamedTuple):
    severity: Severity
    problem: str
    advice: str


class _Cause(_Wording, Enum):
    LEFT_OUT = (
        "warning",
        "has had gradients but no update: the optimizer does not hold it",
        "Give it to the optimizer, or freeze it with requires_grad_(False).",
    )
    CUT_OFF = ("warning", "has had no gradient: it is cut off from the loss", _CUT_ADVICE)
    ZERO_GRADIENT = (
        "warning",
        "has had a gradient of exactly zero",
        "Look for dead units or a factor of zero after this layer, or for detach().",
    )
    UNMOVED = (
        "warning",
        "has had gradients, but its weights have not changed",
        "Check the optimizer and its learning rate. Updates may be too small for the dtype.",
    )
    ZERO_RATE = (
        "warning",
        "has had a learning rate of zero",
        "Check the learning rate schedule, and that it is stepped.",
    )
    UNUSED = (
        "info",
        "has not been called, and so has not been trained",
        "Call it, remove it, or freeze it with requires_grad_(False).",
    )


# One tensor of a healthy layer can look like this: a key bias, or a norm's scale in bfloat16.
_WHOLE_LAYER_ONLY = {_Cause.ZERO_GRADIENT, _Cause.UNMOVED}
_ANSWERS = (None, *_Cause)


@dataclass(slots=True)
class _History:
    norm: float | None = None
    cause: _Cause | None = None
    since: int = 0
    idle: int = 0
    longest_pause: int = 0
    has_learnt: bool = False
    reported: bool = False


@dataclass
class _Group:
    """The parameters that one optimizer's updates describe."""

    parameters: Sequence[Parameter]
    histories: list[_History]
    flags: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class NotUpdating(SkimmingRule):
    """A trainable parameter has stood still for ``patience`` steps. Frozen ones are left alone."""

    observes = (TensorStats, Update)
    patience: int = 20

    def __post_init__(self) -> None:
        self._histories: dict[str, _History] = defaultdict(_History)
        self._groups: dict[tuple[Parameter, ...], _Group] = {}
        self._moving: set[str] = set()  # changed at the last exact measurement
        self._leading: dict[tuple[_Cause, int], Finding] = {}
        self._updates = 0
        self._has_seen_shards = False
        self._first_update: Update | None = None  # until any gradient has been seen

    def observe(self, record: Record) -> Iterator[Finding]:
        if isinstance(record, TensorStats) and record.update_ratio is not None:
            (self._moving.add if record.update_ratio else self._moving.discard)(record.tag)
        elif isinstance(record, Update) and (record.flags & Flag.SHARD).any():
            self._has_seen_shards = True  # one may be empty, or hold only rows that are never used
        elif isinstance(record, Update):
            yield from self._update(record)

    def finish(self) -> Iterator[Finding]:
        if not self._groups and self._has_seen_shards:
            yield not_measured(
                "Not every rank's shards were recorded, so layers' updates were not checked.",
                advice="Call start() and watch() on every rank, with the same URI.",
            )
        elif not self._groups:
            yield not_measured(
                "No step of a watched model was recorded, so layers were not checked.",
                advice="Call watch(model, optimizer) before training.",
            )
        # A run shorter than the patience is judged on what never moved at all.
        if self._first_update and _SHORTEST_RUN <= self._updates < self.patience:
            yield self._no_gradients(self._first_update)
        for group in self._groups.values():
            yield from self._report(
                group,
                [
                    index
                    for index, history in enumerate(group.histories)
                    if history.idle >= _SHORTEST_RUN
                    and history.cause in (_Cause.LEFT_OUT, _Cause.CUT_OFF)
                    and not (history.has_learnt or history.reported)
                ],
            )

    def _skim(self, chunk: Chunk) -> Skimmed:
        tags = [each.tag for block in chunk.updates for each in block.parameters]
        if self._first_update or not self._updates or len(set(tags)) < len(tags):
            return None
        changes = [self._unchanging(block) for block in chunk.updates]
        if None in changes:
            return None
        for block, moves in zip(chunk.updates, changes, strict=True):
            group, norms = self._groups[block.parameters], block.weight_norms[-1].tolist()
            group.flags = block.flags[-1].tolist()
            self._updates += len(block.steps)
            for history, norm, moved in zip(group.histories, norms, moves or (), strict=True):
                history.norm = norm
                history.idle += len(block.steps) if history.cause else 0
                history.has_learnt |= moved and not history.cause
        return ()

    def _unchanging(self, block: Updates) -> list[bool] | None:
        """Whether each parameter moved, if all go on as they were and none is yet to be told of."""
        group = self._groups.get(block.parameters)
        if not group or (block.flags & Flag.SHARD).any() or not block.gradient_norms.any(1).all():
            return None
        before = [history.norm for history in group.histories]
        if None in before:
            return None
        moved = block.weight_norms != np.vstack([np.array(before), block.weight_norms[:-1]])
        optimizer_known = bool(block.ended_as("applied").all())
        if not optimizer_known and not (block.ended_as("unknown") & moved.any(1)).all():
            return None
        signs = (block.gradient_norms != 0).view(np.int8), moved.view(np.int8)
        bits = _cause_bits(optimizer_known)[block.flags, *signs]
        seen = np.bitwise_or.reduce(bits).tolist()
        for (tag, _), history, each in zip(group.parameters, group.histories, seen, strict=True):
            if history.cause and not history.reported:
                return None
            if any(self._excused(c, tag, history) is not history.cause for c in _causes_in(each)):
                return None
        moves: list[bool] = moved.any(0).tolist()
        return moves

    def _excused(self, cause: _Cause | None, tag: str, history: _History) -> _Cause | None:
        if cause is _Cause.UNMOVED and tag in self._moving:
            return None  # too slow for a 32-bit norm to show
        if cause in (_Cause.UNUSED, _Cause.ZERO_RATE) and history.has_learnt:
            return None  # a finished task's head, or the end of a schedule
        return cause

    def _update(self, update: Update) -> Iterator[Finding]:
        group = self._groups.get(update.parameters)
        if group is None:
            histories = [self._histories[parameter.tag] for parameter in update.parameters]
            group = self._groups[update.parameters] = _Group(update.parameters, histories)
        if update.outcome == "unfinished":
            if not self._updates and update.backward_passes >= self.patience:
                yield self._never_stepped(update)
        elif update.outcome != "skipped":
            self._updates += 1
            if self._updates == 1 or self._first_update:
                yield from self._await_gradients(update)
            if due := self._advance(group, update):
                yield from self._report(group, due)

    def _await_gradients(self, update: Update) -> Iterator[Finding]:
        """No gradient at all can mean convergence, but from the start it means a broken loop."""
        blank = update.outcome == "applied" and not update.gradient_norms.any()
        self._first_update = (self._first_update or update) if blank else None
        if self._first_update and self._updates >= self.patience:
            yield self._no_gradients(self._first_update)
            self._first_update = None

    def _advance(self, group: _Group, update: Update) -> list[int]:
        """Bring each history up to date, and return those that have run out of patience."""
        group.flags = update.flags.tolist()
        norms, gradients = update.weight_norms.tolist(), update.gradient_norms.tolist()
        moved = [h.norm not in (None, norm) for h, norm in zip(group.histories, norms, strict=True)]
        optimizer_known = update.outcome != "unknown"
        # A converged hinge loss sends no gradient anywhere, and an unwatched optimizer may be
        # accumulating. Neither says anything about one layer against another.
        informative = any(gradients) and (optimizer_known or any(moved))
        due = []
        for index, history in enumerate(group.histories):
            history.norm = norms[index]
            if not informative:
                continue
            cause = _cause(group.flags[index], gradients[index], moved[index], optimizer_known)
            cause = cause and self._excused(cause, group.parameters[index].tag, history)
            if cause is not history.cause:
                if history.cause:
                    history.longest_pause = max(history.longest_pause, history.idle)
                history.cause, history.since, history.idle = cause, update.step, 0
            if cause is None:
                history.has_learnt |= moved[index]
                continue
            history.idle += 1
            if not history.reported and history.idle >= self._patience(history):
                due.append(index)
        return due

    def _patience(self, history: _History) -> int:
        """A layer that has paused and come back, such as a rare task's head, may pause longer."""
        return max(self.patience, 4 * history.longest_pause)

    def _report(self, group: _Group, due: list[int]) -> Iterator[Finding]:
        trainable = [i for i, flags in enumerate(group.flags) if flags & Flag.TRAINABLE]
        for cause in _Cause:
            stuck = [index for index in due if group.histories[index].cause is cause]
            others = set(trainable) - set(stuck)
            healthy = {group.parameters[index].layer for index in others}
            if cause in _WHOLE_LAYER_ONLY:
                stuck = [index for index in stuck if group.parameters[index].layer not in healthy]
            for index in stuck:
                group.histories[index].reported = True
            parts = _split([group.parameters[index] for index in stuck], healthy)
            if cause in (_Cause.CUT_OFF, _Cause.ZERO_GRADIENT):
                parts.reverse()  # the last one is nearest the cut
            # Parts that stopped at one step for one reason may run out of patience apart.
            key = cause, min((group.histories[index].since for index in stuck), default=0)
            leading = self._leading.get(key)
            for layer, parameters in parts[:_MAX_FINDINGS]:
                finding = self._finding(cause, layer, parameters, healthy, len(parts), leading)
                leading = self._leading.setdefault(key, finding)
                yield finding

    def _finding(
        self,
        cause: _Cause,
        layer: str,
        parameters: list[Parameter],
        healthy: set[str],
        layers: int,
        leading: Finding | None,
    ) -> Finding:
        history = self._histories[parameters[0].tag]
        tag = parameters[0].tag if layer in healthy else None
        more = f" The same holds for {layers - 1} more." if layers > 1 and not leading else ""
        subject = tag or layer or "the model"
        # While other layers learn, a rate of zero is a way to freeze one, and a lone tensor that
        # stands still is most often a norm's scale in bfloat16.
        alone = len({parameter.layer for parameter in parameters}) == len(parameters)
        mild = cause is _Cause.ZERO_RATE or (cause is _Cause.UNMOVED and alone)
        return Finding(
            rule=self.name,
            severity="info" if mild and healthy else cause.severity,
            step=history.since,
            layer=layer or None,
            tag=tag,
            message=f"For {history.idle} steps {subject} {cause.problem}.{more}",
            advice=None if leading else cause.advice,
            evidence={"cause": cause.name.lower(), "parameters": [p.tag for p in parameters[:10]]},
            caused_by=leading,
        )

    def _no_gradients(self, first: Update) -> Finding:
        return Finding(
            rule=self.name,
            step=first.step,
            message=f"In its first {self._updates} steps the optimizer was given no gradient.",
            advice="Check that zero_grad() does not come between backward() and step(), and that "
            "the loss depends on the model's output."
            if first.backward_passes
            else "Call backward() before step(), on a loss that is not detached from the model.",
            evidence={"cause": "no_gradients", "backward_passes": first.backward_passes},
        )

    def _never_stepped(self, update: Update) -> Finding:
        return Finding(
            rule=self.name,
            step=update.step,
            message=f"After {update.backward_passes} backward passes there was no optimizer step.",
            advice="Call optimizer.step(), on the optimizer that was given to watch().",
            evidence={"cause": "never_stepped", "backward_passes": update.backward_passes},
        )


def _cause(flags: int, gradient: float, moved: bool, optimizer_known: bool) -> _Cause | None:
    if not flags & Flag.TRAINABLE:
        return None
    left_out = optimizer_known and not flags & Flag.OPTIMIZED
    if gradient:
        if moved:
            return None
        if left_out:
            return _Cause.LEFT_OUT
        return _Cause.ZERO_RATE if flags & Flag.ZERO_RATE else _Cause.UNMOVED
    if left_out:
        return None  # neither held nor reached: a teacher, or a backbone under no_grad()
    if flags & Flag.HAS_GRADIENT and flags & Flag.CALLED:
        return _Cause.ZERO_GRADIENT  # weight decay moves it, and teaches it nothing
    if moved:
        return None  # an average of other weights, or another optimizer's
    return _Cause.CUT_OFF if flags & Flag.CALLED else _Cause.UNUSED


@cache
def _cause_bits(optimizer_known: bool) -> NDArray[np.uint8]:
    """``_cause`` as a table by flags, gradient and movement, with a bit for each answer."""
    cases = product(range(256), (0.0, 1.0), (False, True))
    bits = [1 << _ANSWERS.index(_cause(*case, optimizer_known)) for case in cases]
    return np.array(bits, np.uint8).reshape(256, 2, 2)


@cache
def _causes_in(bits: int) -> list[_Cause | None]:
    return [cause for place, cause in enumerate(_ANSWERS) if bits >> place & 1]


def _split(stuck: list[Parameter], healthy: set[str]) -> list[tuple[str, list[Parameter]]]:
    """Group stuck parameters into the largest layers that hold no healthy one."""
    mixed = {ancestor for layer in healthy for ancestor in lineage(layer)}
    parts = defaultdict(list)
    for parameter in stuck:
        clean = (ancestor for ancestor in lineage(parameter.layer) if ancestor not in mixed)
        parts[next(clean, parameter.layer)].append(parameter)
    return [(common_layer(parameters), parameters) for parameters in parts.values()]
