"""What every figure shares."""

import html
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding

Figure: TypeAlias = dict[str, Any]

ALARM = "#e5484d"
SEVERITY_COLOURS = {"critical": ALARM, "warning": "#e2a336"}
# No red, which is kept for what has gone wrong. Each reads on both light and dark.
RUN_COLOURS = (
    "#3e7bfa", "#12a594", "#a56eff", "#d9730d", "#d6409f",
    "#5bb318", "#00a2c7", "#a18072", "#6e6ade", "#8b8d98",
)  # fmt: skip


def label(text: str) -> str:
    """Plotly reads labels as HTML, and a user's text must stay text."""
    return html.escape(text, quote=False)


def numbers(values: NDArray[np.floating[Any]]) -> list[Any]:
    """Values for strict JSON, in which a non-finite one is a gap."""
    listed: list[Any] = np.where(np.isfinite(values), values.astype(object), None).tolist()  # type: ignore[call-overload]
    return listed


def finding_lines(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """A dotted line at the step of each warning or worse."""
    return [
        {
            "type": "line",
            "yref": "paper",
            "x0": finding.step,
            "x1": finding.step,
            "y0": 0,
            "y1": 1,
            "line": {"color": SEVERITY_COLOURS[finding.severity], "width": 1, "dash": "dot"},
        }
        for finding in findings
        if finding.step is not None and finding.severity in SEVERITY_COLOURS
    ]
