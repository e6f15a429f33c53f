"""Offering a watched model's tensors to the run's collections."""

from collections.abc import Iterable

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepscope.frameworks.torch.inventory import Group, Inventory
from stepscope.frameworks.torch.offers import offer_tensor
from stepscope.frameworks.torch.scaler import Scaling
from stepscope.frameworks.torch.transfer import read_number
from stepscope.record.captures import Captures
from stepscope.records import Mode, Role


class Collector:
    def __init__(self, captures: Captures) -> None:
        self.captures = captures

    def gradients(self, group: Group, step: int, scaling: Scaling) -> None:
        if self.captures.is_due("gradient", step):
            for (tag, layer), tensor in zip(group.names, group.tensors, strict=True):
                if tensor.grad is not None:
                    self.offer("gradient", [(tag, tensor.grad)], layer, step, "train", scaling)

    def weights(self, group: Group, optimizer: Optimizer | None, step: int, mode: Mode) -> None:
        """Parameters, and what their optimizer keeps for each."""
        with_state = optimizer and self.captures.is_due("optimizer_state", step, mode)
        if with_state or self.captures.is_due("weight", step, mode):
            for (tag, layer), tensor in zip(group.names, group.tensors, strict=True):
                self.offer("weight", [(tag, tensor)], layer, step, mode)
                if optimizer and with_state:
                    state = optimizer.state.get(tensor, {}).items()
                    named = [
                        (f"{tag}.{key}", each) for key, each in state if isinstance(each, Tensor)
                    ]
                    self.offer("optimizer_state", named, layer, step, mode)

    def buffers(self, inventory: Inventory, step: int, mode: Mode) -> None:
        if self.captures.is_due("buffer", step, mode):
            for layer in inventory.layers.values():
                named = layer.module.named_buffers(prefix=layer.name, recurse=False)
                self.offer(
                    "buffer",
                    (each for each in named if not is_lazy(each[1])),
                    layer.name,
                    step,
                    mode,
                )

    def offer(
        self,
        role: Role,
        tensors: Iterable[tuple[str, Tensor]],
        layer: str,
        step: int,
        mode: Mode,
        scaling: Scaling | None = None,
    ) -> None:
        for tag, tensor in tensors:
            if request := self.captures.wanted(role, tag, step, mode, layer=layer):
                try:
                    offer = offer_tensor(tensor, scaling.scale if scaling else None)
                    if scaling and scaling.overflowed is not None:
                        offer = offer._replace(is_void=read_number(scaling.overflowed))
                    self.captures.save(request, offer)
                except Exception as error:
                    self.captures.failed(request, error)
