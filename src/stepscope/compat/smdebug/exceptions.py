"""smdebug's exceptions. Each is a ``StepscopeError`` too."""

from typing import Any

from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.errors import NotFoundError, StepscopeError


class SMDebugError(StepscopeError):
    """The base of them all."""

    def __reduce__(self) -> tuple[Any, ...]:
        # To cross from a pool's process, although each subclass has arguments of its own.
        return type(self).__new__, (type(self), *self.args), {**vars(self), "args": self.args}


class SMDebugValueError(SMDebugError, ValueError):
    """An argument or a setting has a value that cannot be used."""


class SMDebugTypeError(SMDebugError, TypeError):
    """An argument has the wrong type."""


class SMDebugRuntimeError(SMDebugError, RuntimeError):
    """Something cannot be done in the present state."""


class SMDebugNotImplementedError(SMDebugError, NotImplementedError):
    """A subclass lacks a method."""


class SMDebugCustomerError(SMDebugError):
    """The job was set up wrongly."""


class IndexReaderException(SMDebugError):
    """What is stored cannot be read."""


class MissingCollectionFiles(SMDebugError, NotFoundError):
    """There is no run where a trial was to be opened."""


class InvalidCollectionConfiguration(SMDebugError):
    def __init__(self, c_name: str) -> None:
        super().__init__(
            f"The collection {c_name!r} picks no tensors. Call its include() or add_tensor_name()."
        )
        self.c_name = c_name


class StepNotYetAvailable(SMDebugError):
    def __init__(self, step: int, mode: ModeKeys) -> None:
        super().__init__(f"The job has yet to finish {mode.name} step {step}.")
        self.step, self.mode = step, mode


class StepUnavailable(SMDebugError):
    def __init__(self, step: int, mode: ModeKeys) -> None:
        super().__init__(f"Nothing was saved at {mode.name} step {step}.")
        self.step, self.mode = step, mode


class NoMoreData(SMDebugError):
    def __init__(
        self, step: int, mode: ModeKeys, last_step: int, *, why: str = "has ended"
    ) -> None:
        last = f"Its last saved step is {last_step}" if last_step >= 0 else "It saved no such step"
        super().__init__(f"Cannot wait for {mode.name} step {step}: the job {why}. {last}.")
        self.step, self.mode, self.last_step = step, mode, last_step


class NoMoreProfilerData(SMDebugError):
    def __init__(self, timestamp: float) -> None:
        super().__init__(f"Cannot wait for the time {timestamp}: the job has ended.")
        self.timestamp = timestamp


class TensorUnavailable(SMDebugError):
    def __init__(self, tname: str) -> None:
        super().__init__(
            f"No tensor named {tname!r} was saved. tensor_names() lists those that were."
        )
        self.tname = tname


class TensorUnavailableForStep(SMDebugError):
    def __init__(
        self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL, has_reductions: bool = False
    ) -> None:
        hint = " reduction_values() has what was." if has_reductions else ""
        super().__init__(
            f"The values of {tname!r} were not saved at {mode.name} step {step}.{hint}"
        )
        self.tname, self.step, self.mode, self.has_reductions = tname, step, mode, has_reductions


class ShapeUnavailableForStep(SMDebugError):
    def __init__(self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL) -> None:
        super().__init__(f"The shape of {tname!r} was not saved at {mode.name} step {step}.")
        self.tname, self.step, self.mode = tname, step, mode


class InvalidWorker(SMDebugError):
    def __init__(self, worker: str) -> None:
        super().__init__(f"There is no worker named {worker!r}. workers() lists those there are.")
        self.worker = worker


class RuleEvaluationConditionMet(SMDebugError):
    def __init__(self, rule_name: str, step: int, end_of_rule: bool = False) -> None:
        super().__init__(f"The condition of the rule {rule_name} was met at step {step}.")
        self.rule_name, self.step, self.end_of_rule = rule_name, step, end_of_rule


class InsufficientInformationForRuleInvocation(SMDebugError):
    def __init__(self, rule_name: str, message: str) -> None:
        super().__init__(f"Cannot evaluate the rule {rule_name}: {message}")
        self.rule_name, self.message = rule_name, message
