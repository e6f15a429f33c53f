"""``stepscope.load`` and ``stepscope.read_scalars``."""

import pandas as pd

from stepscope.read import frames
from stepscope.read.contents import RunContents
from stepscope.read.history import History, require_history
from stepscope.read.logdir import Logdir
from stepscope.read.run import Run, warn_about
from stepscope.storage.local import LocalStore
from stepscope.storage.parallel import WIDTH, in_parallel, in_parallel_if_slow
from stepscope.storage.uris import Uri, open_for_reading


def load(uri: Uri) -> Run:
    """Open one run, finished or still going."""
    return Run(open_for_reading(uri))


def read_scalars(logdir: Uri, *, history: History = "latest") -> pd.DataFrame:
    """Every scalar of every run below ``logdir``, unsampled.

    The columns are ``run`` (its relative path, or ``.``), ``tag``, ``step``, ``wall_time`` and
    ``value``. With ``history="all"``, points that a restart superseded are kept.
    """
    require_history(history)
    found = Logdir(store := open_for_reading(logdir))
    found.refresh()
    runs = found.require_runs()
    del found  # so that each run's memory serves the next
    frame = frames.ScalarFrame()
    for_each = in_parallel_if_slow if isinstance(store, LocalStore) else in_parallel
    while runs:
        batch, runs = runs[:WIDTH], runs[WIDTH:]
        for_each(RunContents.tags, batch)
        while batch:
            frame.add(batch[0], history)
            warn_about(batch.pop(0), history)
    return frame.finish()
