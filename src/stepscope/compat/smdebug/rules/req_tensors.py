"""The tensors that a rule needs before it can judge a step."""

from collections.abc import Iterable

from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.core.tensor import Tensor
from stepscope.compat.smdebug.trials import Trial


class RequiredTensors:
    """``trial`` is by default the base trial. Steps are global."""

    def __init__(self, base_trial: Trial, other_trials: Iterable[Trial] | None = None) -> None:
        self.base_trial = base_trial
        self._steps: dict[Trial, dict[str, list[int]]] = {
            trial: {} for trial in (base_trial, *(other_trials or ()))
        }

    def add(
        self,
        name: str,
        steps: Iterable[int],
        trial: Trial | None = None,
        should_match_regex: bool = False,
    ) -> None:
        trial, steps = trial or self.base_trial, list(steps)
        for each in (
            trial.tensor_names(regex=name) if should_match_regex else [trial.tensor(name).name]
        ):
            self._steps[trial].setdefault(each, []).extend(steps)

    def get(self, trial: Trial | None = None) -> list[Tensor]:
        return [Tensor(name, trial or self.base_trial) for name in self.get_names(trial)]

    def get_names(self, trial: Trial | None = None) -> list[str]:
        return list(self._steps[trial or self.base_trial])

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        return self._steps[trial or self.base_trial][name]

    def clear(self) -> None:
        for required in self._steps.values():
            required.clear()

    def fetch(self) -> None:
        """Wait for every step, and raise unless each tensor was saved there, if only reduced."""
        for trial, required in self._steps.items():
            trial.wait_for_steps(sorted({step for steps in required.values() for step in steps}))
            for name, steps in required.items():
                for step in steps:
                    Tensor(name, trial).workers(step, ModeKeys.GLOBAL)
