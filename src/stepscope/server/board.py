"""What the dashboard shows of a logdir. Nothing is read unless someone is looking."""

import threading
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from stepscope.api.checking import diagnose
from stepscope.api.configuring import RuleSet
from stepscope.api.verdicts import Verdicts
from stepscope.charts.figure import RUN_COLOURS, Figure
from stepscope.charts.layers import gradient_heatmap
from stepscope.charts.scalars import Curve, scalar_figure
from stepscope.errors import NotFoundError, StepscopeError
from stepscope.formats.plain import plain
from stepscope.read.contents import RunContents
from stepscope.read.downsample import gradient_grid
from stepscope.read.logdir import Logdir
from stepscope.records import Finding
from stepscope.storage.parallel import in_parallel

_FRESH_FOR = 0.5
_REMOTE_FRESH_FOR = 3.0  # each listing is billed


class Board:
    def __init__(self, logdir: Logdir, rules: RuleSet) -> None:
        self._logdir, self._rules = logdir, rules
        self._lock = threading.Lock()
        self._fresh_for = _REMOTE_FRESH_FOR if "://" in logdir.uri else _FRESH_FOR
        self._listed = -self._fresh_for
        self._colours: dict[str, str] = {}
        self._verdicts = Verdicts(self._judge)

    def runs(self) -> dict[str, Any]:
        with self._lock:
            self._refresh()
            problems = [str(error) for error in self._logdir.unreadable.values()]
            described = in_parallel(self._describe_or_explain, self._logdir.runs.values())
            runs = [each for each in described if isinstance(each, dict)]
            problems += [each for each in described if isinstance(each, str)]
            return {"logdir": self._logdir.uri, "runs": runs, "problems": problems}

    def scalar_figure(self, names: Sequence[str], tag: str, width: int) -> Figure:
        with self._lock:
            self._refresh()
            runs = [self._run(name) for name in names]
            curves = [Curve(run.name, self._colours[run.name], run.series(tag)) for run in runs]
            findings = [f for run in runs for f in self._verdicts.of(run) if f.tag == tag]
        return scalar_figure([c for c in curves if len(c.series.steps)], findings, width)

    def gradient_figure(self, name: str, width: int) -> Figure | None:
        with self._lock:
            self._refresh()
            run = self._run(name)
            blocks, findings = list(chain.from_iterable(run.updates())), self._verdicts.of(run)
        grid = gradient_grid(blocks, width)
        return gradient_heatmap(grid, findings) if grid else None

    def _refresh(self) -> None:
        if time.monotonic() - self._listed >= self._fresh_for:
            self._logdir.refresh()
            self._listed = time.monotonic()
            for name in self._logdir.runs:
                self._colours.setdefault(name, RUN_COLOURS[len(self._colours) % len(RUN_COLOURS)])
            self._verdicts.keep_only(self._logdir.runs.values())

    def _run(self, name: str) -> RunContents:
        if name not in self._logdir.runs:
            raise NotFoundError(f"There is no run named {name!r} in {self._logdir.uri}.")
        return self._logdir.runs[name]

    def _judge(self, run: RunContents) -> list[Finding]:
        is_over = run.status != "running"
        return diagnose(run, self._rules, finish=is_over, replay=is_over)

    def _describe_or_explain(self, run: RunContents) -> dict[str, Any] | str:
        try:
            return self._describe(run)
        except StepscopeError as error:
            return str(error)

    def _describe(self, run: RunContents) -> dict[str, Any]:
        return {
            "name": run.name,
            "colour": self._colours[run.name],
            "revision": run.revision,
            "status": run.status,
            "error": run.latest and run.latest.error,
            "last_step": run.last_step,
            "config": plain(run.config),
            "tags": run.tags(),
            "findings": plain(self._verdicts.of(run)),
        }
