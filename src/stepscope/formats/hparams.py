"""Hyperparameters, as TensorBoard's HParams plugin keeps them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from stepscope.formats.event_schema import HParamsData
from stepscope.formats.summaries import metadata

PLUGIN = "hparams"

_TYPES = {"string_value": 1, "bool_value": 2, "number_value": 3}
_SUCCESS = 1


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Plain data as the plugin's flat table of numbers, booleans and strings."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, json.dumps(value) if isinstance(value, list) else value


def session_start(values: Mapping[str, Any]) -> dict[str, Any]:
    entries = [{"key": name, "value": _value(value)} for name, value in values.items()]
    return _summary_value("session_start_info", {"hparams": entries})


def session_end() -> dict[str, Any]:
    return _summary_value("session_end_info", {"status": _SUCCESS})


def experiment(
    values: Mapping[str, Any], metrics: Iterable[str], domains: Mapping[str, Iterable[Any]]
) -> dict[str, Any]:
    infos = [
        {"name": name, "type": _TYPES[next(iter(_value(value)))]}
        | (
            {"domain_discrete": {"values": [*map(_value, domains[name])]}}
            if name in domains
            else {}
        )
        for name, value in values.items()
    ]
    metric_infos = [{"name": {"tag": tag}} for tag in metrics]
    return _summary_value("experiment", {"hparam_infos": infos, "metric_infos": metric_infos})


def decode(value: Any) -> dict[str, Any]:
    """The hyperparameters in a summary value. Only the start of a session has any."""
    try:
        data = HParamsData.FromString(value.metadata.plugin_data.content)
    except DecodeError:
        return {}
    return {
        entry.key: getattr(entry.value, field)
        for entry in data.session_start_info.hparams
        for field in _TYPES
        if entry.value.HasField(field)
    }


def _value(value: Any) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"bool_value": value}
    exact = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
    return {"number_value": value} if exact else {"string_value": str(value)}


def _summary_value(field: str, content: dict[str, Any]) -> dict[str, Any]:
    data = HParamsData(**{field: content}).SerializeToString()
    return {"tag": f"_hparams_/{field}".encode(), "metadata": metadata(PLUGIN, data)}
