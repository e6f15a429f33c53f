"""Which process of a distributed job this is."""

import os
import sys
from typing import NamedTuple


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1


def this_rank() -> Rank:
    """From torch's or JAX's process group, or before there is one, from what launchers set."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        return Rank(jax.process_index(), jax.process_count())
    number, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if number.isdecimal() and size.isdecimal() and int(number) < int(size):
        return Rank(int(number), int(size))
    return Rank()
