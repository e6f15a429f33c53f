"""Follows a PyTorch training loop, and submits each step's records."""

import operator
from functools import partial
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stepscope.frameworks.ranks import this_rank
from stepscope.frameworks.torch.activations import ActivationHooks
from stepscope.frameworks.torch.collecting import Collector
from stepscope.frameworks.torch.inventory import Inventory
from stepscope.frameworks.torch.layers import LayerHooks
from stepscope.frameworks.torch.parameters import ParameterHooks
from stepscope.frameworks.torch.passes import Pass
from stepscope.frameworks.torch.probes import Probe, Probes
from stepscope.frameworks.torch.scaler import SkipDetector, scaling_of
from stepscope.frameworks.torch.updates import Measurement
from stepscope.frameworks.torch.work import Work
from stepscope.frameworks.torch.wrappers import bare_optimizer
from stepscope.record import schedule
from stepscope.record.guard import Guard
from stepscope.record.writer import Writer
from stepscope.records import Mode, Outcome


class TorchWatcher:
    def __init__(self, writer: Writer) -> None:
        self.gaps = writer.gaps
        self.layers_guard = Guard("layers' outputs and gradients", writer.gaps)
        self.statistics_guard = Guard("the scheduled statistics", writer.gaps)
        self._norms_guard = Guard("weight and gradient norms", writer.gaps)
        self._steps_guard = Guard("the model's steps", writer.gaps)
        self._collecting_guard = Guard("collections", writer.gaps)
        self._collecting_guard.on = bool(writer.captures)
        self._writer, self._clock = writer, writer.clock
        self._inventory = Inventory()
        self._collector = Collector(writer.captures, self._inventory)
        self._layer_hooks: LayerHooks | None = None
        self._optimizer_hooks: list[RemovableHandle] = []
        self._parameter_hooks = ParameterHooks(
            partial(self._steps_guard.run, self._gradient_arrived)
        )
        self._activation_hooks: ActivationHooks | None = None
        self._counting_optimizer: Optimizer | None = None
        self._resting: list[Optimizer] = []  # those that counted until another was watched
        self._counting_since = 0
        self._skips: SkipDetector | None = None
        self._work: Work | None = None
        self._called: dict[Optimizer | None, set[str]] = {None: set()}
        self._measuring: dict[Optimizer | None, Measurement | None] = {}
        self._steps_done = 0

    def watch(self, model: Any, optimizer: object, scaler: object) -> None:
        optimizer = bare_optimizer(optimizer)
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"Cannot watch a {type(scaler).__name__}: expected a GradScaler.")
        if self._writer.rank is None and this_rank().world_size > 1:
            self.gaps.report(
                "the ranks apart", "start() came before the process group. Call it afterwards"
            )
        if optimizer and optimizer not in self._inventory.optimizers:
            self._follow(optimizer)
        if scaler:
            self._skips = SkipDetector(scaler)
        self._inventory.add(model, optimizer)
        self._layer_hooks = self._layer_hooks or LayerHooks(self, self._inventory.layers)
        self._parameter_hooks.place_on(self._inventory.tensors())
        if not self._activation_hooks and self._writer.captures.follows_passes():
            self._activation_hooks = ActivationHooks(
                self._collector, self._inventory.layers, self._collecting_guard, self._pass_began
            )

    def _follow(self, optimizer: Optimizer) -> None:
        # A compiled optimizer breaks its graph on both sides of the update, so this is harmless.
        self._optimizer_hooks += [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
        ]
        self._called[optimizer] = set()
        self._called.pop(None, None)
        self._clock.follows_optimizer = True
        # One that comes once training has begun is likely a successor: a new stage, or a new fold.
        if self._steps_done:
            self._inventory.prefer(optimizer)
        if self._counting_optimizer is None or self._steps_done > self._counting_since:
            self._resting += filter(None, [self._counting_optimizer])
            self._counting_optimizer, self._counting_since = optimizer, self._steps_done

    def close(self) -> None:
        self._steps_guard.run(self._finish)
        for guard in vars(self).values():
            if isinstance(guard, Guard):
                guard.on = False  # graphs that are still alive keep their hooks
        for hooks in self._layer_hooks, self._activation_hooks, *self._optimizer_hooks:
            if hooks:
                hooks.remove()
        self._parameter_hooks.place_on(())
        self._inventory.clear()
        self._work, self._measuring, self._called = None, {}, {}
        self._counting_optimizer, self._skips, self._resting = None, None, []

    # Passes through the model.

    def forward_began(self, *, training: bool) -> Pass:
        if torch._C._current_graph_task_id() >= 0:  # a checkpointed block, being computed again
            call = Pass(self, detailed=False)
            call.backward_began = True
            return call
        work = self._begin_work() if training else self._work
        due = schedule.is_due(self._steps_done) and not (work and work.backward_passes)
        return Pass(self, detailed=due)

    def forward_ended(self, call: Pass, *, training: bool) -> None:
        # A pass in evaluation mode counts only if a backward pass comes through it.
        if training:
            self._adopt(call)

    def backward_reached(self, call: Pass) -> None:
        self._backward_began().reached_layers = True
        self._adopt(call)

    def add_probes(self, probes: list[Probe]) -> None:
        if self._work:
            self._work.probes = self._work.probes or Probes()
            self._work.probes.extend(probes)

    def _adopt(self, call: Pass) -> None:
        if self._work and call.called:
            if call.probes:
                self.add_probes(call.probes)
            self._work.outputs = call.outputs | self._work.outputs
            for called in self._called.values():
                called |= call.called
            call.probes, call.outputs, call.called = [], {}, set()

    def _backward_began(self) -> Work:
        backward_id = torch._C._current_graph_task_id()
        if self._work and self._work.backward_id == backward_id:
            return self._work
        work = self._begin_work()
        work.backward_id = backward_id
        work.backward_passes += 1
        work.versions = self._inventory.versions(self._counting_optimizer)
        if self._skips:
            self._skips.backward_began()
        if self._counting_optimizer is None:
            # Queued from the queue, it runs after DDP and FSDP have finished with the gradients.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(partial(queue, self._backward_ended))
        return work

    def _gradient_arrived(self) -> None:
        # A reentrant checkpoint's backward pass lies within one that the layers have seen.
        if not (self._work and self._work.reached_layers):
            self._backward_began()

    def _backward_ended(self) -> None:
        """With no optimizer to watch, this is the last moment when gradients are sure to exist."""
        self._measuring[None] = self._norms_guard.run(self._measure, None, True)

    def _pass_began(self, mode: Mode) -> int:
        """The step to which a call of the model belongs, for collections."""
        if mode != "train":
            return self._clock.step
        self._begin_work()
        return self._open_step()

    def _open_step(self) -> int:
        """With no optimizer, the clock moves only at the next ``log``, so look ahead to that."""
        unlogged = self._work and self._work.logs_before == self._clock.logs
        ahead = not self._counting_optimizer and self._clock.step_is_over and unlogged
        return self._clock.step + bool(ahead)

    # Steps.

    def _begin_work(self) -> Work:
        """Training work was seen. First end the step before it, if no optimizer hook has."""
        optimizer = self._counting_optimizer
        if self._work and self._work.backward_passes and (outcome := self._unannounced(self._work)):
            self._end_update(optimizer, outcome)
        if optimizer:
            self._clock.begin_step()
        if self._work is None:
            self._work = Work(self._clock.logs)
        return self._work

    def _unannounced(self, work: Work) -> Outcome | None:
        """How the step of this work ended, if it did so with no hook to say it."""
        optimizer, logged = self._counting_optimizer, self._clock.logs > work.logs_before
        if optimizer is None:
            return "unknown" if logged else None
        if self._skips and self._skips.was_skipped(optimizer):
            return "skipped"
        if logged and optimizer not in self._measuring:
            # A layer may write to a weight of its own, as an embedding with max_norm does.
            written = sum(map(operator.ne, work.versions, self._inventory.versions(optimizer)))
            if written > len(work.versions) / 2:
                self.gaps.report(
                    "some gradients", "the weights were updated, but not by the watched optimizer"
                )
                return "unknown"
        return None

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._steps_guard.run(self._begin_update, optimizer, _has_closure(args, kwargs))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer in self._measuring:  # a subclass that calls super().step() fires it twice
            if _has_closure(args, kwargs) and (measurement := self._measuring[optimizer]):
                self._norms_guard.run(self._take_gradients, measurement)
            self._steps_guard.run(self._end_update, optimizer, "applied")

    def _begin_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer in self._resting:
            del self._resting[self._resting.index(optimizer) :]
            self._counting_optimizer = optimizer
            self._inventory.prefer(optimizer)
        if optimizer is self._counting_optimizer:
            if self._skips:
                self._skips.stepped()
            self._clock.begin_step()
            self._work = self._work or Work(self._clock.logs)
        self._measuring[optimizer] = self._norms_guard.run(
            self._measure, optimizer, not has_closure, True
        )

    def _measure(
        self, optimizer: Optimizer | None, with_gradients: bool, stepping: bool = False
    ) -> Measurement:
        due = schedule.is_due(self._clock_steps(optimizer))
        if due:
            self._inventory.refresh()
            for what, why in self._inventory.blind_spots:
                self.gaps.report(what, why)
        measurement = Measurement(
            self._inventory.group(optimizer), self.statistics_guard if due else None
        )
        measurement.before_update(scaling_of(optimizer, self._skips, stepping=stepping))
        if with_gradients:
            self._take_gradients(measurement)
        return measurement

    def _take_gradients(self, measurement: Measurement) -> None:
        measurement.take_gradients()
        if measurement.has_summands:
            self.gaps.report(
                "some gradients exactly", "the optimizer was given terms of a sum over ranks"
            )
        self._collecting_guard.run(
            self._collector.gradients, measurement.group, self._open_step(), measurement.scaling
        )

    def _clock_steps(self, optimizer: Optimizer | None) -> int:
        """Another optimizer may step after the counting one, and still belong to its step."""
        late = optimizer is not self._counting_optimizer and self._clock.step_is_over
        return self._steps_done - late

    def _end_update(self, optimizer: Optimizer | None, outcome: Outcome) -> None:
        work, self._work = self._work or Work(0), None
        called, self._called[optimizer] = self._called[optimizer], set()
        step, wall_time = self._clock.step, self._clock.now()
        measurement = self._measuring.pop(optimizer, None) or self._norms_guard.run(
            self._measure, optimizer, outcome == "unfinished"
        )
        if measurement:
            flags = measurement.group.flags(optimizer, called)
            self._norms_guard.run(measurement.take_weights, flags)
            self._collecting_guard.run(
                self._collector.weights, measurement.group, optimizer, step, "train"
            )
        size = 8 * len(work.outputs) + (measurement.size if measurement else 0)
        if work.probes:
            self.layers_guard.run(work.probes.seal)
            size += work.probes.count
        self._writer.submit(partial(work.records, step, wall_time, outcome, measurement), size)
        if optimizer is self._counting_optimizer:
            self._collecting_guard.run(self._collector.buffers, step, "train")
            self._next_step(saw_layers=bool(called), saw_backward=bool(work.backward_passes))
            if not called and self.layers_guard.on and measurement and measurement.has_gradients:
                self.gaps.report(
                    "layers' outputs", "no layer was seen to run, as happens in compiled code"
                )

    def _next_step(self, *, saw_layers: bool, saw_backward: bool) -> None:
        self._clock.end_step()
        self._steps_done += 1
        if self._skips:
            self._skips.stepped()
        for hooks in self._layer_hooks, self._activation_hooks:
            if hooks:
                hooks.abandon_call()
        need_parameter_hooks = not (saw_layers and saw_backward and self.layers_guard.on)
        if need_parameter_hooks != bool(self._parameter_hooks):
            self._parameter_hooks.place_on(
                self._inventory.tensors() if need_parameter_hooks else ()
            )

    def _finish(self) -> None:
        """The step in which a job stops is often the one that explains why."""
        work, optimizer = self._work, self._counting_optimizer
        if work is None or not (work.backward_passes or work.probes):
            return
        outcome = self._unannounced(work) or ("unfinished" if optimizer else "unknown")
        self._end_update(optimizer, outcome)


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A closure computes the gradients inside the step, so they exist only after it."""
    return callable(args[1] if len(args) > 1 else kwargs.get("closure"))
