"""Each framework's adapter turns its objects into records.

An adapter is imported only for an object of its framework, which is then loaded already.
"""

import sys
from collections.abc import Callable

from stepscope.record.adapter import Later, Watcher
from stepscope.record.writer import Writer


class InstalledFrameworks:
    def watcher_for(self, model: object) -> Callable[[Writer], Watcher]:
        if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
            from stepscope.frameworks.torch.watcher import TorchWatcher

            return TorchWatcher
        raise TypeError(f"Cannot watch a {type(model).__name__}: expected a torch.nn.Module.")

    def read_number(self, value: object) -> Later[float] | None:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            from stepscope.frameworks.torch.transfer import read_number

            return read_number(value)
        return None
