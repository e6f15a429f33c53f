"""Starting and stopping each framework's own profiler."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from stepscope.errors import StepscopeError

Stop: TypeAlias = Callable[[], dict[str, Path]]


def start_trace(framework: str | None, folder: Path) -> Stop:
    """Where none has been seen to train, take the first that the job has imported."""
    name = framework or next((each for each in _STARTERS if each in sys.modules), None)
    if name not in _STARTERS:
        raise StepscopeError("the job uses none of PyTorch, JAX and TensorFlow")
    return _STARTERS[name](folder)


def _start_torch(folder: Path) -> Stop:
    from stepscope.frameworks.torch import profiler

    return profiler.start(folder)


def _start_jax(folder: Path) -> Stop:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would take cProfile's place

    def settle() -> None:
        """Python runs ahead of the device, so the trace would hold other steps' work."""
        for array in jax.live_arrays():
            with suppress(Exception):  # a failed computation is for the job to hear of
                array.block_until_ready()

    def stop() -> None:
        settle()
        jax.profiler.stop_trace()

    settle()
    jax.profiler.start_trace(folder, profiler_options=options)
    return _then_collect(stop, folder)


def _start_tensorflow(folder: Path) -> Stop:
    import tensorflow as tf

    tf.profiler.experimental.start(str(folder))
    return _then_collect(tf.profiler.experimental.stop, folder)


def _then_collect(stop_profiler: Callable[[], object], folder: Path) -> Stop:
    def stop() -> dict[str, Path]:
        stop_profiler()
        suffixes = "trace.json.gz", "xplane.pb"
        return {suffix: file for suffix in suffixes for file in folder.rglob(f"*.{suffix}")}

    return stop


_STARTERS = {"torch": _start_torch, "jax": _start_jax, "tensorflow": _start_tensorflow}
