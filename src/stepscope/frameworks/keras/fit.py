"""Follows ``model.fit`` from batch to batch."""

from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

import keras

from stepscope.frameworks.arrays.observer import Gradients, Observer
from stepscope.frameworks.keras import backend
from stepscope.record.guard import Guard
from stepscope.record.writer import Writer
from stepscope.records import Outcome

if TYPE_CHECKING:
    from stepscope.frameworks.keras.tap import Tap


class Fit:
    def __init__(self, writer: Writer, model: Any) -> None:
        self._writer, self._observer = writer, Observer(writer, backend.KerasBackend())
        self._model, self._optimizers = model, optimizers_of(model)
        self._iterations, self._scale = iterations(model), self._loss_scale()
        self._batches = getattr(model, "steps_per_execution", 1)
        self._losses: list[float] = []
        self._gradients = Guard("gradients", writer.gaps)
        self._tap = self._gradients.run(self._open_tap)
        self._prepare()

    def close(self) -> None:
        if self._tap:
            self._tap.remove()

    def batch_ended(self, logs: Mapping[str, Any]) -> dict[str, float]:
        """If that ended a step, record it, and return what to log for it."""
        # Keras's own number is the mean of the epoch so far, in which a spike hardly shows.
        loss = self._tap.loss() if self._tap else None
        if (loss := logs.get("loss") if loss is None else loss) is not None:
            self._losses.append(float(loss))
        steps, outcome = self._steps_taken()
        if not steps:
            return {}
        statistics = self._observer.wants_statistics(steps)
        step = self._observer.begin(steps)
        self._observer.guard.run(self._record, step, outcome, statistics)
        self._observer.end()
        self._prepare()
        losses, self._losses = self._losses, []
        return {"loss": fmean(losses)} if losses else {}

    def _open_tap(self) -> "Tap | None":
        if backend.ON_TENSORFLOW and self._model.distribute_strategy.num_replicas_in_sync == 1:
            from stepscope.frameworks.keras.tap import Tap

            copies = self._writer.captures.ever_takes("gradient")
            return Tap(self._model, self._optimizers, self._gradients, copies=copies)
        self._writer.gaps.report("gradients", "fit shows them only on TensorFlow, on one device")
        return None

    def _prepare(self) -> None:
        if self._tap:
            clock = self._writer.clock
            step = clock.step + clock.step_is_over + self._batches - 1
            wanted = self._observer.wants_statistics(self._batches)
            self._tap.want_detail(wanted or self._writer.captures.is_due("gradient", step))

    def _steps_taken(self) -> tuple[int, Outcome]:
        before, self._iterations = self._iterations, iterations(self._model)
        scale, self._scale = self._scale, self._loss_scale()
        if self._iterations > before:
            return min(self._iterations - before, self._batches), "applied"
        if self._scale < scale:
            return 1, "skipped"
        is_accumulating = any(optimizer.built for optimizer in self._optimizers)
        return 0 if is_accumulating else self._batches, "unknown"

    def _loss_scale(self) -> float:
        optimizer = self._model.optimizer
        unbuilt = getattr(optimizer, "initial_scale", 1)
        return float(getattr(optimizer, "dynamic_scale", unbuilt))

    def _record(self, step: int, outcome: Outcome, statistics: bool) -> None:
        variables = backend.measurable(self._model.weights)
        gradients = Gradients()
        if self._tap:
            gradients = self._tap.gradients(variables, statistics=statistics)
        if outcome == "applied" and not gradients.positions:
            outcome = "unknown"
            self._writer.gaps.report("gradients", "they were applied in code traced before fit")
        self._observer.record(backend.weights_of(variables), gradients, step, outcome)
        if self._writer.captures.is_due("optimizer_state", step):
            state = [each for optimizer in self._optimizers for each in optimizer.variables]
            names, values, _ = backend.weights_of(state)
            self._observer.offer("optimizer_state", names, dict(enumerate(values)), step)


def optimizers_of(model: Any) -> list[Any]:
    """A model with its own ``train_step`` may hold several."""
    held = (each for each in vars(model).values() if isinstance(each, keras.Optimizer))
    return [*dict.fromkeys(getattr(each, "inner_optimizer", each) for each in held)]


def iterations(model: Any) -> int:
    return max((int(each.iterations) for each in optimizers_of(model)), default=0)
