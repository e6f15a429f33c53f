"""Times, sizes and names as a person would write them."""

import re

_TIMES = (("h", 7200, 3600), ("min", 120, 60), ("s", 1, 1), ("ms", 1e-4, 1e-3), ("µs", 0, 1e-6))
_SIZES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 0))


def duration(seconds: float) -> str:
    unit, _, size = next(each for each in _TIMES if abs(seconds) >= each[1])
    return f"{_rounded(seconds / size)} {unit}"


def size(count: float) -> str:
    unit, scale = next(each for each in _SIZES if abs(count) >= each[1])
    return f"{_rounded(count / (scale or 1e3))} {unit}"


def stake(lost: float, whole: float) -> str:
    """Such as ``12 s of 40 s (30%)``."""
    return f"{duration(lost)} of {duration(whole)} ({lost / whole:.0%})"


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 10 else f"{number:.2g}"
