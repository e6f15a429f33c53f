"""The process's hook, for code that is not handed it."""

import os
from typing import TYPE_CHECKING

from stepscope.storage.uris import Uri

if TYPE_CHECKING:
    from stepscope.compat.smdebug.core.hook import BaseHook

_hook: "BaseHook | None" = None


def get_hook(
    *, json_config_path: Uri | None, hook_class: "type[BaseHook]", create_if_not_exists: bool
) -> "BaseHook | None":
    """The hook that was made last, or else one from the JSON configuration, if there is that."""
    if os.environ.get("USE_SMDEBUG", "").lower() in ("0", "false"):
        return None
    if _hook is None and create_if_not_exists:
        return hook_class.create_from_json_file(json_config_path)
    return _hook


def set_hook(custom_hook: "BaseHook") -> None:
    global _hook
    _hook = custom_hook


def del_hook() -> None:
    global _hook
    _hook = None
