"""The summaries that only make sense with torch, made by torch's own builders.

They need the tensorboard package, and each returns the fields of one or more events.
"""

from typing import Any

from stepscope.formats.event_schema import Summary


def graph(model: Any, inputs: Any, verbose: bool, strict: bool) -> list[dict[str, Any]]:
    from torch.utils.tensorboard._pytorch_graph import graph as trace

    definition, statistics = trace(model, inputs, verbose, strict)
    return [
        {"graph_def": definition.SerializeToString()},
        {"tagged_run_metadata": {"tag": "step1", "run_metadata": statistics.SerializeToString()}},
    ]


def onnx_graph(path: Any) -> list[dict[str, Any]]:
    from torch.utils.tensorboard._onnx_graph import load_onnx_graph

    return [{"graph_def": load_onnx_graph(path).SerializeToString()}]


def mesh(tag: str, vertices: Any, colors: Any, faces: Any, config: Any) -> list[dict[str, Any]]:
    from torch.utils.tensorboard.summary import mesh as build

    return _ours(build(tag, vertices, colors, faces, config))


def tensor(tag: str, value: Any) -> list[dict[str, Any]]:
    from torch.utils.tensorboard.summary import tensor_proto

    return _ours(tensor_proto(tag, value))


def _ours(summary: Any) -> list[dict[str, Any]]:
    return [{"summary": Summary.FromString(summary.SerializeToString())}]
