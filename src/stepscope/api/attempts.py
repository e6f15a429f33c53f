"""Which attempt at a run a process belongs to, and the step it starts from.

Ranks agree without a word to each other. The first to arrive opens an attempt, and the others find
it and join. Those that arrive together see the same past, and so open the same one.
"""

import os
from collections import defaultdict
from typing import NamedTuple

import psutil

from stepscope.errors import NotFoundError
from stepscope.formats.manifest import Manifest
from stepscope.frameworks.ranks import Rank
from stepscope.read import history
from stepscope.read.contents import RunContents
from stepscope.read.logdir import Logdir
from stepscope.read.status import status_of
from stepscope.storage.local import LocalStore
from stepscope.storage.retries import first_contact
from stepscope.storage.store import Store


class Attempt(NamedTuple):
    number: int
    first_step: int
    earlier_step: int | None = None
    """How far the run had come."""


def next_attempt(store: Store, rank: Rank, step: int | None, resume: bool) -> Attempt:
    run = what_is_there(store)
    if run is None:
        return Attempt(0, step or 0)
    if peer := _peer(run.manifests, rank):
        number, resumed = peer.attempt, peer.first_step
    else:
        # In a bucket, a peer's first event file is there a moment before its manifest.
        known = (each for each in run.sources if each.manifest or rank.world_size == 1)
        number = max((each.attempt + 1 for each in known if each.attempt is not None), default=0)
        resumed = _step_after(run) if resume and step is None else 0
    first_step = step if step is not None else resumed if resume else 0
    earlier = [each for each in run.sources if (each.attempt or 0) < number]
    return Attempt(number, first_step, history.last_step(earlier))


def what_is_there(store: Store) -> RunContents | None:
    logdir = Logdir(store, only_root=True)
    try:
        if not isinstance(store, LocalStore):
            first_contact(store.uri, logdir.refresh)
        elif os.path.isdir(store.root):  # noqa: PTH112 (Path.is_dir raises if a parent is private)
            logdir.refresh()
        return logdir.require_runs()[0]
    except NotFoundError:
        return None


def _peer(manifests: list[Manifest], rank: Rank) -> Manifest | None:
    """A writer of this launch, in an attempt that has yet to hear from this rank."""
    own = max((each.attempt for each in manifests if each.rank == rank.number), default=-1)
    attempts = defaultdict(list)
    for manifest in manifests:
        if manifest.attempt > own and manifest.world_size == rank.world_size:
            attempts[manifest.attempt].append(manifest)
    return next(
        (peers[0] for peers in attempts.values() if all(map(_is_contemporary, peers))), None
    )


def _is_contemporary(manifest: Manifest) -> bool:
    """An earlier launch may have ended before every rank began, but it ended before this one."""
    return status_of(manifest) == "running" or manifest.heartbeat >= psutil.Process().create_time()


def _step_after(run: RunContents) -> int:
    last = -1 if run.last_step is None else run.last_step
    if run.status not in ("finished", "failed"):  # a bucket's manifest lags behind its data
        for tag in run.tags():
            if not any(source.counts_apart(tag) for source in run.sources):
                last = int(run.series(tag).steps.max(initial=last))
    return last + 1
