"""The ``system`` table: one row for each metric of each sample."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any, Final, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stepscope.formats import arrow
from stepscope.formats.blocks import Block
from stepscope.records import Metric, SystemSample

TABLE = "system"

UNITS: Final[Mapping[str, str]] = {
    "cpu": "%",
    "cpu_limit": "cores",
    "io_wait": "%",
    "memory": "%",
    "memory_used": "B",
    "memory_limit": "B",
    "disk_read": "B/s",
    "disk_write": "B/s",
    "network_received": "B/s",
    "network_sent": "B/s",
    "job_cpu": "%",
    "job_memory": "B",
    "job_processes": "processes",
    "gpu": "%",
    "gpu_memory": "%",
    "gpu_memory_used": "B",
    "gpu_power": "W",
    "gpu_temperature": "°C",
    "gpu_job_processes": "processes",
}


@dataclass(frozen=True, slots=True, eq=False)
class SystemBlock(Block):
    """Samples of the same metrics, with a row of ``values`` for each."""

    metrics: tuple[Metric, ...]
    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    is_steady: NDArray[np.bool_]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, samples: Sequence[SystemSample]) -> Self:
        return cls(
            samples[0].metrics,
            np.array([sample.step for sample in samples], np.int64),
            np.array([sample.wall_time for sample in samples], np.float64),
            np.array([sample.is_steady for sample in samples], np.bool_),
            np.array([sample.values for sample in samples], np.float32),
        )

    def __iter__(self) -> Iterator[SystemSample]:
        when = self.steps.tolist(), self.wall_times.tolist()
        return map(SystemSample, *when, repeat(self.metrics), self.values, self.is_steady.tolist())


def encode(block: SystemBlock) -> bytes:
    width = len(block.metrics)
    columns = {
        "step": arrow.numbers(block.steps.repeat(width)),
        "wall_time": arrow.numbers(block.wall_times.repeat(width)),
        "is_steady": arrow.truths(block.is_steady.repeat(width)),
        "metric": arrow.column([m.name for m in block.metrics] * len(block.steps), pa.string()),
        "device": arrow.column([m.device for m in block.metrics] * len(block.steps), pa.string()),
        "value": arrow.numbers(block.values),
    }
    return arrow.encode(columns, {"table": TABLE, "metrics": str(width)})


def decode(batch: pa.RecordBatch) -> SystemBlock:
    width = int(batch.schema.metadata[b"metrics"])

    def matrix(name: str, dtype: type[np.generic]) -> NDArray[Any]:
        return arrow.to_numpy(batch[name], dtype).reshape(-1, width)

    return SystemBlock(
        _metrics(*(arrow.period(batch[name], width) for name in ("metric", "device"))),
        matrix("step", np.int64)[:, 0].copy(),
        matrix("wall_time", np.float64)[:, 0].copy(),
        matrix("is_steady", np.bool_)[:, 0].copy(),
        matrix("value", np.float32),
    )


@lru_cache(maxsize=64)
def _metrics(names: tuple[str, ...], devices: tuple[str, ...]) -> tuple[Metric, ...]:
    return tuple(map(Metric, names, devices))
