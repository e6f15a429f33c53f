"""What every figure shares."""

import html
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding

Figure: TypeAlias = dict[str, Any]

ALARM = "#e5484d"
NEUTRAL = "#8b8d98"
SEVERITY_COLOURS = {"critical": ALARM, "warning": "#e2a336"}
# No red, which is kept for what has gone wrong. Each reads on both light and dark.
RUN_COLOURS = (
    "#3e7bfa", "#12a594", "#a56eff", "#d9730d", "#d6409f",
    "#5bb318", "#00a2c7", "#a18072", "#6e6ade", "#8b8d98",
    "#c9a400", "#7fb2ff", "#0d8060", "#f08bc3", "#8e4ec6",
    "#9aa84a", "#f5a86b", "#4f7c9b", "#55cbb0", "#ad5f2a",
)  # fmt: skip


def label(text: str) -> str:
    """Plotly reads labels as HTML, and a user's text must stay text."""
    return html.escape(text, quote=False)


def numbers(values: NDArray[np.floating[Any]]) -> list[Any]:
    """Values for strict JSON, in which a non-finite one is a gap."""
    finite = np.isfinite(values)
    listed: list[Any] = (values if finite.all() else np.where(finite, values, None)).tolist()  # type: ignore[call-overload]
    return listed


def translucent(colour: str, opacity: float) -> str:
    """A colour of the form ``#rrggbb``, with the page showing through it."""
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},{opacity})"


def upright(x: float, colour: str, dash: str = "dot") -> dict[str, Any]:
    """A line from the bottom of a chart to its top."""
    line = {"color": colour, "width": 1, "dash": dash}
    return {"type": "line", "yref": "paper", "x0": x, "x1": x, "y0": 0, "y1": 1, "line": line}


def finding_lines(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """A dotted line at the step of each warning or worse."""
    return [
        upright(finding.step, SEVERITY_COLOURS[finding.severity])
        for finding in findings
        if finding.step is not None and finding.severity in SEVERITY_COLOURS
    ]
