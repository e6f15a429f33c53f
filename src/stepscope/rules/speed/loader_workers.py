"""A data loader whose workers do not fit the cores."""

from collections.abc import Iterator
from dataclasses import dataclass

from stepscope.records import Finding, Loader, Record, StepTime
from stepscope.rules.settings import Share
from stepscope.rules.skimming import StepRows
from stepscope.rules.speed.stretches import StepsRule, is_worth_telling, waits_for_data
from stepscope.rules.words import stake


@dataclass(kw_only=True)
class LoaderWorkers(StepsRule):
    """Training waits for data, and its loader has too few or too many workers for its cores."""

    observes = (StepTime, Loader)
    share: Share = 0.1
    """Of training that waits for data. With less, any number of workers will do."""
    min_per_core: float = 0.7
    max_per_core: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._loader: Loader | None = None

    def observe(self, record: Record) -> Iterator[Finding]:
        if isinstance(record, Loader):
            self._loader = record
        return super().observe(record)

    def _judge(self, stretch: StepRows) -> Finding | None:
        measured = stretch[~stretch["data_is_inferred"]]
        if not self._loader or len(measured) < self._fewest:
            return None
        workers, cores = self._loader.workers, self._loader.cores
        spare = int(cores) - 1  # training needs one
        too_few = workers < min(self.min_per_core * cores, spare)
        lost, whole = waits_for_data(measured)
        if not (too_few or workers > self.max_per_core * max(cores, 1)):
            return None
        if lost < self.share * whole or not is_worth_telling(lost, len(measured)):
            return None
        return Finding(
            rule=self.name,
            severity="info",
            step=int(measured["step"][0]),
            message=f"The DataLoader has num_workers={workers} on {cores:.3g} cores, and training "
            f"waits for it for {stake(lost, whole)}.",
            advice=f"Try num_workers={max(spare, 1)}.",
            evidence={"seconds": lost, "share": lost / whole, "workers": workers, "cores": cores},
        )
