"""smdebug for PyTorch."""

from stepscope.compat.smdebug import (
    CollectionKeys,
    ModeKeys,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    modes,
)
from stepscope.compat.smdebug.core.collection import Collection
from stepscope.compat.smdebug.core.singleton_utils import del_hook, set_hook
from stepscope.compat.smdebug.pytorch.hook import CollectionManager, Hook, get_hook
from stepscope.compat.smdebug.trials import create_trial

__all__ = [
    "Collection",
    "CollectionKeys",
    "CollectionManager",
    "Hook",
    "ModeKeys",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "del_hook",
    "get_hook",
    "modes",
    "set_hook",
]
