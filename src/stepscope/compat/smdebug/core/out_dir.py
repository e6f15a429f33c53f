"""Refusing a folder whose run has finished."""

from stepscope.api.attempts import what_is_there
from stepscope.compat.smdebug.exceptions import SMDebugRuntimeError
from stepscope.frameworks.ranks import Rank
from stepscope.storage.uris import open_for_reading


def require_unfinished(out_dir: str, rank: Rank) -> None:
    """A run that failed or was killed is taken up again, as a new attempt."""
    run = what_is_there(open_for_reading(out_dir))
    if run is None or run.status != "finished":
        return
    if (latest := run.latest) and latest.world_size == rank.world_size:
        heard = {each.rank for each in run.manifests if each.attempt == latest.attempt}
        if rank.number not in heard:  # the ranks that finished are this launch's
            return
    raise SMDebugRuntimeError(
        f"Cannot record to {out_dir}: it already holds a finished run. Name another out_dir, "
        "or delete this one."
    )
