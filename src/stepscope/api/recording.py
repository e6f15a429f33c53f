"""``stepscope.start``."""

import json
import os
import time
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, get_args

import psutil

from stepscope.api.assigned import assigned_run
from stepscope.api.attempts import next_attempt
from stepscope.api.configuring import Rules, resolve_rules
from stepscope.api.outboxes import deliver_leftovers, is_disabled, with_outbox
from stepscope.formats.manifest import Manifest
from stepscope.formats.plain import plain
from stepscope.formats.process import this_process
from stepscope.frameworks import InstalledFrameworks
from stepscope.frameworks.board import next_board
from stepscope.frameworks.profilers import start_trace
from stepscope.frameworks.ranks import Rank, this_rank
from stepscope.notices import notify
from stepscope.record.actions import OnFinding, may_stop, redact, resolve_actions
from stepscope.record.collection import Collections, resolve_collections
from stepscope.record.incidents import Keep
from stepscope.record.profiling.options import Profile, resolve_profile
from stepscope.record.recorder import Recorder
from stepscope.record.values import as_step, choices
from stepscope.record.writer import Writer
from stepscope.storage.local import LocalStore
from stepscope.storage.uris import Uri, open_for_reading, open_store

_unnamed_runs = count()


def start(
    uri: Uri | None = None,
    *,
    config: Any = None,
    step: int | None = None,
    resume: bool = False,
    collections: Collections | None = None,
    rules: Rules | None = None,
    on_finding: OnFinding | None = None,
    incidents: Keep = "statistics",
    ranks: Literal["one", "all"] = "one",
    profile: Profile | None = None,
) -> Recorder:
    """Begin recording a run, or a new attempt at an existing one.

    Args:
        uri: A folder, or any fsspec URI. By default the job's output, or a new one in ``runs/``.
        config: The job's settings: a mapping, a dataclass or an ``argparse.Namespace``.
        step: The step to count from, as after loading a checkpoint. What earlier attempts
            wrote from that step on is hidden, never deleted.
        resume: Count on from the run's last step. ``step`` takes precedence.
        collections: Tensors to capture as well, each a ``Collection`` or the name of a role.
        rules: Changes to the default rules, by name, or a list to run in their place.
        on_finding: What to do about a finding: ``"print"`` (the default), ``"stop"``, a webhook's
            URL or a function. Or a list of those, or a mapping to them from severities and rules.
        incidents: What to save when the loss or a gradient blows up: the ``"statistics"`` of the
            steps before, or nothing (``"off"``). ``"replay"`` adds that step's batch and weights,
            for which it copies those of every step.
        ranks: Whose scalars and tensors a distributed job keeps. Every rank's health is recorded.
        profile: A ``range`` of steps over which to run the framework's profiler and Python's, or
            a mapping of settings. Step phases and system metrics are on unless it is ``False``.
    """
    if is_disabled():
        return Recorder("" if uri is None else os.fspath(uri), None, InstalledFrameworks())
    settings = {} if config is None else plain(config)
    if not isinstance(settings, dict):
        raise TypeError(f"config must be a mapping, not {type(config).__name__}.")
    step = None if step is None else as_step(step)
    wanted, chosen = resolve_collections(collections), resolve_rules(rules)
    routes = resolve_actions(on_finding, [rule.name for rule in chosen.live])
    settings = json.loads(redact(routes, json.dumps(settings)))
    choices("choice of incidents", [incidents], get_args(Keep))
    resolve_profile(profile)  # refuse it before anything is written
    rank = this_rank()
    logs = "all" in choices("choice of ranks", [ranks], ("one", "all")) or rank.number == 0
    store = open_for_reading((assigned_run(rank) or _new_run_path(rank)) if uri is None else uri)
    deliver_leftovers(store)
    attempt, now = next_attempt(store, rank, step, resume), time.time()
    manifest = Manifest(
        attempt=attempt.number,
        first_step=attempt.first_step,
        started=now,
        heartbeat=now,
        rank=rank.number,
        world_size=rank.world_size,
        process=this_process(),
        config=settings,
        rules=chosen.departures(),
    )
    make = partial(Writer, collections=wanted, logs=logs)
    board = next_board() if rank.world_size > 1 and may_stop(routes) else None
    profiling = resolve_profile(profile, attempt.first_step), start_trace
    lead = partial(make, incidents=incidents, routes=routes, find_board=board, profile=profiling)
    writer = with_outbox(store, lambda outbox: lead(outbox, manifest, chosen.live))
    place = store.root if isinstance(store, LocalStore) else store.uri

    def writer_for_child(step: int) -> Writer:
        own = replace(manifest, first_step=step)
        return with_outbox(open_store(place), lambda outbox: make(outbox, own, [], leads=False))

    if rank.number == 0 and uri is None:
        notify(f"recording to {store.uri}")
    elif rank.number == 0 and attempt.earlier_step is not None and step is None and not resume:
        notify(
            f"{store.uri} already holds a run, up to step {attempt.earlier_step}. Starting again "
            "from step 0: the earlier steps are kept, but hidden. Pass resume=True or step=N to "
            "go on."
        )
    return Recorder(store.uri, writer, InstalledFrameworks(), writer_for_child)


def _new_run_path(rank: Rank) -> Path:
    if rank.world_size > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        # The ranks on one machine have their launcher in common.
        launcher = psutil.Process(os.getppid())
        when, suffix = launcher.create_time(), f"{launcher.pid}-{next(_unnamed_runs)}"
    else:
        when, suffix = time.time(), os.urandom(2).hex()  # `random`'s stream belongs to the job
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(when))}-{suffix}")
