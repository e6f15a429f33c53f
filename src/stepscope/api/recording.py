"""``stepscope.start``."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from stepscope.api.outboxes import deliver_leftovers, is_disabled, with_outbox
from stepscope.errors import NotFoundError
from stepscope.formats.manifest import Manifest
from stepscope.formats.plain import plain
from stepscope.formats.process import this_process
from stepscope.frameworks import InstalledFrameworks
from stepscope.notices import notify
from stepscope.read.contents import RunContents
from stepscope.read.logdir import Logdir
from stepscope.record.collection import Collections, resolve_collections
from stepscope.record.recorder import Recorder
from stepscope.record.values import as_step
from stepscope.record.writer import Writer
from stepscope.rules.diagnosis import Rules, resolve_rules
from stepscope.storage.local import LocalStore
from stepscope.storage.retries import first_contact
from stepscope.storage.store import Store
from stepscope.storage.uris import Uri, open_for_reading, open_store


def start(
    uri: Uri | None = None,
    *,
    config: Any = None,
    step: int | None = None,
    resume: bool = False,
    collections: Collections | None = None,
    rules: Rules | None = None,
) -> Recorder:
    """Begin recording a run, or a new attempt at an existing one.

    Args:
        uri: A folder, or any fsspec URI. By default a new one in ``runs/``.
        config: The job's settings: a mapping, a dataclass or an ``argparse.Namespace``.
        step: The step to count from, as after loading a checkpoint. What earlier attempts
            wrote from that step on is hidden, never deleted.
        resume: Count on from the run's last step. ``step`` takes precedence.
        collections: Tensors to capture as well, each a ``Collection`` or the name of a role.
        rules: The rules to run while training, in place of the default ones.
    """
    if is_disabled():
        return Recorder("" if uri is None else os.fspath(uri), None, InstalledFrameworks())
    settings = {} if config is None else plain(config)
    if not isinstance(settings, dict):
        raise TypeError(f"config must be a mapping, not {type(config).__name__}.")
    step = None if step is None else as_step(step)
    wanted, live_rules = resolve_collections(collections), resolve_rules(rules)
    store = open_for_reading(_new_run_path() if uri is None else uri)
    deliver_leftovers(store)
    earlier = _earlier_attempts(store)
    now = time.time()
    manifest = Manifest(
        attempt=_next_attempt(earlier),
        first_step=_first_step(earlier, step, resume),
        started=now,
        heartbeat=now,
        process=this_process(),
        config=settings,
    )
    writer = with_outbox(store, lambda outbox: Writer(outbox, manifest, live_rules, wanted))
    place = store.root if isinstance(store, LocalStore) else store.uri

    def writer_for_child(step: int) -> Writer:
        own = replace(manifest, first_step=step)
        return with_outbox(
            open_store(place), lambda outbox: Writer(outbox, own, [], wanted, leads=False)
        )

    if uri is None:
        notify(f"recording to {store.uri}")
    elif earlier and earlier.last_step is not None and step is None and not resume:
        notify(
            f"{store.uri} already holds a run, up to step {earlier.last_step}. Starting again from "
            "step 0: the earlier steps are kept, but hidden. Pass resume=True or step=N to go on."
        )
    return Recorder(store.uri, writer, InstalledFrameworks(), writer_for_child)


def _new_run_path() -> Path:
    # Not from `random`, whose stream belongs to the job.
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")


def _earlier_attempts(store: Store) -> RunContents | None:
    logdir = Logdir(store, only_root=True)
    try:
        if not isinstance(store, LocalStore):
            first_contact(store.uri, logdir.refresh)
        elif os.path.isdir(store.root):  # noqa: PTH112 (Path.is_dir raises if a parent is private)
            logdir.refresh()
        return logdir.require_runs()[0]
    except NotFoundError:
        return None


def _next_attempt(earlier: RunContents | None) -> int:
    last = earlier.sources[-1].attempt if earlier else None
    return 0 if last is None else last + 1


def _first_step(earlier: RunContents | None, step: int | None, resume: bool) -> int:
    if step is not None:
        return step
    if not (resume and earlier):
        return 0
    last = -1 if earlier.last_step is None else earlier.last_step
    if earlier.status not in ("finished", "failed"):  # a bucket's manifest lags behind its data
        counters = {tag for manifest in earlier.manifests for tag in manifest.own_counters}
        for tag in set(earlier.tags()) - counters:
            last = int(earlier.series(tag).steps.max(initial=last))
    return last + 1
