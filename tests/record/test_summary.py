import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stepscope.record.summary import summarize
from stepscope.records import BINS

RNG = np.random.default_rng(0)


@given(arrays(np.float32, st.integers(0, 40), elements=st.floats(width=32)))
def test_any_values_agree_with_numpy(values):
    summary = summarize(values)
    finite = values[np.isfinite(values)].astype(np.float64)
    counts = (values.size, np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum())
    assert summary[:4] == counts
    assert sum(summary.histogram) == finite.size
    if finite.size:
        tolerance = 1e-5 * np.ptp(finite)
        assert (summary.low, summary.high) == (finite.min(), finite.max())
        assert summary.mean == pytest.approx(finite.mean(), abs=tolerance)
        assert summary.std == pytest.approx(finite.std(), abs=tolerance + 1e-9 * abs(finite.mean()))
    else:
        assert math.isnan(summary.mean)


@pytest.mark.parametrize(
    "values",
    [
        RNG.normal(size=300_001),
        1 + 1e-4 * RNG.normal(size=300_000),
        1e28 * RNG.normal(size=70_000),
        1e-36 * RNG.normal(size=70_000),
        np.append(-1e4, RNG.normal(size=300_000)),
    ],
    ids=["normal", "offset", "huge", "tiny", "outlier"],
)
def test_large_arrays_keep_their_precision(values):
    exact = values.astype(np.float32).astype(np.float64)
    summary = summarize(values.astype(np.float32))
    assert summary.std == pytest.approx(exact.std(), rel=1e-4, abs=0)
    assert summary.mean == pytest.approx(exact.mean(), rel=0, abs=1e-4 * exact.std())
    assert np.abs(summary.histogram - np.histogram(exact, BINS)[0]).sum() <= exact.size / 1000


def test_a_job_that_makes_numpy_raise_is_not_raised_into():
    with np.errstate(all="raise"):
        assert summarize(np.float32([1e-44, 3e38, -3e38, np.nan])).nans == 1
