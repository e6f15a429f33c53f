"""The hook for PyTorch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from stepscope.compat.smdebug.core import collection_manager, singleton_utils
from stepscope.compat.smdebug.core.hook import FrameworkHook
from stepscope.compat.smdebug.exceptions import SMDebugTypeError
from stepscope.compat.smdebug.pytorch.modules import Modules
from stepscope.storage.uris import Uri


class CollectionManager(collection_manager.CollectionManager):
    _built_in: ClassVar[Mapping[str, str | None]] = {
        "default": None,
        "all": None,
        "weights": "^(?!gradient).*weight",
        "biases": "^(?!gradient).*bias",
        "gradients": "^gradient",
        "losses": "[Ll]oss_(?!input).*output",
    }


class Hook(FrameworkHook):
    """A step is one call of a registered model. ``BaseHook`` describes the arguments."""

    _manager = CollectionManager
    _always: ClassVar[list[str]] = ["losses"]
    _modules: Modules | None = None

    def register_module(self, module: nn.Module) -> None:
        """Follow a model: its parameters, their gradients, and what passes through each layer."""
        if modules := self._followed(module):
            modules.add_model(module)

    register_hook = register_module

    def register_loss(self, loss_module: nn.Module) -> None:
        """Follow a loss module, whose result is saved as ``<its class>_output_0``."""
        if modules := self._followed(loss_module):
            modules.add_loss(loss_module)

    def record_tensor_value(self, tensor_name: str, tensor_value: Tensor) -> None:
        """Offer a tensor to the collections as ``<name>_output_0``, as for a functional loss."""
        if not isinstance(tensor_value, Tensor):
            kind = type(tensor_value).__name__
            raise SMDebugTypeError(f"Cannot record {tensor_name!r}: a {kind} is not a tensor.")
        if session := self._open_session():
            if self._modules:
                self._modules.loss_came(tensor_name)
            session.offer(f"{tensor_name}_output_0", tensor_value)

    def _followed(self, module: object) -> Modules | None:
        if not isinstance(module, nn.Module):
            raise SMDebugTypeError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")
        if session := self._open_session():
            self._modules = self._modules or Modules(session)
        return self._modules

    def _close(self, error: BaseException | None) -> None:
        if modules := self._modules:
            self._modules = None
            modules.close()
        super()._close(error)


def get_hook(json_config_path: Uri | None = None, create_if_not_exists: bool = False) -> Any:
    return singleton_utils.get_hook(
        json_config_path=json_config_path,
        hook_class=Hook,
        create_if_not_exists=create_if_not_exists,
    )
