"""Copies of a model that ought to be equal, and are not."""

import math
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding, Flag, Parameter
from stepscope.rules.base import Rule, not_measured
from stepscope.rules.duplicate_data import fed_alike
from stepscope.rules.replicas import ROUNDING, relative_gap
from stepscope.rules.settings import Regex
from stepscope.rules.stored import StoredRun, Updates

Norms = NDArray[np.float32]

_OPENING = 5
"""The steps from which it is learnt which ranks share which gradients."""
_SHORTEST_WINDOW, _WINDOW = 200, 4000
"""The steps in which to look for the averaging of local SGD."""
_GATHERED = 1 << 20
"""How many norms are put side by side at once."""
_NEVER = np.iinfo(np.int64).max
_ENOUGH = 20
_FORGOTTEN, _MOSTLY_KEPT = 0.4, 0.8
_UNLIKELY = math.log(0.05)


class _Step(NamedTuple):
    """Each array has a row for each rank, and a column for each parameter."""

    step: int
    weights: Norms
    gradients: Norms
    flags: NDArray[np.uint8]


class _Plan(NamedTuple):
    twins: NDArray[np.intp]
    """For each rank and parameter, the rank whose copy it should equal. That may be its own."""
    unshared: NDArray[np.bool_]
    """It should have shared its gradients with its twin, and never did."""
    doubtful: NDArray[np.bool_]
    """It may well be its rank's own by design."""
    tolerance: float


