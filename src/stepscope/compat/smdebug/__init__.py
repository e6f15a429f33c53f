"""smdebug's modules, over stepscope's recorder and reader. See ``docs/smdebug.md``."""

from stepscope.compat.smdebug.core.collection import CollectionKeys
from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.core.reduction_config import ReductionConfig
from stepscope.compat.smdebug.core.save_config import SaveConfig, SaveConfigMode

modes = ModeKeys

__all__ = ["CollectionKeys", "ModeKeys", "ReductionConfig", "SaveConfig", "SaveConfigMode", "modes"]
