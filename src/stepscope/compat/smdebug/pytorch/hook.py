"""The hook for PyTorch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from stepscope.compat.smdebug.core import collection_manager, singleton_utils
from stepscope.compat.smdebug.core.hook import BaseHook, Schedule
from stepscope.compat.smdebug.core.reduction_config import ReductionConfig
from stepscope.compat.smdebug.exceptions import SMDebugTypeError
from stepscope.compat.smdebug.profiler.profiler_config_parser import ProfilerConfigParser
from stepscope.compat.smdebug.pytorch.modules import Modules
from stepscope.storage.uris import Uri


class CollectionManager(collection_manager.CollectionManager):
    built_in: ClassVar[Mapping[str, str | None]] = {
        "default": None,
        "all": None,
        "weights": "^(?!gradient).*weight",
        "biases": "^(?!gradient).*bias",
        "gradients": "^gradient",
        "losses": "[Ll]oss_(?!input).*output",
    }


class Hook(BaseHook):
    """A step is one call of a registered model. ``BaseHook`` describes the arguments."""

    _modules: Modules | None = None

    def __init__(
        self,
        out_dir: Uri | None = None,
        export_tensorboard: bool = False,
        tensorboard_dir: Uri | None = None,
        dry_run: bool = False,
        reduction_config: ReductionConfig | None = None,
        save_config: Schedule | None = None,
        include_regex: list[str] | None = None,
        include_collections: list[str] | None = None,
        save_all: bool = False,
        include_workers: str = "one",
        profiler_config_parser: ProfilerConfigParser | None = None,
    ) -> None:
        super().__init__(
            CollectionManager(),
            ["losses"],
            profiler_config_parser,
            -1,  # the first step is yet to begin
            out_dir,
            export_tensorboard,
            tensorboard_dir,
            dry_run,
            reduction_config,
            save_config,
            include_regex,
            include_collections,
            save_all,
            include_workers,
        )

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
