"""``stepscope.check``."""

import copy
from collections.abc import Iterator

from stepscope.read import stream
from stepscope.read.contents import RunContents
from stepscope.read.logdir import Logdir
from stepscope.records import Finding
from stepscope.rules.base import Rule, not_measured
from stepscope.rules.diagnosis import Diagnosis, Rules, in_order, of_run, resolve_rules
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
    return [finding for run in runs for finding in diagnose(run, copy.deepcopy(templates))]


def diagnose(run: RunContents, rules: list[Rule]) -> list[Finding]:
    findings: list[Finding] = []

    def rule_failed(rule: str, why: str) -> None:
        findings.append(not_measured(f"Could not finish {rule}: {why}."))

    diagnosis = Diagnosis(rules, rule_failed)
    found = diagnosis.observe(stream.records(run)) + diagnosis.finish()
    # The job may have run rules of its own, which cannot be run again from here.
    judged = {rule.name for rule in rules} | {finding.rule for finding in found}
    found += [finding for finding in run.rows(Finding) if finding.rule not in judged]
    return _of(run, [*findings, *found])


def stored_findings(run: RunContents) -> list[Finding]:
    """What the live rules have found so far. Far cheaper than diagnosing again."""
    return _of(run, list(run.rows(Finding)))


def _of(run: RunContents, findings: list[Finding]) -> list[Finding]:
    return in_order(of_run(finding, run.name) for finding in [*findings, *_blind_spots(run)])


def _blind_spots(run: RunContents) -> Iterator[Finding]:
    for gap in run.gaps():
        yield not_measured(f"Could not record {gap.what}: {gap.reason}.", step=gap.step)
    for note in run.damage():
        yield not_measured(f"{note}. The rest was checked.")
    if run.status == "lost":
        yield not_measured(
            "The job stopped without closing its run, so its last second may be missing.",
            step=run.last_step,
            advice="Look for an out-of-memory kill or a preemption in the system's logs.",
        )
