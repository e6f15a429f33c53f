"""A missing ``zero_grad()``."""

from collections.abc import Iterator
from dataclasses import dataclass

from stepscope.records import Finding, Flag, Record, Update
from stepscope.rules.layers import common_layer
from stepscope.rules.skimming import Chunk, Skimmed, SkimmingRule


@dataclass(kw_only=True)
class GradientAccumulating(SkimmingRule):
    """An optimizer's gradients survived from one of its steps into the next, again and again."""

    observes = (Update,)
    patience: int = 3
    """How many times, among the last ten times as many steps."""

    def __post_init__(self) -> None:
        self._steps: dict[str, list[int]] = {}
        self._reported: set[str] = set()

    def observe(self, record: Record) -> Iterator[Finding]:
        if not isinstance(record, Update) or max(record.flags.tolist(), default=0) < Flag.UNCLEARED:
            return
        pairs = zip(record.parameters, record.flags & Flag.UNCLEARED, strict=True)
        uncleared = [parameter for parameter, flag in pairs if flag]
        if not uncleared or (key := record.parameters[0].tag) in self._reported:
            return
        recent = (
            each for each in self._steps.get(key, ()) if record.step - each < 10 * self.patience
        )
        steps = self._steps[key] = [*recent, record.step]
        if len(steps) >= self.patience:
            self._reported.add(key)
            layer = common_layer(uncleared)
            yield Finding(
                rule=self.name,
                step=steps[0],
                layer=layer or None,
                message=f"The gradients of {layer or 'the model'} are not cleared between "
                "optimizer steps, so each step applies the sum of the earlier ones too.",
                advice="Call optimizer.zero_grad() once for each optimizer.step().",
                evidence={"steps": steps},
            )

    def _skim(self, chunk: Chunk) -> Skimmed:
        watched = (each for each in chunk.updates if each.parameters[0].tag not in self._reported)
        return None if any((each.flags & Flag.UNCLEARED).any() for each in watched) else ()
