"""``stepscope.check``."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from stepscope.api.configuring import Rules, RuleSet, resolve_rules
from stepscope.api.stored_run import RunView
from stepscope.errors import StopTraining, describe
from stepscope.read.contents import RunContents
from stepscope.read.logdir import Logdir
from stepscope.read.stream import Stream
from stepscope.records import Finding
from stepscope.rules.base import NOT_MEASURED, Rule, needs_stored_run, not_measured, reviews
from stepscope.rules.diagnosis import Diagnosis, in_order, of_run
from stepscope.rules.ranks import across_ranks, on_rank
from stepscope.storage.parallel import in_parallel
from stepscope.storage.uris import Uri, is_remote, open_for_reading

_MEANT = (StopTraining.__name__, KeyboardInterrupt.__name__)


def check(uri: Uri, *, rules: Rules | None = None) -> list[Finding]:
    """Diagnose a run, or every run below a logdir, from what is stored.

    Causes come before their symptoms. What could not be checked is an info finding of the rule
    ``not_measured``. ``rules`` is as for ``start``, and each run gets its own copies of them.
    """
    store = open_for_reading(uri)
    chosen, logdir = resolve_rules(rules, store), Logdir(store)
    logdir.refresh()
    runs = logdir.require_runs()
    in_parallel(RunContents.prepare, runs)
    return [finding for run in runs for finding in diagnose(run, chosen)]


def diagnose(
    run: RunContents, chosen: RuleSet, *, finish: bool = True, replay: bool = True
) -> list[Finding]:
    """Without ``finish``, rules are not told that the records have ended.

    Without ``replay``, what the live rules found is taken as it was stored, which is far cheaper.
    """
    if run.training:
        return _of(run, [not_measured(f"It is judged as the validation of {run.training.name}.")])
    failures: dict[Finding, None] = {}

    def rule_failed(rule: str, why: str) -> None:
        failures[not_measured(f"Could not finish {rule}: {why.rstrip('.')}.")] = None

    def diagnosis_of(rules: Iterable[Rule]) -> Diagnosis:
        return Diagnosis(_copies(rules, rule_failed), rule_failed)

    rules, notes = _minding_the_job(run, chosen)
    replayed = [rule for rule in rules if replay and not needs_stored_run(rule)]
    reviewers = [rule for rule in rules if reviews(rule)]
    found: list[Finding] = []
    is_distributed = any(manifest.world_size > 1 for manifest in run.manifests)
    ranks = run.measured() if replayed else {}
    for rank, measured in ranks.items():
        diagnosis = diagnosis_of(replayed)
        observed = diagnosis.replay(partial(Stream, run, rank, measured))
        for finding in observed + diagnosis.finish() if finish else observed:
            if finding.rule != NOT_MEASURED:
                found.append(on_rank(finding, rank if is_distributed else None))
            elif rank == min(ranks):  # the others are not expected to have logged a loss
                found.append(finding)
    # The job may have run rules of its own, which cannot be run again from here.
    judged = {rule.name for rule in replayed} | {finding.rule for finding in found} | chosen.off
    for finding in run.findings():
        if finding.rule not in judged:
            is_orphan = finding.caused_by and finding.caused_by.rule in chosen.off
            found.append(replace(finding, caused_by=None) if is_orphan else finding)
    if reviewers:
        reviewed = diagnosis_of(reviewers).review(RunView(run))
        # What a rule lacks may be yet to come.
        found += [finding for finding in reviewed if finish or finding.rule != NOT_MEASURED]
    return _of(run, [*failures, *notes, *found])


def _copies(rules: Iterable[Rule], on_failure: Callable[[str, str], None]) -> Iterator[Rule]:
    for rule in rules:
        try:
            yield copy.deepcopy(rule)
        except Exception as error:
            on_failure(f"the rule {rule.name}", f"it cannot be copied ({describe(error)})")


def _minding_the_job(run: RunContents, chosen: RuleSet) -> tuple[list[Rule], list[Finding]]:
    """The rules to judge with. Where only the job chose, its own verdict stands, with a note.

    Its settings are never applied: they come from the logdir, which anyone may have written.
    """
    noted = run.latest.rules if run.latest else {}
    changes = {name: each for name, each in noted.items() if name not in chosen.named}
    live = {rule.name for rule in chosen.live}
    left_out = {name for name, change in changes.items() if change is False or name in live}
    rules = [rule for rule in chosen.rules.values() if rule.name not in left_out]
    present = {rule.name for rule in chosen.rules.values()}
    notes = [
        _note(name, change, is_live=name in live, is_on=name in present)
        for name, change in changes.items()
        if name in present or not (change is False or chosen.is_whole_list)
    ]
    return rules, notes


def _note(name: str, change: Any, *, is_live: bool, is_on: bool) -> Finding:
    if change is False:
        message = f"The job switched {name} off, so it was not checked."
    elif is_live:
        message = f"The job tuned {name} to {change}, so its own findings stand for that rule."
    elif is_on:
        message = f"The job tuned {name} to {change}, but it was checked with its defaults."
    else:
        message = f"The job turned {name} on, but it runs only in check, where it is off."
    return not_measured(message, advice="Settings in stepscope.toml hold for the job and check.")


def _of(run: RunContents, findings: list[Finding]) -> list[Finding]:
    merged = across_ranks([*findings, *_blind_spots(run)])
    return in_order(of_run(finding, run.name) for finding in merged)


def _blind_spots(run: RunContents) -> Iterator[Finding]:
    for manifest, gap in run.gaps():
        finding = not_measured(f"Could not record {gap.what}: {gap.reason}.", step=gap.step)
        yield on_rank(finding, manifest.rank if manifest.world_size > 1 else None)
    for note in run.damage():
        yield not_measured(f"{note}. The rest was checked.")
    if latest := run.latest:
        heard = {each.rank for each in run.manifests if each.attempt == latest.attempt}
        if silent := [rank for rank in range(latest.world_size) if rank not in heard]:
            yield not_measured(
                f"{len(silent)} of the job's {latest.world_size} ranks recorded nothing here, "
                f"rank {silent[0]} among them.",
                advice="Call start() on every rank, with the same URI.",
            )
        if ending := _ending(run, latest.error or ""):
            ending = replace(ending, evidence={"status": run.status})
            yield on_rank(ending, latest.rank if latest.world_size > 1 else None)


def _ending(run: RunContents, error: str) -> Finding | None:
    """A job that died must not pass for healthy, though its records show nothing wrong."""
    if run.status == "lost":
        lacking = "its last second may be missing"
        if is_remote(run.uri):
            lacking = "its last steps may be waiting on its machine for stepscope sync"
        return not_measured(
            f"The job stopped without closing its run, so {lacking}.",
            step=run.last_step,
            advice="Look for an out-of-memory kill or a preemption in the system's logs.",
        )
    if run.status == "failed" and not error.startswith(_MEANT):
        headline = error.partition("\n")[0].rstrip(".")
        return not_measured(f"The job was cut short by {headline}.", step=run.last_step)
    return None
