"""The JSON files in which SageMaker tells a job how to set up its hook."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from stepscope.compat.smdebug.core.collection import Collection
from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.core.reduction_config import ReductionConfig
from stepscope.compat.smdebug.core.save_config import SCHEDULE_KEYS, SaveConfig, SaveConfigMode
from stepscope.compat.smdebug.core.serial import as_bool, as_list
from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.errors import NotFoundError, describe
from stepscope.storage.sagemaker import container_root
from stepscope.storage.uris import Uri

DEFAULT_OUT_DIR = "/opt/ml/output/tensors"
CONFIG_FOLDER = container_root() / "input" / "config"

_Parameters = Mapping[str, Any]


class HookConfig(NamedTuple):
    arguments: dict[str, Any]
    collections: list[Collection]


def find(variable: str, name: str) -> Path | None:
    """The file that an environment variable names, or else SageMaker's own, if it exists."""
    path = Path(os.environ.get(variable) or CONFIG_FOLDER / name)
    return path if path.is_file() else None


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Give a file's JSON, and name the file in whatever goes wrong with it."""
    try:
        yield json.loads(path.read_bytes())
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise SMDebugValueError(f"Cannot use {path}: {describe(error)}") from None


def sagemaker_tensorboard_dir() -> str | None:
    if path := find("TENSORBOARD_CONFIG_FILE_PATH", "tensorboardoutputconfig.json"):
        with reading(path) as config:
            return os.fspath(config["LocalPath"]) if config.get("LocalPath") else None
    return None


def read_hook_config(given: Uri | None, default_interval: int) -> HookConfig | None:
    path = (
        find("SMDEBUG_CONFIG_FILE_PATH", "debughookconfig.json") if given is None else Path(given)
    )
    if path is None:
        return None
    if not path.is_file():
        raise NotFoundError(f"Cannot read the hook's configuration: there is no file {path}.")
    with reading(path) as config:
        hook, defaults = config.get("HookParameters") or {}, {"save_interval": default_interval}
        collections = [
            _collection(
                each["CollectionName"], each.get("CollectionParameters") or {}, hook, defaults
            )
            for each in config.get("CollectionConfigurations") or ()
        ]
        flags = ("export_tensorboard", "dry_run", "save_all")
        arguments = {
            "out_dir": config.get("LocalPath") or DEFAULT_OUT_DIR,
            "save_config": _schedule(hook, defaults),
            "reduction_config": _reductions(hook),
            "include_regex": as_list(hook.get("include_regex")),
            "include_collections": [each.name for each in collections],
            **{key: as_bool(key, hook[key]) for key in flags if key in hook},
            **{key: hook[key] for key in ("tensorboard_dir", "include_workers") if key in hook},
        }
        return HookConfig(arguments, collections)


def _collection(name: str, own: _Parameters, *inherited: _Parameters) -> Collection:
    return Collection(
        name,
        as_list(own.get("include_regex")),
        reduction_config=_reductions(own),
        save_config=_schedule(own, *inherited),
        save_histogram=own.get("save_histogram", True),
    )


def _schedule(*layers: _Parameters) -> SaveConfig:
    """Each key comes from the first layer that has it, for the mode or for all."""

    def of(mode: ModeKeys) -> SaveConfigMode:
        return SaveConfigMode.from_dict(
            {
                key: layer[prefix + key]
                for layer in reversed(layers)
                for prefix in ("", f"{mode.name.lower()}.")
                for key in SCHEDULE_KEYS
                if layer.get(prefix + key) not in (None, "")
            }
        )

    return SaveConfig({mode: of(mode) for mode in ModeKeys})


def _reductions(parameters: _Parameters) -> ReductionConfig | None:
    config = ReductionConfig.from_dict(parameters)
    return None if config == ReductionConfig() else config
