"""Which process of a distributed job this is."""

import os
import sys
from typing import NamedTuple


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1


def this_rank() -> Rank:
    """From torch's process group, or before there is one, from what its launchers set."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    number, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if number.isdecimal() and size.isdecimal() and int(number) < int(size):
        return Rank(int(number), int(size))
    return Rank()