@dataclass(kw_only=True)
class ReplicaDrift(Rule):
    """Data-parallel weights differ between ranks, judged by their norms at every step."""

    tolerance: float = 1e-6
    """The relative difference between two norms that still counts as none."""
    ignore: Regex = "(?i)expert|moe"
    """The parameters of which each rank may keep its own from the start."""

    def review(self, run: StoredRun) -> Iterator[Finding]:
        if len(run.ranks) < 2:
            return
        holders: dict[tuple[Parameter, ...], list[int]] = {}
        for rank in run.ranks:
            blocks = sorted(run._update_blocks(rank), key=lambda block: block.wall_times[0])
            for parameters in dict.fromkeys(block.parameters for block in blocks):
                holders.setdefault(parameters, []).append(rank)
        if watched := {rank for ranks in holders.values() for rank in ranks}:
            if absent := sorted({*run.ranks} - watched):
                yield not_measured(
                    f"Rank {absent[0]} watched no model, so its weights were not compared.",
                    advice="Call watch(model, optimizer) on every rank.",
                )
            # A pipeline's stages hold different parameters, and so are never compared.
            shared = ((parameters, ranks) for parameters, ranks in holders.items() if ranks[1:])
            yield from islice(chain.from_iterable(self._judge(run, *each) for each in shared), 1)

    def _judge(
        self, run: StoredRun, parameters: tuple[Parameter, ...], ranks: list[int]
    ) -> Iterator[Finding]:
        steps = _steps(run, parameters, ranks)
        opening = list(islice(steps, _OPENING))
        if len(opening) < (_OPENING if run.is_running else 2):
            return
        plan = self._plan(run, parameters, ranks, opening)
        steps = chain(opening, steps)
        recent: deque[_Step] = deque(maxlen=3)
        since = np.zeros(plan.twins.shape, np.int64)
        differed = np.zeros(plan.twins.shape, bool)
        for now in steps:
            recent.append(now)
            gaps = relative_gap(now.weights, np.take_along_axis(now.weights, plan.twins, 0))
            gaps[plan.doubtful] = 0
            since[~differed], differed = now.step, gaps > 0
            if (apart := gaps > plan.tolerance).any():
                break
        else:
            if plan.doubtful.any():
                yield self._own_parameters(parameters, ranks, plan, opening[0].step)
            return
        first = int(since[apart].min())
        row, column = np.unravel_index(np.argmax(gaps * (apart & (since == first))), gaps.shape)
        twin = plan.twins[row, column]
        window = [now, *islice(steps, _WINDOW)]
        pairs = np.array([each.gradients[[row, twin]] for each in window])
        shares = not (relative_gap(pairs[:, 0], pairs[:, 1]) > ROUNDING)[:, apart[row]].any()
        if not shares:
            if _is_averaged(np.array([each.weights[row] - each.weights[twin] for each in window])):
                yield not_measured(
                    "The ranks' weights differ but keep coming together, as when they average "
                    "their weights at intervals. They were not compared further.",
                    step=first,
                    advice="Unless this is local SGD, check that the gradients are averaged.",
                )
                return
            if run.is_running and len(window) < _SHORTEST_WINDOW:
                return
        peers = np.flatnonzero(plan.twins[:, column] == twin)
        odd, usual = _odd_one(np.array([each.weights[peers, column] for each in recent]))
        cause = "weights" if shares else "never_shared" if plan.unshared[row, column] else "stopped"
        drifted = [parameters[index] for index in np.flatnonzero(apart.any(0))]
        is_whole = cause == "never_shared" and _covers_all(plan.unshared, opening)
        odd_rank, usual_rank = ranks[peers[odd]], ranks[peers[usual]]
        subject = "The model" if is_whole else parameters[column].tag
        more = f" So do {len(drifted) - 1} more parameters." if drifted[1:] and not is_whole else ""
        why, advice = _CAUSES[cause]
        yield Finding(
            rule=self.name,
            step=first,
            rank=odd_rank,
            layer=None if is_whole else parameters[column].layer,
            message=f"{subject} differs between rank {odd_rank} and rank {usual_rank}{why}.{more}",
            advice=advice,
            evidence={
                "cause": cause,
                "parameters": [each.tag for each in drifted[:10]],
                "norms": {str(ranks[peer]): float(now.weights[peer, column]) for peer in peers},
            },
        )

    def _plan(
        self,
        run: StoredRun,
        parameters: tuple[Parameter, ...],
        ranks: list[int],
        opening: list[_Step],
    ) -> _Plan:
        weights = np.array([each.weights for each in opening])
        gradients = np.array([each.gradients for each in opening])
        learns = (gradients > 0).any(0)
        # Where there is no gradient to go by, equal weights show a copy, unless they are zeros.
        twins = _twins(np.where(learns, gradients, np.where(weights > 0, weights, np.nan)[:1]))
        own = np.arange(len(ranks))[:, None]
        sizes = np.stack([np.bincount(column, minlength=len(ranks)) for column in twins.T], 1)
        is_private = np.array([bool(re.search(self.ignore, each.tag)) for each in parameters])
        is_private &= bool(self.ignore)
        is_shard = (opening[0].flags & Flag.SHARD > 0).any(0)
        usual = sizes.argmax(0)
        alone = (sizes == 1) & (own != usual) & learns & ~is_private & ~is_shard

        noise = relative_gap(gradients, np.take_along_axis(gradients, twins[None], 1)).any()
        tolerance = max(self.tolerance, ROUNDING) if noise else self.tolerance  # unlike devices
        is_whole = _covers_all(alone, opening)
        stride = np.abs(np.diff(weights, axis=0)).max(axis=(0, 1))
        distance = np.abs(weights[0] - np.take_along_axis(weights[0], usual[None], 0))
        began_alike = bool((distance <= 4 * stride)[alone].all())
        # Ranks that are fed alike and hold different weights are parts of one model.
        may_be_parts = ranks != list(run.ranks) or bool(fed_alike(run))
        signs = (is_whole, began_alike, not may_be_parts)
        is_fault = sum(signs) >= 2  # each alone has an innocent explanation
        if not is_fault and may_be_parts:
            alone[:] = False
        twins = np.where(alone, usual, twins)
        return _Plan(twins, alone & is_fault, alone & (not is_fault), tolerance)

    def _own_parameters(
        self, parameters: tuple[Parameter, ...], ranks: list[int], plan: _Plan, step: int
    ) -> Finding:
        rows, columns = np.nonzero(plan.doubtful)
        return Finding(
            rule=self.name,
            severity="info",
            step=step,
            rank=ranks[rows[0]],
            layer=parameters[columns[0]].layer,
            message=f"Each rank trains a {parameters[columns[0]].tag} of its own.",
            advice="That is right for a shard or an expert. Otherwise, add the layer to the model "
            "before wrapping it.",
            evidence={"cause": "own", "parameters": [parameters[i].tag for i in columns[:10]]},
        )


_CAUSES = {
    "weights": (
        ", though they share their gradients",
        "Look for what only some ranks do to the weights: initialising, loading, clipping, a "
        "skipped step or another learning rate.",
    ),
    "never_shared": (
        ", which have never shared its gradients",
        "Wrap the whole model in DistributedDataParallel, and call the wrapper, not its module. "
        "For local SGD or an ensemble, switch this rule off.",
    ),
    "stopped": (
        ", whose gradients have stopped being equal",
        "Look for a step under no_sync(), or for gradients that are changed after their averaging.",
    ),
}


