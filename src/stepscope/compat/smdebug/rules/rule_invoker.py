"""Taking a rule through a trial."""

from stepscope.compat.smdebug.exceptions import (
    NoMoreData,
    RuleEvaluationConditionMet,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from stepscope.compat.smdebug.rules.rule import Rule
from stepscope.notices import notify


def invoke_rule(
    rule_obj: Rule, start_step: int = 0, end_step: int | None = None, raise_eval_cond: bool = False
) -> None:
    """Judge each saved step before ``end_step``, following a running job until it ends.

    A step at which the condition is met is printed, or with ``raise_eval_cond`` raised. Raises
    ``NoMoreData`` if the job was killed, once all that it saved has been judged.
    """
    judged, obstacle = False, "no step was saved in that range."
    for step in rule_obj.base_trial._follow(start_step or 0, end_step):
        try:
            rule_obj.invoke(step)
        except RuleEvaluationConditionMet as met:
            if raise_eval_cond:
                raise
            notify(met)
            if met.end_of_rule:
                return
        except (NoMoreData, StepUnavailable, TensorUnavailable, TensorUnavailableForStep) as error:
            obstacle = str(error)
            continue
        judged = True
    if not judged:  # silence would pass for health
        notify(f"the rule {rule_obj.rule_name} judged no step: {obstacle}")
