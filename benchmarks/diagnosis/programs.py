"""Declaring programs, and finding them.

A program is a function of a seed and a recorder. Torch's global generator is seeded before it is
called. It may return its training loss at every step, and must if its ``step`` is a function.
"""

import math
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec


@dataclass(frozen=True)
class Truth:
    """The rule that names a mistake, the layers that may be blamed, and the exact step."""

    rule: str
    layers: frozenset[str]
    step: int | Callable[[list[float]], int] | None

    def step_in(self, losses):
        return self.step(losses) if callable(self.step) else self.step


@dataclass(frozen=True)
class Program:
    """A training program, which is healthy if it has no truth."""

    train: Callable
    truth: Truth | None = None
    ranks: int = 1
    needs: str | None = None

    @property
    def name(self):
        return self.train.__name__

    @property
    def can_run(self):
        return self.needs is None or find_spec(self.needs) is not None


def faulty(rule, *, layer: str | Iterable[str] = (), step=None, ranks=1, needs=None):
    """Declare a program with one mistake. ``layer`` is a name, or several equally right ones."""
    truth = Truth(rule, frozenset([layer] if isinstance(layer, str) else layer), step)
    return lambda train: Program(train, truth, ranks, needs)


def healthy(*, ranks=1, needs=None):
    """Declare a program with no mistake. ``needs`` names an optional package that it imports."""
    return lambda train: Program(train, None, ranks, needs)


def first_non_finite(losses):
    """The ``step`` of a NaN whose arrival depends on the seed."""
    for step, loss in enumerate(losses):
        if not math.isfinite(loss):
            return step
    raise ValueError("The program is labelled with a NaN, but every loss was finite.")


def sets():
    """The names of the sets of programs."""
    modules = pkgutil.iter_modules(import_module(__package__).__path__)
    return [module.name for module in modules if module.ispkg]


def discover(set_name):
    """A set's programs by name, in the order they are written."""
    package = import_module(f"{__package__}.{set_name}")
    below = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    programs = {}
    for module in [package, *(import_module(each.name) for each in below)]:
        for value in vars(module).values():
            if isinstance(value, Program) and programs.setdefault(value.name, value) is not value:
                raise ValueError(f"Two programs in {set_name} are named {value.name}. Rename one.")
    return programs
