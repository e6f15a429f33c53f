import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepscope.errors import FormatError
from stepscope.formats import arrow, framing, tables
from stepscope.formats.phases import PhaseBlock
from stepscope.records import Finding, NonFinite, Parameter, TensorStats, Update

STEPS, NUMBERS, TEXT = st.integers(0, 2**62), st.floats(allow_nan=False), st.text(max_size=8)
FINDINGS = st.deferred(
    lambda: st.builds(
        Finding,
        rule=TEXT,
        message=TEXT,
        step=st.none() | STEPS,
        layer=st.none() | TEXT,
        evidence=st.none() | st.dictionaries(TEXT, st.integers() | TEXT, max_size=2),
        caused_by=st.none() | st.none() | FINDINGS,
    )
)
SIGHTINGS = st.builds(NonFinite, step=STEPS, wall_time=NUMBERS, mask_like=st.booleans())
STATS = st.builds(
    TensorStats,
    **dict.fromkeys(["step", "count", "nan_count", "inf_count"], STEPS),
    **dict.fromkeys(["wall_time", "mean", "std", "min", "max", "zero_share"], NUMBERS),
    histogram=st.lists(STEPS, max_size=4).map(tuple),
    update_ratio=st.none() | NUMBERS,
)


def payloads(records):
    data = tables.encode(records)
    return [data[start:end] for start, end in framing.scan(data).payloads]


def update(step, outcome="applied"):
    parameters = (Parameter("a.weight", "a"), Parameter("a.bias", "a"), Parameter("scale", ""))
    norms = np.array([step, np.nan, np.inf], np.float32)
    return Update(step, step + 0.5, parameters, norms, norms * 2, np.uint8([1, 2, 3]), outcome, 4)


@given(
    st.one_of([st.lists(each, min_size=1, max_size=10) for each in (FINDINGS, SIGHTINGS, STATS)])
)
def test_rows_come_back_as_written(rows):
    (payload,) = payloads(rows)
    assert tables.decode(payload) == rows


def test_updates_come_back_as_written():
    written = [update(3), update(4, "skipped")]
    (block,) = tables.decode(*payloads(written))
    for before, after in zip(written, block, strict=True):
        for name in Update.__slots__:
            np.testing.assert_array_equal(getattr(after, name), getattr(before, name))


def test_plain_pyarrow_reads_a_batch_as_a_tidy_table():
    table = pa.ipc.open_stream(*payloads([update(3), update(4)])).read_all()
    assert table.to_pylist()[3] == {
        "step": 4,
        "wall_time": 4.5,
        "outcome": "applied",
        "backward_passes": 4,
        "tag": "a.weight",
        "layer": "a",
        "weight_norm": 4,
        "gradient_norm": 8,
        "flags": 1,
    }


def test_an_outcome_from_a_later_release_is_unknown():
    batch = arrow.decode(*payloads([update(3)]))
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns["outcome"] = arrow.dictionary(np.zeros(3, np.int32), ["new"])
    (block,) = tables.decode(arrow.encode(columns, {"table": "updates"}))
    assert [(each.step, each.outcome) for each in block] == [(3, "unknown")]


@pytest.mark.parametrize("rows", [[True, False, True], [2, 0], [False] * 3])
def test_steps_keep_their_own_phases_when_some_are_taken(rows):
    steps, marks, counts = np.arange(3), np.ones(3, bool), np.int32([2, 1, 3])
    codes, seconds = np.uint8([0, 1, 2, 0, 9, 3]), np.float32([1, 2, 4, 8, 16, 32])
    block = PhaseBlock(steps, steps + 0.5, marks, marks, counts, codes, seconds)
    (twice,) = tables.decode(*payloads([PhaseBlock.join([block, block])]))
    assert list(twice) == 2 * list(block)
    assert list(block.take(np.array(rows))) == [list(block)[row] for row in steps[rows]]


def test_a_table_from_a_later_release_is_passed_over():
    payload = arrow.encode({"x": arrow.numbers(np.ones(2))}, {"table": "new"})
    assert (tables.identify(payload)[0], tables.decode(payload)) == (None, [])


@pytest.mark.parametrize("payload", [b"", b"not arrow", payloads([update(1)])[0][:200]])
def test_anything_else_is_a_format_error(payload):
    with pytest.raises(FormatError):
        tables.decode(payload)
