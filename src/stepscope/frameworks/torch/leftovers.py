"""Noticing gradients that one optimizer step leaves for the next."""

from torch import Tensor
from torch.optim import Optimizer

from stepscope.frameworks.torch.reductions import norms
from stepscope.frameworks.torch.shards import local
from stepscope.record.adapter import Later

_MAX_LOOKS = 1024


class Leftovers:
    """Looks at an optimizer's first and last gradient as each backward pass begins.

    They were cleared if any pass finds them so, since a GAN's other loss may come in between. Two
    are needed because, with no layer to announce it, a pass is seen only when one has arrived.
    """

    def __init__(self) -> None:
        self._witnesses: dict[Optimizer, tuple[Tensor, Tensor]] = {}
        self._seen: dict[Optimizer, list[Later[list[float]]]] = {}

    def backward_began(self) -> None:
        for optimizer, (first, last) in list(self._witnesses.items()):
            if first.grad is None or last.grad is None:
                del self._witnesses[optimizer]
            elif len(seen := self._seen.setdefault(optimizer, [])) < _MAX_LOOKS:
                seen.append(norms([local(first.grad), local(last.grad)]))

    def stepped(self, optimizer: Optimizer, learning: list[Tensor]) -> Later[bool] | None:
        """Whether this step's gradients still held those of the last one."""
        seen, survived = self._seen.pop(optimizer, []), self._witnesses.pop(optimizer, None)
        if len(learning) > 1:
            self._witnesses[optimizer] = learning[0], learning[-1]
        if not (survived and 0 < len(seen) < _MAX_LOOKS):
            return None
        return lambda: all(all(look()) for look in seen)
