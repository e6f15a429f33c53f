"""``stepscope.check``."""

import copy
from collections.abc import Iterator

from stepscope.api.configuring import Rules, resolve_rules
from stepscope.read import stream
from stepscope.read.contents import RunContents
from stepscope.read.logdir import Logdir
from stepscope.records import Finding
from stepscope.rules.base import NOT_MEASURED, Rule, not_measured
from stepscope.rules.diagnosis import Diagnosis, in_order, of_run
from stepscope.rules.ranks import across_ranks, on_rank
from stepscope.storage.parallel import in_parallel
from stepscope.storage.uris import Uri, open_for_reading


def check(uri: Uri, *, rules: Rules | None = None) -> list[Finding]:
    """Diagnose a run, or every run below a logdir, from what is stored.

    Causes come before their symptoms. What could not be checked is an info finding of the rule
    ``not_measured``. ``rules`` takes the place of the default ones; each run gets its own copies.
    """
    templates = resolve_rules(rules)
    logdir = Logdir(open_for_reading(uri))
    logdir.refresh()
    runs = logdir.require_runs()
    in_parallel(RunContents.prepare, runs)
    return [finding for run in runs for finding in diagnose(run, templates)]


def diagnose(run: RunContents, rules: list[Rule]) -> list[Finding]:
    findings: list[Finding] = []

    def rule_failed(rule: str, why: str) -> None:
        findings.append(not_measured(f"Could not finish {rule}: {why}."))

    found: list[Finding] = []
    is_distributed = any(manifest.world_size > 1 for manifest in run.manifests)
    ranks = run.measured()
    for rank, measured in ranks.items():
        diagnosis = Diagnosis(copy.deepcopy(rules), rule_failed)
        for finding in diagnosis.observe(stream.records(run, rank, measured)) + diagnosis.finish():
            if finding.rule != NOT_MEASURED:
                found.append(on_rank(finding, rank if is_distributed else None))
            elif rank == min(ranks):  # the others are not expected to have logged a loss
                found.append(finding)
    # The job may have run rules of its own, which cannot be run again from here.
    judged = {rule.name for rule in rules} | {finding.rule for finding in found}
    found += [finding for finding in run.findings() if finding.rule not in judged]
    return _of(run, [*dict.fromkeys(findings), *found])


def stored_findings(run: RunContents) -> list[Finding]:
    """What the live rules have found so far. Far cheaper than diagnosing again."""
    return _of(run, run.findings())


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
        if run.status == "lost":
            finding = not_measured(
                "The job stopped without closing its run, so its last second may be missing.",
                step=run.last_step,
                advice="Look for an out-of-memory kill or a preemption in the system's logs.",
            )
            yield on_rank(finding, latest.rank if latest.world_size > 1 else None)
