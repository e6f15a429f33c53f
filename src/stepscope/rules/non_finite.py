"""Where a NaN or an infinity was born."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding, Flag, NonFinite, Observation, Parameter, Scalar, Update
from stepscope.rules.base import Rule
from stepscope.rules.tags import OWN, is_gradient_norm, is_held_out, is_loss, is_training_loss
from stepscope.rules.window import Window, walk
from stepscope.schema.table import Columns
from stepscope.schema.tables import (
    NON_FINITE,
    OBSERVATIONS,
    PARAMETERS,
    SCALARS,
    UPDATES,
)

_WORDS = {"nan": "NaN", "inf": "infinite", "-inf": "minus infinity"}
_MAX_HELD_BACK = 40  # a loss scaler halves its scale each time, so by now that is not the cause

_OPERATIONS = {
    "arc": "an inverse sine, cosine or tanh at 1 or beyond",
    "atan2": "atan2 at the origin",
    "division": "a division by zero",
    "exp": "an exp that overflows",
    "log": "the log of zero or less",
    "power": "a fractional or negative power of zero or less",
    "sqrt": "the sqrt of zero or less",
    "std": "the deviation of equal values",
}


@dataclass(kw_only=True)
class NonFiniteRule(Rule):
    """A NaN or an infinity reached the loss, a gradient or a weight.

    The finding names the step, and the innermost layer whose own code made the value from finite
    ones. ``evidence["phase"]`` says where it was born:

    - ``input``: it was already in the batch.
    - ``forward``: in that layer's forward pass, or in the weights that it began with.
    - ``backward``: in that layer's backward pass, or with no layer, in the loss function.
    - ``update``: in the optimizer. No layer is named if it reached them all.
    - ``log``: only a logged value shows it.

    After step 0 it also lists the layer's risky operations, such as a square root, from the graph
    of the first steps. To learn which of them it was, use ``stepscope replay``.

    Harmless values are never reported, such as attention masks and the gradients of a step that a
    loss scaler skips. Where healthy steps have those too, the source is the first event that they
    did not have. A logged validation loss that is not finite is a warning, and any other tag is
    ``info``. With no ``watch``, a logged gradient norm that stays non-finite counts too, since some
    loggers show a NaN loss as 0.
    """

    name = "non_finite"
    reads = (NON_FINITE, OBSERVATIONS, PARAMETERS, SCALARS, UPDATES)

    def __post_init__(self) -> None:
        self._events: list[NonFinite] = []
        self._last_events: list[NonFinite] = []
        self._harmless: set[tuple[object, ...]] = set()
        self._updated_step: int | None = None
        self._first_step = np.iinfo(np.int64).max
        self._waiting: dict[str, Scalar] = {}  # bad values that this step's update may explain
        self._broken_step: int | None = None  # the latest step of the current failure
        self._reported: set[object] = set()
        self._held_back: dict[tuple[Parameter, ...], tuple[int, int]] = {}  # since when, how many
        self._bad_norms: dict[str, tuple[int, int]] = {}  # of the logged norms, likewise
        self._zero_loss_step: int | None = None
        self._singular: dict[str | None, list[str]] = {}  # each layer's kinds of risky operation
        self._spoilt: dict[int, list[Parameter]] = {}  # those that were not finite when first seen

    def update(self, window: Window) -> Iterator[Finding]:
        for block in window[PARAMETERS]:
            # A frozen one with infinities may be a mask.
            bad = block[np.isnan(block.norm) | (np.isinf(block.norm) & block.is_trainable)]
            for step, tag, layer in zip(bad.step.tolist(), bad.tag, bad.layer, strict=True):
                self._spoilt.setdefault(step, []).append(Parameter(tag, layer))
        for record in walk(self._marked(window), self._is_alert):
            if isinstance(record, NonFinite):
                self._events.append(record)
            elif isinstance(record, Observation):
                self._singular |= dict(map(tuple, record.facts["layers"]))
            elif isinstance(record, Update):
                yield from self._update(record)
            else:
                yield from self._scalar(record)

    def finish(self) -> Iterator[Finding]:
        yield from self._settle(self._events)

    def _marked(self, window: Window) -> list[tuple[Columns, NDArray[np.bool_]]]:
        """The rows that can matter, and of those the ones that matter even while all is well."""
        marked = [(block, np.ones(len(block), bool)) for block in window[NON_FINITE]]
        for scalars in window[SCALARS]:
            scalars = scalars.select(scalars.tag.where(lambda tag: not tag.startswith(OWN)))
            is_bad = ~np.isfinite(scalars.value)
            lowest = np.minimum.accumulate(np.append(self._first_step, scalars.step[:-1]))
            is_telling = scalars.tag.where(is_gradient_norm)
            if (is_zero := scalars.value == 0).any():
                is_telling = is_telling | (is_zero & scalars.tag.where(is_training_loss))
            kept = marks = is_bad | is_telling | (scalars.step < lowest)
            if tags := {*scalars.tag[is_bad].tolist(), *self._waiting}:
                kept = marks | scalars.tag.where(tags.__contains__)
            marked.append((scalars[kept], marks[kept]))
        updates = [(block, _is_odd(block)) for block in window[UPDATES]]
        odd = [block.position[marks] for block, marks in (*marked, *updates)]
        for block, marks in updates:  # each needs to know of the update before it
            marks[block.position.searchsorted(np.concatenate(odd)) - 1] = marks[-1] = True
        seen = [block.select(block.what == "singular") for block in window[OBSERVATIONS]]
        return marked + updates + [(block, np.ones(len(block), bool)) for block in seen]

    def _is_alert(self) -> bool:
        """Whether a row with nothing wrong in it would still change anything."""
        is_open = self._events or self._last_events or self._waiting or self._held_back
        return bool(is_open) or any("nan" in site[2:] for site in self._harmless)

    def _scalar(self, scalar: Scalar) -> Iterator[Finding]:
        if scalar.tag in self._waiting:  # logged again, so no update is coming for the last one
            yield from self._settle(self._events)
        self._first_step = min(self._first_step, scalar.step)
        if is_gradient_norm(scalar.tag):
            yield from self._logged_norm(scalar)
        elif scalar.value == 0 and is_training_loss(scalar.tag):
            self._zero_loss_step = scalar.step
        if not math.isfinite(scalar.value):
            self._waiting[scalar.tag] = scalar
            if scalar.step == self._updated_step:
                yield from self._settle(self._last_events)
            elif self._updated_step is None and scalar.step > self._first_step:
                yield from self._settle([])  # nothing is watched, or an update would have come

    def _logged_norm(self, norm: Scalar) -> Iterator[Finding]:
        """Some loggers leave a NaN out of the loss's mean, and so log a loss of zero."""
        first, count = self._bad_norms.pop(norm.tag, (norm.step, 0))
        if math.isfinite(norm.value) or self._updated_step is not None:
            return
        self._bad_norms[norm.tag] = first, count + 1
        is_hidden = self._zero_loss_step is not None and self._zero_loss_step >= first
        is_lasting = is_hidden or norm.step - first >= _MAX_HELD_BACK
        if count >= 2 and is_lasting and self._broken_step is None:
            hidden = " The loss reads 0 only because its logger leaves out NaNs." * is_hidden
            finding = replace(
                self._logged(norm),
                severity="critical",
                step=first,
                message=f"{norm.tag} has not been finite since step {first}.{hidden}",
                advice="Call watch(model, optimizer) to have the layer named.",
            )
            yield from self._begin(first, finding)

    def _update(self, update: Update) -> Iterator[Finding]:
        events, self._events = self._events, []
        if self._broken_step is None or self._broken_step < update.step - 1:
            # The step before has had its chance to log a bad loss, so what it saw did no harm.
            # A mask is there for good, but a NaN may have been one batch that the job threw away.
            self._harmless = {site for site in self._harmless if "nan" not in site[2:]}
            self._harmless.update(_site(s) for s in self._last_events if s.phase != "backward")
        self._last_events, self._updated_step = events, update.step
        # Where one update stands for several steps, a loss may have gone bad before the last.
        if any(each.step < update.step for each in self._waiting.values()):
            yield from self._settle([each for each in events if each.step < update.step])
        if finding := self._judge(update, events):
            yield from self._begin(update.step, finding)
        if self._waiting:
            yield from self._settle(events)

    def _judge(self, update: Update, events: list[NonFinite]) -> Finding | None:
        gradients = _non_finite(update, update.gradient_norms)
        weights = _non_finite(update, update.weight_norms)
        # With no optimizer watched, only the weights tell whether a loss scaler stepped in.
        if update.outcome == "skipped" or (
            update.outcome == "unknown" and gradients and not weights
        ):
            return self._hold_back(update, events)
        if self._held_back:
            self._held_back.pop(update.parameters, None)
        if gradients or weights:
            return self._explain(update, events, gradients, weights)
        if update.outcome == "unfinished":  # the job may have stopped at a loss it never logged
            birth = self._birth(events)
            if birth and birth.phase != "backward" and birth.kind != "-inf":
                return self._born_at(birth)
        return None

    def _hold_back(self, update: Update, events: list[NonFinite]) -> Finding | None:
        """Steps that leave the weights alone do no harm, unless there is no end to them."""
        first, count = self._held_back.get(update.parameters, (update.step, 0))
        self._held_back[update.parameters] = first, count + 1
        if count + 1 < _MAX_HELD_BACK:
            return None
        birth = self._birth(events) or NonFinite(first, update.wall_time, "backward", None, "nan")
        finding = self._born_at(birth, skipped_steps=count + 1)
        message = f"{finding.message} That has held back {count + 1} steps in a row."
        return replace(finding, step=first, message=message)

    def _begin(self, step: int, finding: Finding) -> Iterator[Finding]:
        """Report the first step of a failure, and the same birthplace only once."""
        ongoing = self._broken_step is not None and step <= self._broken_step + 1
        self._broken_step = max(step, self._broken_step or 0)
        place = (finding.layer, (finding.evidence or {}).get("phase"))
        if not ongoing and place not in self._reported:
            self._reported.add(place)
            yield finding

    def _settle(self, events: list[NonFinite]) -> Iterator[Finding]:
        waiting, self._waiting = self._waiting.values(), {}
        for scalar in sorted(waiting, key=lambda each: not is_training_loss(each.tag)):
            if is_training_loss(scalar.tag):
                birth = self._birth([s for s in events if s.phase != "backward"])
                finding = self._born_at(birth) if birth else self._logged(scalar)
                yield from self._begin(scalar.step, replace(finding, tag=scalar.tag))
            elif scalar.tag not in self._reported and self._broken_step is None:
                self._reported.add(scalar.tag)
                yield self._logged(scalar)

    def _birth(self, events: list[NonFinite]) -> NonFinite | None:
        suspects = (s for s in events if not s.mask_like and _site(s) not in self._harmless)
        return next(suspects, None)

    def _explain(
        self,
        update: Update,
        events: list[NonFinite],
        gradients: list[Parameter],
        weights: list[Parameter],
    ) -> Finding:
        evidence = {"non_finite_gradients": len(gradients), "non_finite_weights": len(weights)}
        if birth := self._birth(events):
            return self._born_at(birth, **evidence)
        parameters = gradients or weights
        # A bad gradient spreads towards the first layer, so the last one to have it is nearest
        # its source. But clipping or a bad rate reaches every layer at once, and points to none.
        reached = np.count_nonzero(update.flags & Flag.HAS_GRADIENT)
        everywhere = len(parameters) >= reached and len({p.layer for p in parameters}) > 1
        layer = None if everywhere else parameters[-1].layer
        subject = f"{len(parameters)} parameters" if everywhere else parameters[-1].tag
        if gradients:
            phase, message = "backward", f"The gradient of {subject} became non-finite."
            advice = (
                "Look for an overflow, a gradient hook, or a loss term made from the weights. If "
                "ranks share gradients, stepscope check says whether it began on another."
            )
        else:
            phase = "update"
            though = ", though the gradients were finite" if reached else ""
            message = f"The optimizer left {subject} non-finite{though}."
            advice = "Check the learning rate, and the optimizer's epsilon in low precision."
        return Finding(
            rule=self.name,
            severity="critical",
            step=update.step,
            layer=layer,
            message=message,
            advice=advice,
            evidence={"phase": phase, "parameters": [p.tag for p in parameters[:10]], **evidence},
        )

    def _born_at(self, birth: NonFinite, **evidence: Any) -> Finding:
        value, layer = _WORDS[birth.kind], birth.layer
        subject = layer or "the model's own forward()"
        if spoilt := self._spoilt_weights(birth):
            more = len(self._spoilt[birth.step]) - 1
            message = f"{spoilt[0]} was not finite before its first update"
            message += f", nor {'were' if more > 1 else 'was'} {more} more." if more else "."
            advice = (
                "Go back to an earlier checkpoint. If none was loaded, initialise what torch.empty "
                "or to_empty made."
            )
            evidence["parameters"] = spoilt[:10]
        elif birth.phase == "input":
            message = f"The input of {layer or 'the model'} already held a value that is {value}."
            advice = "Check this step's batch and its preprocessing."
            if layer:  # it was called directly, so the code before it was not seen
                advice = f"Check the code that calls {layer}, and this step's batch."
            layer = None
        elif birth.phase == "forward":
            message = (
                f"A value became {value} in the forward pass of {subject}, from finite inputs."
            )
            advice = "Look there for a division by zero, an overflow, or log or sqrt of a negative."
        elif layer is None:
            message = (
                f"The gradient became {value} in the backward pass of the loss function. The "
                "model's output was finite."
            )
            advice = "Look there for log, sqrt or a division at zero, also behind a torch.where."
        else:
            message = (
                f"The gradient became {value} in the backward pass of {subject}. "
                "The forward pass and the gradient it was given were finite."
            )
            advice = "Look there for sqrt, norm, pow or log at zero, also behind a torch.where."
        if birth.phase != "input" and not spoilt and (kinds := self._singular.get(layer)):
            *others, last = (_OPERATIONS[each] for each in kinds)
            listed = f"{', '.join(others)} or {last}" if others else last
            message += f" The likely cause is {listed}."
            advice = "Keep that operation away from such inputs, with an epsilon or a clamp."
            evidence["operations"] = kinds
        return Finding(
            rule=self.name,
            severity="critical",
            step=birth.step,
            layer=layer,
            message=message,
            advice=advice,
            evidence={"phase": birth.phase, "kind": birth.kind, **evidence},
        )

    def _spoilt_weights(self, birth: NonFinite) -> list[str]:
        """The weights inside the birth's layer that were not finite before their first update."""
        spoilt = self._spoilt.get(birth.step, ()) if birth.phase == "forward" else ()
        inside = f"{birth.layer}." if birth.layer else ""
        return [each.tag for each in spoilt if f"{each.layer}.".startswith(inside)]

    def _logged(self, scalar: Scalar) -> Finding:
        kind = str(scalar.value)
        finding = Finding(
            rule=self.name,
            severity="info",  # an empty class makes a precision NaN, and a "best" starts infinite
            step=scalar.step,
            tag=scalar.tag,
            message=f"The logged value of {scalar.tag} was {_WORDS[kind]}.",
            evidence={"phase": "log", "kind": kind},
        )
        if not is_loss(scalar.tag):
            return finding
        return replace(
            finding,
            severity="warning" if is_held_out(scalar.tag) else "critical",
            advice="Check the loss function and this step's targets."
            if self._updated_step is not None
            else "Call watch(model, optimizer) to have the layer named.",
        )


def _is_odd(updates: Columns) -> NDArray[np.bool_]:
    is_finite = np.isfinite(updates.gradient_norms) & np.isfinite(updates.weight_norms)
    is_over = updates.outcome.equal("applied") | updates.outcome.equal("unknown")
    return np.asarray(~(is_finite.all(1) & is_over))


def _site(event: NonFinite) -> tuple[object, ...]:
    """Only a scheduled step tells the sign of every infinity."""
    return event.phase, event.layer, event.kind.lstrip("-")


def _non_finite(update: Update, norms: np.ndarray[Any, Any]) -> list[Parameter]:
    """A frozen parameter is left out: it may be a mask, and if it does harm, that will show."""
    if np.isfinite(norms).all():
        return []
    bad = ~np.isfinite(norms) & (update.flags & (Flag.TRAINABLE | Flag.HIDDEN_GRADIENT) != 0)
    return [update.parameters[index] for index in np.flatnonzero(bad)]
