"""Which attempt at a run a process belongs to, and the step it starts from.

Ranks agree without a word to each other. The first to arrive opens an attempt, and the others find
it and join. Those that arrive together see the same past, and so open the same one.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from stepscope.api.run_sample import RunSample, is_contemporary, last_step_of
from stepscope.errors import NotFoundError
from stepscope.formats import layout
from stepscope.formats.manifest import Manifest
from stepscope.formats.process import is_alive, is_ancestor, is_this
from stepscope.frameworks.ranks import Rank
from stepscope.read import history
from stepscope.read.attempts import by_attempt, current
from stepscope.read.logdir import Logdir
from stepscope.read.reader import RunReader
from stepscope.read.source import Source
from stepscope.storage.local import LocalStore
from stepscope.storage.parallel import with_timeout
from stepscope.storage.prefixes import ListedStore, PrefixLister
from stepscope.storage.retries import first_contact, time_left
from stepscope.storage.store import Store

T = TypeVar("T")

_FEW_READS = 15
"""A run with no more manifests and event files than this is read whole."""


class Attempt(NamedTuple):
    """The attempt that a starting process opens or joins, and whom it found in the run."""

    number: int
    first_step: int
    follows: dict[str, float | None]
    """As in the manifest."""
    earlier_step: int | None = None
    """How far the run had come."""
    has_peers: bool = False
    rival: Manifest | None = None
    """Another job that is certainly still writing to the run."""
    parent: Source | None = None
    """The writer of a process that launched this job, and is still going."""
    employer: Manifest | None = None
    """The writer whose worker this process is. A worker adds to its attempt, and opens none."""


class _Past(NamedTuple):
    """What a starting process has read of a run: all of it, or a sample."""

    run: RunReader
    last_step: Callable[[Sequence[Source]], int | None]
    """How far some of the run's sources had come."""
    resume_step: Callable[[], int]


def next_attempt(store: Store, rank: Rank, step: int | None, resume: bool) -> Attempt:
    past = _look_back(store, rank)
    if past is None:
        return Attempt(0, step or 0, {})
    run = past.run
    attempts = {
        number: leaders
        for number, writers in by_attempt(run.sources).items()
        if (leaders := [each for each in writers if each.written])
    }
    last = (each for number in run.current for each in attempts.get(number, ()))
    live = [(each, each.written) for each in last if each.written and each.status == "running"]
    ancestors = [(each, its) for each, its in live if is_ancestor(its.process)]
    for source, its in ancestors if multiprocessing.parent_process() else ():
        # A worker inherits its rank's variables, or has no rank if that came from a process group.
        if rank.world_size == 1 or (its.rank, its.world_size) == rank[:2]:
            first_step = max(its.last_step or 0, its.first_step) if step is None else step
            return Attempt(source.attempt or 0, first_step, {}, employer=its)
    # A launcher that is itself a rank of this job is a peer.
    launchers = (each for each, its in ancestors if rank.world_size not in (1, its.world_size))
    parent = next(launchers, None)
    if peer := _peer(attempts, rank):
        number, resumed, follows = peer.attempt, peer.first_step, peer.follows or {}
    else:
        # In a bucket, a peer's first event file is there a moment before its manifest.
        known = (each for each in run.sources if each.manifest or rank.world_size == 1)
        number = max((each.attempt + 1 for each in known if each.attempt is not None), default=0)
        resumed = past.resume_step() if resume and step is None else 0
        follows = _followed(run, number, parent)
    first_step = step if step is not None else resumed if resume else 0
    earlier = [each for each in run.sources if (each.attempt or 0) < number]
    rivals = (its for each, its in live if each.writer in follows and _is_rival(its))
    return Attempt(
        number,
        first_step,
        follows,
        past.last_step(earlier),
        has_peers=peer is not None,
        rival=next(rivals, None),
        parent=parent,
    )


def what_is_there(store: Store) -> RunReader | None:
    """The whole run, at the cost of listing it and of reading every manifest."""
    return None if _is_absent(store) else _ask(store, partial(_read_whole, store))


def has_finished(run: Path) -> bool:
    """The answer is the same for every rank, and costs few reads however many there are."""
    past = _look_back(LocalStore(run), Rank())
    return past is not None and past.run.status == "finished"


