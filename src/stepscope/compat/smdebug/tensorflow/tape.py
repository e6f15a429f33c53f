"""A ``GradientTape`` that tells a hook of its steps and its gradients."""

from collections.abc import Callable
from typing import Any, Self


class Tape:
    """It stands in for the tape, all of whose attributes it has."""

    def __init__(
        self, tape: Any, began: Callable[[], None], computed: Callable[[Any, Any, Any], None]
    ) -> None:
        """``computed`` is given the target, the sources and their gradients."""
        self._wrapped, self._began, self._computed = tape, began, computed

    def __enter__(self) -> Self:
        self._began()
        self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._wrapped.__exit__(*exception)

    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = self._wrapped.gradient(target, sources, *args, **kwargs)
        self._computed(target, sources, gradients)
        return gradients

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)