def _steps(run: StoredRun, parameters: tuple[Parameter, ...], ranks: list[int]) -> Iterator[_Step]:
    """Those that every rank finished, from the first at which one of them was applied."""
    blocks = [_last_of_each_step(run._update_blocks(rank), parameters) for rank in ranks]
    begun = min(block.steps[~block.skipped].min(initial=_NEVER) for block in blocks)
    finished = (block.steps[~block.ended_as("unfinished")] for block in blocks)
    steps = reduce(partial(np.intersect1d, assume_unique=True), finished)
    steps = steps[steps >= begun]
    size = max(_GATHERED // (len(ranks) * len(parameters)), 1)
    for part in (steps[start : start + size] for start in range(0, len(steps), size)):
        taken = [block.take(block.steps.searchsorted(part)) for block in blocks]
        weights = np.stack([each.weight_norms for each in taken], 1)
        gradients = np.stack([each.gradient_norms for each in taken], 1)
        flags = np.stack([each.flags for each in taken], 1)
        gradients[~np.isfinite(gradients)] = 0
        is_finite: Any = np.isfinite(weights).all((1, 2))  # the rest is for non_finite to tell
        yield from compress(map(_Step, part.tolist(), weights, gradients, flags), is_finite)


def _last_of_each_step(blocks: Sequence[Updates], parameters: tuple[Parameter, ...]) -> Updates:
    own = [block for block in blocks if block.parameters == parameters]
    block = own[0].join(own) if own[1:] else own[0]
    if (np.diff(block.steps) > 0).all():
        return block
    _, from_end = np.unique(block.steps[::-1], return_index=True)
    return block.take(len(block.steps) - 1 - from_end)


def _twins(series: Norms) -> NDArray[np.intp]:
    """For each rank and parameter, the first rank whose numbers match its own at every step."""
    twins = np.full(series.shape[1:], -1)
    for rank in range(len(twins)):
        if (unmatched := twins[rank] < 0).any():
            matches = relative_gap(series, series[:, [rank]]).max(0) <= ROUNDING
            matches[rank] = True
            twins[matches & unmatched & (twins < 0)] = rank
    return twins


def _covers_all(marked: NDArray[np.bool_], opening: list[_Step]) -> bool:
    learns = np.any([each.gradients > 0 for each in opening], axis=(0, 1))
    return bool(marked[:, learns].any(0).all())


def _is_averaged(differences: Norms) -> bool:
    """Whether, at regular steps, the difference between two ranks forgets what it was.

    Weights are measured before they are averaged, so it is never seen to vanish.
    """
    scales = np.linalg.norm(differences.astype(float), axis=0)
    even = differences[:, scales > 0] / scales[scales > 0]  # so that every parameter has a say
    before, after = even[:-1], even[1:]
    sizes = (before * before + after * after).sum(1)
    # 1 where the difference stays as it was, and about 0 where it begins afresh.
    kept = 2 * (before * after).sum(1) / np.maximum(sizes, np.finfo(float).tiny)
    if len(kept) >= _ENOUGH and kept.mean() < _FORGOTTEN:  # they average at every step
        return True
    # Copies that chase one optimum also forget at times, so the rhythm must be beyond chance.
    forgot = kept < _MOSTLY_KEPT
    for period in range(2, len(kept) // 3 + 1):
        phases = np.arange(len(kept)) % period
        hits, tries = np.bincount(phases, forgot), np.bincount(phases)
        best = np.argmax(hits / tries)
        if (rate := hits[best] / tries[best]) >= 0.7:
            chance = (forgot.sum() - hits[best] + 1) / (len(kept) - tries[best] + 2)
            ways = period * math.comb(tries[best], int(hits[best]))
            if rate > chance and math.log(ways) + hits[best] * math.log(chance) < _UNLIKELY:
                return True
    return False


def _odd_one(norms: Norms) -> tuple[int, int]:
    """From the last steps' norms of some copies, the one that strayed and one that did not."""
    counts = Counter(norms[-1].tolist())
    ((commonest, count),) = counts.most_common(1)
    usual = norms[-1].tolist().index(commonest)
    odd = int(np.argmax(np.abs(norms[-1] - commonest)))
    if 2 * count <= norms.shape[1] and len(norms) == 3:  # no majority, so go by their trends
        swerves = np.abs(np.diff(norms, 2, axis=0))[0]
        if swerves[usual] > 4 * swerves[odd]:
            return usual, odd
    return odd, usual
