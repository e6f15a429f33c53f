"""Comparing a run's findings with the truth about its program."""

import json
from collections import Counter
from dataclasses import dataclass

import stepscope
from benchmarks.diagnosis.running import losses_file

MEASURES = {
    "rule": "Faults led by the right rule",
    "layer": "Faults with a layer, led by the right layer",
    "step": "NaNs and spikes, led by the exact step",
    "several": "Faults with more than one leading finding",
    "alarm": "Healthy runs with a warning or worse",
    "live": "One-rank runs where live and stored findings disagree",
}
COUNTS_SUCCESSES = {"rule", "layer", "step"}


@dataclass(frozen=True)
class Score:
    """One run's findings, and for each measure that applies, what was missed or else ``None``."""

    name: str
    findings: list
    misses: dict[str, str | None]


def score(program, folder):
    findings = stepscope.check(str(folder))
    alarms = [finding for finding in findings if finding.severity != "info"]
    if program.truth is None:
        misses = {"alarm": f"healthy, got {listed(map(key, alarms))}" if alarms else None}
    else:
        losses = json.loads(losses_file(folder).read_text())
        leading = [finding for finding in alarms if finding.caused_by is None]
        if program.truth.rule == "overtraining":  # it is only ever information
            leading = leading or [each for each in findings if each.rule == "overtraining"]
        misses = judge_fault(program.truth, losses, leading)
    if program.ranks == 1:
        misses["live"] = disagreement(stepscope.load(str(folder)).findings(), findings)
    return Score(folder.name, findings, misses)


def judge_fault(truth, losses, leading):
    """Rule, layer and step are each judged on the first leading finding, whatever the others."""
    accepted = {"rule": {truth.rule}}
    if truth.layers:
        accepted["layer"] = truth.layers
    if truth.step is not None:
        accepted["step"] = {truth.step_in(losses)}
    misses = {}
    for field, values in accepted.items():
        got = getattr(leading[0], field) if leading else None
        wanted = "|".join(map(str, sorted(values)))
        misses[field] = None if got in values else f"{field} {got}, wanted {wanted}"
    misses["several"] = f"led by {listed(map(key, leading))}" if len(leading) > 1 else None
    return misses


def disagreement(live, stored):
    live, stored = (
        Counter(key(finding) for finding in findings if finding.rule != "not_measured")
        for findings in (live, stored)
    )
    if live == stored:
        return None
    return f"only live {listed(live - stored)}, only stored {listed(stored - live)}"


def key(finding):
    return finding.rule, finding.severity, finding.step, finding.layer


def listed(keys):
    described = (" ".join(str(part) for part in each if part is not None) for each in keys)
    return f"[{', '.join(described)}]"


def summary(scores):
    """One line for each measure."""
    for measure, title in MEASURES.items():
        outcomes = [each.misses[measure] for each in scores if measure in each.misses]
        count = outcomes.count(None)
        if measure not in COUNTS_SUCCESSES:
            count = len(outcomes) - count
        share = f"{count / len(outcomes):.0%}" if outcomes else "-"
        yield f"{title:<54}{count:>4} of {len(outcomes):<4}{share:>5}"