def _look_back(store: Store, rank: Rank) -> _Past | None:
    if _is_absent(store):
        return None
    lister = _ask(store, partial(PrefixLister, store))
    if lister.whole is not None and _count_reads(lister.whole) <= _FEW_READS:
        run = _ask(store, partial(_read_whole, ListedStore(lister.store, lister.whole)))
        if run is None:
            return None
        return _Past(run, history.last_step, partial(_step_after, run, run.last_step))
    sample = RunSample(lister)

    def resume_step() -> int:
        leaders = _ask(store, sample.leaders)
        if leaders.manifests:
            return _step_after(leaders, last_step_of(leaders.sources))
        other = _ask(store, partial(_read_other_tools, lister))
        return _step_after(other, other.last_step) if other else 0

    return _Past(_ask(store, partial(sample.around, rank)), last_step_of, resume_step)


def _is_absent(store: Store) -> bool:
    # Path.is_dir raises if a parent is private.
    return isinstance(store, LocalStore) and not os.path.isdir(store.root)  # noqa: PTH112


def _ask(store: Store, action: Callable[[], T]) -> T:
    return action() if isinstance(store, LocalStore) else first_contact(store.uri, action)


def _count_reads(paths: Iterable[str]) -> int:
    files = filter(None, map(layout.identify, paths))
    return sum(file.kind in ("manifest", "events") for file in files)


def _read_whole(store: Store) -> RunReader | None:
    logdir = Logdir(store, only_root=True)
    try:
        logdir.refresh()
        return logdir.require_runs()[0]
    except NotFoundError:
        return None


def _read_other_tools(lister: PrefixLister) -> RunReader | None:
    """A run with no attempt, of which only all the events can say how far it came."""
    is_smdebugs = lister.names("events/", "/")
    listing = lister.store.scan() if is_smdebugs else lister.files("")
    files = {path: file for path in listing if (file := layout.identify(path))}
    # A peer may have begun the first attempt by now.
    others = (
        path
        for path, file in files.items()
        if file.kind == "smdebug"
        or (file.kind == "events" and layout.attempt_of(file.writer) is None)
    )
    return _read_whole(ListedStore(lister.store, {path: listing[path] for path in others}))


def _followed(run: RunReader, number: int, parent: Source | None) -> dict[str, float | None]:
    attempts = {each: writers for each, writers in by_attempt(run.sources).items() if each < number}
    follows: dict[str, float | None] = {}
    for each in current(attempts):
        # Readers take the attempt from the name, and a latecomer has that of an earlier one.
        named = [it for it in attempts[each] if layout.attempt_of(it.writer) == each]
        first = min(named or attempts[each], key=lambda source: source.written is None)
        if first.writer and first is not parent:
            its = first.written
            follows[first.writer] = its.heartbeat if its and its.status == "running" else None
    if parent and parent.written:
        follows |= parent.written.follows or {}
    return follows


def _is_rival(manifest: Manifest) -> bool:
    return bool(is_alive(manifest.process)) and not (manifest.signal or is_this(manifest.process))


def _peer(attempts: dict[int, list[Source]], rank: Rank) -> Manifest | None:
    """A writer of this launch, in an attempt that has yet to hear from this rank.

    A peer may be an attempt ahead, if the script records several. If instead a later attempt has
    its rank in another process, it was of a launch that died.
    """
    found: Manifest | None = None
    later: dict[int, Manifest] = {}
    for writers in reversed(attempts.values()):
        manifests = {each.written.rank: each.written for each in writers if each.written}
        if rank.number in manifests:
            break
        peers = manifests.values()
        is_replaced = any(later.get(it.rank, it).process != it.process for it in peers)
        is_alike = all(it.world_size == rank.world_size for it in peers)
        if is_alike and not is_replaced and all(map(is_contemporary, writers)):
            found = next(iter(peers))
        later |= manifests
    return found


def _step_after(run: RunReader, last_step: int | None) -> int:
    last = -1 if last_step is None else last_step
    if run.status not in ("finished", "failed"):  # a bucket's manifest lags behind its data
        with suppress(TimeoutError):
            last = with_timeout(time_left() / 2, partial(_last_logged, run, last))
    return last + 1


def _last_logged(run: RunReader, last: int) -> int:
    for tag in run.tags():
        if not any(source.counts_apart(tag) for source in run.sources):
            last = int(run.series(tag).steps.max(initial=last))
    return last
