"""Parameters that ought to be learning and are not."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stepscope.records import Finding, Flag, Parameter, Record, TensorStats, Update
from stepscope.rules.base import not_measured
from stepscope.rules.idleness import Cause, History, cause_of, causes_of
from stepscope.rules.layers import largest_layers
from stepscope.rules.skimming import Chunk, Skimmed, SkimmingRule
from stepscope.rules.stored import Updates

_SHORTEST_RUN = 5
_MAX_FINDINGS = 6
# One tensor of a healthy layer can look like this: a key bias, or a norm's scale in bfloat16.
_WHOLE_LAYER_ONLY = {Cause.ZERO_GRADIENT, Cause.UNMOVED}


@dataclass
class _Group:
    """The parameters that one optimizer's updates describe."""

    parameters: Sequence[Parameter]
    histories: list[History]
    flags: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class NotUpdating(SkimmingRule):
    """A trainable parameter has stood still for ``patience`` steps. Frozen ones are left alone."""

    observes = (TensorStats, Update)
    patience: int = 20

    def __post_init__(self) -> None:
        self._histories: dict[str, History] = defaultdict(History)
        self._groups: dict[tuple[Parameter, ...], _Group] = {}
        self._leading: dict[tuple[Cause, int], Finding] = {}
        self._updates = 0
        self._has_seen_shards = False
        self._first_update: Update | None = None  # until any gradient has been seen

    def observe(self, record: Record) -> Iterator[Finding]:
        if isinstance(record, TensorStats) and record.update_ratio is not None:
            self._histories[record.tag].is_moving = bool(record.update_ratio)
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
                    and history.cause in (Cause.LEFT_OUT, Cause.CUT_OFF)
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
        seen = causes_of(block.flags, block.gradient_norms, moved, optimizer_known)
        for history, causes in zip(group.histories, seen, strict=True):
            if history.cause and not history.reported:
                return None
            if any(history.excused(cause) is not history.cause for cause in causes):
                return None
        moves: list[bool] = moved.any(0).tolist()
        return moves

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
            cause = cause_of(group.flags[index], gradients[index], moved[index], optimizer_known)
            cause = cause and history.excused(cause)
            if cause is not history.cause:
                history.begin(cause, update.step)
            if cause is None:
                history.has_learnt |= moved[index]
                continue
            history.idle += 1
            if history.is_due(self.patience):
                due.append(index)
        return due

    def _report(self, group: _Group, due: list[int]) -> Iterator[Finding]:
        trainable = [i for i, flags in enumerate(group.flags) if flags & Flag.TRAINABLE]
        for cause in Cause:
            stuck = [index for index in due if group.histories[index].cause is cause]
            others = set(trainable) - set(stuck)
            healthy = {group.parameters[index].layer for index in others}
            if cause in _WHOLE_LAYER_ONLY:
                stuck = [index for index in stuck if group.parameters[index].layer not in healthy]
            for index in stuck:
                group.histories[index].reported = True
            parts = largest_layers([group.parameters[index] for index in stuck], healthy)
            if cause in (Cause.CUT_OFF, Cause.ZERO_GRADIENT):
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
        cause: Cause,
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
        mild = cause is Cause.ZERO_RATE or (cause is Cause.UNMOVED and alone)
        return Finding(
            rule=self.name,
            severity="info" if mild and healthy else cause.severity,
            step=history.since,
            layer=layer or None,
            tag=tag,
            message=f"For {history.idle} steps {subject} {cause.problem}.{more}",
            advice=None if leading else cause.advice,
            evidence={
                "cause": cause.name.lower(),
                "parameters": [each.tag for each in parameters[:10]],
                "count": len(parameters),
            },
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
