"""GPUs that are idle while something else is busy."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding, SystemSample
from stepscope.rules.settings import Share
from stepscope.rules.speed.stretches import SamplesRule
from stepscope.rules.speed.usage import Usage
from stepscope.rules.words import stake


@dataclass
class _Bottleneck(SamplesRule):
    because: ClassVar[str]
    advice: ClassVar[str]
    share: Share = 0.25
    """Of training in which both must hold."""

    def is_busy(self, usage: Usage) -> NDArray[np.bool_]:
        raise NotImplementedError

    def judge(self, stretch: list[SystemSample]) -> Finding | None:
        if not (usage := Usage(stretch)).gpus:
            return None
        share = float((usage.idle() & self.is_busy(usage)).mean())
        if not share or share < self.share:
            return None
        lost = share * usage.seconds
        return Finding(
            rule=self.name,
            step=usage.step,
            message=f"The GPUs sat idle while {self.because}, for {stake(lost, usage.seconds)} "
            "of training.",
            advice=self.advice,
            evidence={"seconds": lost, "share": share, "gpus": usage.gpus},
        )


@dataclass
class CpuBottleneck(_Bottleneck):
    """The GPUs are idle while the CPU, or one core of it, is fully used."""

    name: ClassVar[str] = "cpu_bottleneck"
    because = "the CPU was fully used"
    advice = "Move preprocessing to more workers, to the GPU, or ahead of training."
    utilization: Share = 0.9

    def is_busy(self, usage: Usage) -> NDArray[np.bool_]:
        busiest = np.fmax.reduce([usage.of("cpu"), *usage.of_cores()])
        return np.asarray(busiest >= 100 * self.utilization)


@dataclass
class IoBottleneck(_Bottleneck):
    """The GPUs are idle while the CPU waits for a disk."""

    name: ClassVar[str] = "io_bottleneck"
    because = "the CPU waited for a disk"
    advice = "Copy the data to a local SSD, pack small files into shards, or read further ahead."
    cores: float = 0.5
    """How many cores' worth of waiting counts. As a share of many cores it would never show."""

    def is_busy(self, usage: Usage) -> NDArray[np.bool_]:
        return usage.of("io_wait") / 100 * len(usage.of_cores()) >= self.cores
