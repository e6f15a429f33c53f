"""What the background thread does: store records, run the rules, keep the heartbeat."""

import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from stepscope.errors import describe
from stepscope.formats.manifest import Manifest
from stepscope.formats.plain import text
from stepscope.record.clock import StepClock
from stepscope.record.files import MAX_UNWRITTEN, RunFiles
from stepscope.record.gaps import Gaps
from stepscope.record.notices import notify
from stepscope.record.worker import Worker
from stepscope.records import Finding, Record
from stepscope.rules import Rule
from stepscope.rules.base import NOT_MEASURED
from stepscope.rules.diagnosis import Diagnosis
from stepscope.storage.local import reason

Pending: TypeAlias = Callable[[], Iterable[Record]]
"""Records that are finished on the background thread, once a device has delivered its numbers."""

HEARTBEAT = 5.0
TIMEOUT = 30.0
"""Seconds that ``flush`` and ``close`` wait for a disk that does not answer."""

_ALL = "all of the run"
_RECORD_BYTES = 256
_MAX_ERROR, _MAX_TRACEBACK = 1000, 16_000


class Writer:
    """One process's part of a run. Nothing here raises, once it is made."""

    def __init__(self, root: Path, manifest: Manifest, rules: Iterable[Rule]) -> None:
        self.clock = StepClock(manifest.first_step)
        self.gaps = Gaps(self.clock)
        self._root, self._manifest = root, manifest
        self._files = RunFiles(root, manifest)
        self._diagnosis = Diagnosis(rules, self._rule_failed)
        self._error: BaseException | None = None
        self._has_dropped = False
        self._worker = Worker(self._round, self._finish)

    def submit(self, pending: Pending, records: int) -> None:
        """Queue about this many records."""
        if not self._worker.put(pending, (records + 2) * _RECORD_BYTES):
            self.gaps.report("some steps", "the disk or a rule stopped answering")

    def flush(self) -> None:
        if not self._worker.flush(TIMEOUT):
            notify(f"flush() gave up after {TIMEOUT:.0f} s: {self._root} is not answering.")

    def close(self, error: BaseException | None) -> None:
        self._error = error
        if not self._worker.stop(TIMEOUT):
            notify(f"close() gave up after {TIMEOUT:.0f} s: {self._root} is not answering.")

    def _round(self, queued: list[Pending], urgent: bool) -> None:
        records: list[Record] = []
        for pending in queued:
            try:
                records.extend(pending())
            except Exception as error:
                self.gaps.report("some measurements", describe(error))
        # The manifest goes first: after a kill, no stored step may lie beyond its last step.
        if records or urgent or time.time() - self._manifest.heartbeat >= HEARTBEAT:
            self._guard(self._beat)
        self._store(records)
        self._publish(self._diagnosis.observe(records))
        if urgent:
            self._files.sync()

    def _finish(self) -> None:
        self._publish(self._diagnosis.finish())
        self._manifest.status = "failed" if self._error else "finished"
        if self._error:
            self._manifest.error = text(describe(self._error))[:_MAX_ERROR]
            lines = traceback.format_exception(self._error)
            self._manifest.traceback = text("".join(lines))[-_MAX_TRACEBACK:]
            self._error = None  # its frames hold the job's tensors
        if not (self._files.unwritten or self._has_dropped):
            self.gaps.withdraw(_ALL)  # the disk came back in time
        if self._files.unwritten:
            self._manifest.traceback = None  # the little room that is left is for the gaps
        self._guard(self._beat)
        self._files.close()

    def _beat(self) -> None:
        self._manifest.heartbeat = time.time()
        self._manifest.last_step = self.clock.last_step
        self._manifest.own_counters = sorted(self.clock.own_counters.copy())
        self._manifest.gaps = self.gaps.all()
        self._files.write_manifest(self._manifest)

    def _store(self, records: Sequence[Record | Finding]) -> None:
        if self._files.unwritten >= MAX_UNWRITTEN:
            self._has_dropped |= bool(records)
        elif records:
            self._guard(lambda: self._files.add(records))
        self._guard(self._files.write)

    def _publish(self, findings: list[Finding]) -> None:
        if findings := [finding for finding in findings if finding.rule != NOT_MEASURED]:
            self._store(findings)
            for finding in findings:
                notify(finding)

    def _rule_failed(self, rule: str, why: str) -> None:
        self.gaps.report(f"the findings of {rule}", why)

    def _guard(self, action: Callable[[], None]) -> None:
        try:
            action()
        except OSError as error:
            self.gaps.report(_ALL, f"writing to {self._root} failed: {reason(error)}")
        except Exception as error:
            self.gaps.report("some records", describe(error))
