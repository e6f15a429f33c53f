"""What each profiler's events are: kernels, operators, collectives or something else."""

import re
from typing import Literal, NamedTuple

from stepscope.formats.traces import Event

Kind = Literal["kernel", "copy", "memset", "operator", "runtime", "python", "other"]

_XLA_OP, _TF_OP = "xla_op", "tf_op"
_BY_CATEGORY: dict[str, Kind] = {
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "memcpy": "copy",
    "gpu_memset": "memset",
    "memset": "memset",
    "cpu_op": "operator",
    "operator": "operator",
    _XLA_OP: "operator",
    _TF_OP: "operator",
    "cuda_runtime": "runtime",
    "cuda_driver": "runtime",
    "runtime": "runtime",
    "python_function": "python",
}
_COMMUNICATION = re.compile(r"nccl|rccl|msccl", re.IGNORECASE)  # RCCL runs some as MSCCL kernels
_POINT_TO_POINT = re.compile(r"(?:gloo:)?(?:send|recv)")
_TF_NODE = re.compile(r"(?:[\w.][\w./>-]*:|EagerLocalExecute: )_?[A-Z]\w*")
# The first version of PyTorch's format files these under operators.
_ANNOTATION = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)|gloo:|nccl:")


class Lane(NamedTuple):
    pid: int | str
    tid: int | str
    process: str
    thread: str


def category_of(event: Event) -> str:
    """JAX and TensorFlow give no categories. Their operators get one, to be told from the rest."""
    if "cat" in event:
        return str(event["cat"])
    args = event.get("args")
    args = args if isinstance(args, dict) else {}
    if "hlo_op" in args:
        return _XLA_OP
    return _TF_OP if _TF_NODE.fullmatch(str(args.get("long_name", event.get("name")))) else ""


def kind_of(name: str, category: str, lane: Lane) -> Kind:
    if "/device:" in lane.process:
        # A device's other lanes show the same time again, by operator, module or step.
        if "/device:GPU" in lane.process and lane.thread.startswith("Stream"):
            copy, memset = name.startswith("Memcpy"), name.startswith("Memset")
            return "copy" if copy else "memset" if memset else "kernel"
        return "operator" if "TPU" in lane.process and lane.thread == "XLA Ops" else "other"
    if not category and name.startswith("$"):
        return "python"
    return "other" if _ANNOTATION.match(name) else _BY_CATEGORY.get(category.lower(), "other")


def operator_name(name: str, category: str) -> str:
    """TensorFlow's ``dense/MatMul:MatMul`` counts as a ``MatMul``, as its newer traces call it."""
    return name.rpartition(":")[2].strip() if category == _TF_OP else name


def is_communication(kernel: str) -> bool:
    return bool(_COMMUNICATION.search(kernel))


def group_of(event: Event) -> str:
    """What a collective has in common on the ranks that take part in it, and on no others."""
    args = event.get("args")
    args = args if isinstance(args, dict) else {}
    keys = ("Collective name", "Process Group Name", "Process Group Ranks")
    return " ".join(str(args[key]) for key in keys if key in args)


def may_be_collective(name: str) -> bool:
    return name.startswith("gloo:") or is_communication(name)


def is_collective(name: str, category: str, kind: Kind, group: str) -> bool:
    """Whether a span lasts until its peers have come. PyTorch's ``nccl:`` ones only enqueue."""
    if _POINT_TO_POINT.match(name) or _POINT_TO_POINT.match(group):
        return False
    if kind == "kernel":
        return is_communication(name)
    return name.startswith("gloo:") and category != "gpu_user_annotation"
