"""One process's part of a run: a queue, and the sinks that a background thread empties it into."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from types import FrameType
from typing import Any

from stepscope.formats import layout, output
from stepscope.formats.labels import Change
from stepscope.formats.manifest import DROPPED_ALL, DROPPED_STEPS, Manifest
from stepscope.record import arrivals, sigterm
from stepscope.record.actions import Actions, Route, may_stop, redact, webhook_urls
from stepscope.record.arrivals import Arrivals, Awaited
from stepscope.record.captures import Captures
from stepscope.record.clock import StepClock
from stepscope.record.collection import Collection
from stepscope.record.distributed_stop import DistributedStop, KeyValueStore
from stepscope.record.ending import Terminated
from stepscope.record.failure_context import MemorySink
from stepscope.record.gathering import Gatherer, Item, Logged
from stepscope.record.guard import Guard
from stepscope.record.hang_watch import HangWatch
from stepscope.record.incidents import Incidents, Keep, Samples
from stepscope.record.output.capture import OutputCapture
from stepscope.record.peers import Peers
from stepscope.record.profiling.options import Options
from stepscope.record.profiling.profiler import Profiler, StartTrace
from stepscope.record.provenance.capture import Provenance
from stepscope.record.recording_errors import RecordingErrors
from stepscope.record.sinks import Round, Sink
from stepscope.record.sinks.log import LogSink
from stepscope.record.sinks.ranks import BulletinSink, RankFilter
from stepscope.record.sinks.rules import RuleSink
from stepscope.record.sinks.status import StatusSink
from stepscope.record.snapshots import Snapshots
from stepscope.record.standstill import Inspector, Standstills
from stepscope.record.stop import Stop
from stepscope.record.tensor_queue import TensorQueue
from stepscope.record.tensor_ref import Arriving
from stepscope.record.watchdog import Watchdog
from stepscope.record.worker import RECORD_BYTES, Worker
from stepscope.records import Capture, Finding, Media
from stepscope.rules import Rule
from stepscope.rules.base import NOT_MEASURED
from stepscope.rules.crashed import Crashed, blame, crash_of, is_broken_wait, is_secondary
from stepscope.rules.hang import Hang
from stepscope.rules.out_of_memory import OUT_OF_MEMORY
from stepscope.rules.ranks import on_rank
from stepscope.rules.tags import is_loss
from stepscope.schema.standstill import Member
from stepscope.schema.table import as_columns
from stepscope.storage import settings
from stepscope.storage.outbox import Outbox

_EAGER_INTERVAL = 0.01  # a short job would be over before its first finding could stop it
# A round competes for the interpreter. With a whole second of very short steps to take in, it would
# stall the step that it fell in, and step_outlier would blame the job.
_MOST_ITEMS = 256
_OUTPUT_FILES, _OTHER_OUTPUT_FILES = 64, 5


class Writer:
    """Queues what the training thread measures, and gives it to the sinks a round at a time.

    Nothing here raises, once it is made. The attempt's own writer ``leads``. That of a forked child
    only adds rows to the attempt. A rank that ``logs`` keeps scalars, media and tensors. The others
    keep only their own health, and their shards of tensors. A scheduler's task acts as a job of its
    own until it is known to be one rank of several.
    """

    def __init__(
        self,
        outbox: Outbox,
        manifest: Manifest,
        rules: Iterable[Rule],
        collections: Sequence[Collection] = (),
        *,
        leads: bool = True,
        logs: bool = True,
        purges: bool = True,
        incidents: Keep = "off",
        routes: Sequence[Route] = (),
        find_store: Callable[[], KeyValueStore | None] | None = None,
        profile: tuple[Options, StartTrace] | None = None,
        inspector: Inspector | None = None,
        hang: Hang | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        self._outbox, self._manifest, self._leads, self._routes = outbox, manifest, leads, routes
        self._name = layout.new_writer(manifest.attempt, manifest.started, manifest.rank)
        self.rank = manifest.rank if manifest.world_size > 1 else None
        self.default_error: Callable[[], BaseException | None] = lambda: None
        """Gives the run's error if it is closed with none, as in the middle of a ``fit``."""
        self._error: BaseException | None = None
        self._last_label = ""
        self._is_closing = False
        self._provenance = self._unsettled = provenance
        """The second is ``None`` from the end of the first step on."""

        # What the adapters use, on the training thread.
        self.clock = StepClock(manifest.first_step)
        self.gaps = RecordingErrors(self.clock, manifest.rank, outbox.root)
        self._tensors = TensorQueue(outbox, self._name, self.gaps, self._submit_captures)
        self.captures = Captures(
            collections, self._tensors, self.clock, self.gaps, only_shards=not logs
        )
        self.profiler = Profiler(self.clock, self.gaps, manifest, profile and profile[0])
        self.snapshots: Snapshots | None = None
        if incidents == "replay":
            self.snapshots = Snapshots(settings.replay_bytes(), self.gaps, self._catch_up)
        self.samples = None if incidents == "off" else Samples()
        self._arrivals, self._is_hurried = Arrivals(), False
        self._standstills = inspector and Standstills(self.clock, inspector)
        self._guard = Guard("where the job stands still", self.gaps)
        self._watchdog = Watchdog(self.clock, self._observe_pause)
        self._peers = Peers(outbox.store, manifest)
        self._hangs: HangWatch | None = None
        if hang and self._peers.is_judge:
            self._hangs = HangWatch(hang, outbox, manifest, self._peers, self._publish, self.gaps)
        self.memory = MemorySink()
        files = (_OTHER_OUTPUT_FILES if manifest.rank else _OUTPUT_FILES) * settings.keeps_output()
        folder = layout.writer_folder(self._name)
        self._output = OutputCapture(outbox.root / folder, files, webhook_urls(routes), self.gaps)
        outbox.adopt(f"{folder}/{output.PATTERN}")

        interval = _EAGER_INTERVAL if may_stop(routes) else math.inf
        self._queue: Worker[Item | Awaited] = Worker(
            self._round, self._finish, outbox.uri, first_interval=interval, most_items=_MOST_ITEMS
        )
        self._open_sinks(rules, incidents, logs=logs)
        if leads:
            self._status.begin(keeps_config=logs)
            if logs:
                self._log.begin_events(purges=purges, config=manifest.config)
        outbox.start()

        is_alone = self.rank is None or manifest.rank_is_assumed
        # Tasks that talk through MPI would wait for ever for one that had stopped.
        uses_mpi = manifest.world_size > 1 and "mpi4py.MPI" in sys.modules
        self.stop = Stop(alone=is_alone and not uses_mpi)
        self._actions = Actions(routes, outbox.uri, self.stop, self._claim_crash)
        self._actions.speaks_for_job = is_alone or not manifest.rank
        self._distributed_stop = find_store and DistributedStop(
            self.stop, find_store, manifest.rank, manifest.world_size
        )
        if self._bulletin:
            self.gaps.guard(partial(self._bulletin.write, Round()))
        if self._rules:
            self._rules.start()
        if leads:
            self._output.open()
        self._queue.start()
        if collections:  # the last step may be captured at exit, when no thread can start
            self._tensors.open()
        if profile:
            self.profiler.start(outbox, self._name, profile[1])
        if provenance:
            path = layout.environment_path(self._name)
            provenance.store_with(lambda it: outbox.put(path, redact(routes, it).encode()))

    def _open_sinks(self, rules: Iterable[Rule], incidents: Keep, *, logs: bool) -> None:
        outbox, name, manifest, gaps = self._outbox, self._name, self._manifest, self.gaps
        progress = self._queue.note_progress
        self._log = LogSink(outbox, name, manifest, gaps, progress)
        self._filter = RankFilter(outbox, manifest, self._log, logs=logs, leads=self._leads)
        self._status = StatusSink(
            outbox, name, manifest, self.clock, gaps, self._log.sizes, leads=self._leads
        )
        is_first_of_several = self._leads and self.rank == 0
        self._bulletin = BulletinSink(outbox, name, manifest) if is_first_of_several else None
        self._rules: RuleSink | None = None
        if rules := [*rules]:
            kept = (
                Incidents(outbox, name, gaps, self.snapshots, self.samples)
                if self.samples
                else None
            )
            is_eager = may_stop(self._routes)
            self._rules = RuleSink(
                rules, self._publish, kept, gaps, progress, outbox.uri, is_eager=is_eager
            )
            if not (manifest.attempt and manifest.first_step):  # or they have not seen it all
                self._log.on_page = partial(
                    self._rules.ask_for_checkpoint, self._log.write_checkpoint
                )
        sinks: list[Sink | None] = [self._status, self._filter, self._bulletin, self._rules]
        self._sinks = [*filter(None, sinks), self.memory]

    @property
    def logs(self) -> bool:
        return self._filter.logs

    @property
    def has_had_signal(self) -> bool:
        return self._status.has_had_signal

    @property
    def config(self) -> dict[str, Any]:
        return self._manifest.config

    @property
    def has_failed(self) -> bool:
        return self._manifest.status == "failed"

    def submit(
        self, pending: Item, records: int, is_ready: Callable[[], bool] | None = None
    ) -> None:
        """Queue about this many records, which are not read until their device ``is_ready``."""
        sigterm.rearm()
        if self._unsettled:
            self._settle(self._unsettled)
        item = Awaited(pending, is_ready) if is_ready else pending
        if not self._queue.put(item, (records + 2) * RECORD_BYTES):
            self.gaps.report(DROPPED_STEPS, "the disk stopped answering")

    def _settle(self, provenance: Provenance) -> None:
        clock, manifest = self.clock, self._manifest
        if clock.last_step is not None:
            has_stepped = clock.step_is_over or clock.step > manifest.first_step
            self._unsettled = None if has_stepped else provenance
            provenance.look_again(has_stepped=has_stepped)
            if has_stepped and self._is_first:
                provenance.begin()

    @property
    def _is_first(self) -> bool:
        """Whether it is rank 0, or a scheduler's task that may be a job of its own."""
        return self._leads and (not self._manifest.rank or self._manifest.rank_is_assumed)

    def submit_logged(self, logged: Logged, records: int) -> None:
        if self._filter.logs and logged.are_floats:
            step, wall_time, floats, _ = logged
            self.submit((step, wall_time, tuple(floats), tuple(floats.values())), records)
        elif self._filter.logs:
            self._submit_numbers(logged, records)
        elif self._filter.may_keep_losses:
            values = logged.values.items()
            losses = {k: it for k, it in values if is_loss(k) and not isinstance(it, str | tuple)}
            if losses:
                self._submit_numbers(logged._replace(values=losses), len(losses))

    def _submit_numbers(self, logged: Logged, records: int) -> None:
        """Those that are on a device go apart from the rest, which a stuck one must not hold up."""
        items = logged.values.items()
        if late := {tag: value for tag, value in items if type(value) is Arriving}:
            arriving = [*late.values()]
            self.submit(
                logged._replace(values=late),
                len(late),
                lambda: all(it.is_ready() for it in arriving),
            )
            logged = logged._replace(values={tag: it for tag, it in items if tag not in late})
        if logged.values:
            self.submit(logged, records - len(late))

    def submit_events(self, frames: bytes) -> None:
        """Queue framed events that another library has encoded. No rule sees them."""
        self.submit(lambda: [frames], len(frames) // RECORD_BYTES)

    def label(self, change: Change, *, is_once: bool = False) -> None:
        """Change the run's tags or notes. Of several ranks, only the first does."""
        if self._is_first:
            # Within one tick of the clock, changes must still keep their order.
            self._last_label = change.path(is_once=is_once, after=[self._last_label])
            guard = Guard("its tags and notes", self.gaps)
            guard.run(self._outbox.put, self._last_label, change.encode())

    def replace_config(self, config: dict[str, Any]) -> None:
        """Store other settings for this attempt. They must be plain data, and masked already."""

        def store() -> list[Any]:
            if self._manifest.config is config:  # or else a later call has replaced it
                self._status.store_config(keeps_config=self.logs)
                self._status.beat()
            return []

        if self._leads:
            self._manifest.config = config
            self.submit(store, 1)

    def flush(self) -> None:
        self._tensors.flush()
        if self._queue.flush() and self._rules:
            self._rules.flush()
        self._actions.flush()

    def hurry(self, seconds: float) -> None:
        """Write and upload what has been logged, waiting at most this long."""
        deadline = time.monotonic() + seconds
        self._is_hurried = True
        self._queue.hurry(seconds)
        self._is_hurried = False
        self._outbox.hurry(deadline - time.monotonic())

    def join_job(self) -> None:
        """This task has turned out to be a rank, as the scheduler had it."""
        manifest = self._manifest
        if manifest.rank_is_assumed:
            manifest.rank_is_assumed = self.stop.alone = False
            self._actions.speaks_for_job = not manifest.rank
            self._filter.logs = not manifest.rank or manifest.ranks == "all"
            self.captures.only_shards = not self.logs

    def amend(self, error: BaseException) -> None:
        """The process has failed after ``close``. Ctrl-C by then is no news."""
        if self._leads:
            self._note_failure(error)
            if crash := self._crash():
                self._manifest.status = "failed"
                self.gaps.guard(self._status.rewrite)
                for finding in crash:
                    self._actions.take(finding)

    def close(self, error: BaseException | None) -> None:
        self._error = error or self.default_error()
        self._is_closing = True
        if self._hangs:
            self._hangs.close()
        if not isinstance(error, Terminated):  # or the thread that these wait for may be stuck
            self.profiler.close()
            if self._distributed_stop:
                self._distributed_stop.close()
        if self._provenance:
            may_wait = not isinstance(error, Terminated)
            if may_wait and self._is_first:
                self._provenance.begin()
            self._provenance.close(may_wait=may_wait)
        self._output.close(may_flush=not isinstance(error, Terminated))
        self.drain()
        self._actions.close()

    def drain(self) -> None:
        """The part of ``close`` that makes the records safe. It may interrupt itself."""
        self._tensors.close()
        self._queue.stop()
        self._outbox.close()

    def _catch_up(self) -> None:
        self._is_hurried = True
        self._queue.catch_up()
        self._is_hurried = False
        if self._rules:
            self._rules.catch_up()

    def _submit_captures(self, records: list[Capture | Media]) -> None:
        self.submit(lambda: records, 2 * len(records))

    # On the writer's thread.

    def _round(self, queued: list[Any], is_urgent: bool) -> None:
        gatherer = Gatherer(self.gaps)
        is_last = self._queue.is_stopping
        patience = 0.0
        if is_last and not self._error:
            patience = arrivals.AT_THE_END
        elif is_urgent or self._is_hurried:
            patience = arrivals.IN_A_HURRY if self._is_hurried else arrivals.LATE
        arrived = self._arrivals.take(queued, patience, self._queue.note_progress)
        for kind, items in groupby(arrived, type):
            if kind is tuple:
                gatherer.add_floats(items)
                continue
            for each in items:
                (gatherer.add_logged if kind is Logged else gatherer.add)(each)
                self._queue.note_progress()
            self._queue.note_progress()
        if is_last and self._arrivals:
            self.gaps.report("the last steps' numbers", "the device never finished them")
        gatherer.add(partial(self.profiler.take, is_last=is_last))
        if self._leads:
            gatherer.add(self._watchdog.take)
        self.captures.review(final=False)
        self._write(self._filter.choose(gatherer.finish(is_urgent=is_urgent)))
        self._output.tend()
        if self._provenance:
            (self._provenance.seal if is_last else self._provenance.store)()
        if self._hangs and not self._is_closing:
            self._guard.run(self._hangs.tend)

    def _observe_pause(self, frames: list[FrameType], elapsed: float) -> None:
        if (standstills := self._standstills) and not self._is_closing:
            self._guard.run(standstills.observe, frames, elapsed)
            self._status.note_standstill(standstills.current if self._guard.on else None)

    def _note_failure(self, error: BaseException) -> None:
        self._status.note_failure(error, self._routes)
        with suppress(Exception):  # the error itself matters more
            if self._standstills and is_broken_wait(self._manifest.ending()):
                self._manifest.standstill = self._standstills.after_broken_wait()
            elif OUT_OF_MEMORY.search(self._manifest.error or ""):
                self._manifest.circumstances |= self.memory.facts(self._manifest.error or "")

    def _write(self, round_: Round) -> None:
        for sink in self._sinks:
            self.gaps.guard(partial(sink.write, round_))

    def _finish(self) -> None:
        manifest, error, self._error = self._manifest, self._error, None  # its frames hold tensors
        if (last := self._filter.last_round()).blocks:
            self._write(last)
        self.gaps.guard(self._filter.close)
        if self._bulletin:
            self.gaps.guard(self._bulletin.close)
        self._status.note_state()
        if error:
            self._note_failure(error)
        else:
            manifest.standstill = None
        verdict = self._rules.close() if self._rules else {}
        if error and (crash := self._crash()):
            self._publish(self._rules.with_causes(crash) if self._rules else crash)
        self._hangs = None  # nothing more can be stored
        self.captures.review(final=self._leads and not error)
        self._log.close(verdict)
        manifest.status = "failed" if error else "finished"
        if self._outbox.unwritten:
            manifest.traceback = None  # the little room that is left is for the gaps
        elif not self._log.has_dropped:
            self.gaps.withdraw(DROPPED_ALL)  # the disk came back in time
        self.gaps.guard(self._status.beat)

    def _crash(self) -> list[Finding]:
        """A rank that another brought down tells of that one, if the job's speaker cannot."""
        if self._manifest.rules.get(Crashed.name) is False or not self._leads:
            return []
        own, others = self._status.ending(), list[Member]()
        if is_secondary(own) and not own.was_asked_to_stop:
            others = self._peers.at_the_end()
        endings = [own, *(each.ending for each in others if each.ending)]
        first = min(endings, key=blame)
        is_deputy = self.rank == 1 and first.rank == 0 and first.error is None
        if is_secondary(own) and not (self._actions.speaks_for_job or is_deputy):
            return []
        if not (crash := crash_of(endings)):
            return []
        if others and self._hangs:
            self._guard.run(self._hangs.tell_at_the_end, own, others)
        return [crash]

    def _claim_crash(self) -> bool:
        path = layout.crash_claim_path(self._manifest.attempt)
        return self.rank is None or self._outbox.claim(path)

    def _publish(self, findings: list[Finding]) -> list[Finding]:
        """Store findings, and then act on them. The rules' thread calls this too."""
        findings = [on_rank(each, self.rank) for each in findings if each.rule != NOT_MEASURED]
        if stored := [each for each in findings if each.rule != Crashed.name]:  # in the manifest
            self.gaps.guard(lambda: self._log.write(Round(as_columns(stored), is_urgent=True)))
        for finding in findings:
            self._actions.take(finding)
        return findings
