"""Real logdirs from other writers give what TensorBoard's reader gives."""

import numpy as np
import pytest

import stepscope
from stepscope.formats import scanning
from stepscope.formats.summaries import KINDS
from tests import tensorboard_view
from tests.conftest import SHARED_DATA

NAMES = sorted(path.name for path in SHARED_DATA.glob("events/*/")) or ["absent"]


@pytest.fixture(params=NAMES)
def logdir(request, shared_data):
    return shared_data / "events" / request.param


@pytest.mark.parametrize("compiled", [True, False])
def test_scalars(logdir, monkeypatch, compiled):
    if not compiled:
        monkeypatch.setattr(scanning, "scan_in_c", None)
    frame = stepscope.read_scalars(logdir, history="all")
    ours = {
        key: sorted(zip(rows["step"], rows["wall_time"], rows["value"], strict=True))
        for key, rows in frame.groupby(["run", "tag"], observed=True)
    }
    theirs = tensorboard_view.view(logdir)["scalars"]
    np.testing.assert_equal(ours, {key: sorted(rows) for key, rows in theirs.items()})


def test_media(logdir):
    view = tensorboard_view.view(logdir)
    runs = tensorboard_view.multiplexer(logdir).Runs()
    ours = {}
    for run in runs:
        for item in stepscope.load(logdir / run).media(history="all"):
            ours.setdefault((item.kind, run, item.tag), []).append(item)
    theirs = {(KINDS[p], *key): rows for p in KINDS for key, rows in view[p].items()}
    assert ours.keys() == theirs.keys()
    for key, items in ours.items():
        for item, (step, wall_time, tensor) in zip(items, theirs[key], strict=True):
            assert (item.step, item.wall_time) == (step, wall_time)
            assert_same(item.kind, item.load(), tensor)


def assert_same(kind, data, tensor):
    if kind == "image":
        assert [data.width, data.height, *data.images] == [*map(int, tensor[:2]), *tensor[2:]]
    elif kind == "pr_curve":
        np.testing.assert_array_equal(data, tensor)
    else:
        assert kind == "histogram"
        # TensorBoard drops the empty buckets at either end, and clips the outer edges to the data.
        full = [pair for pair in zip(data.limits, data.counts, strict=True) if pair[1]]
        shown = tensor[tensor[:, 2] > 0]
        assert [count for _, count in full] == shown[:, 2].tolist()
        assert [limit for limit, _ in full[:-1]] == pytest.approx(shown[:-1, 1])
        assert (data.min, data.max) == pytest.approx((tensor[0, 0], tensor[-1, 1]))


def test_hyperparameters(logdir):
    runs, theirs = tensorboard_view.multiplexer(logdir).Runs(), tensorboard_view.hparams(logdir)
    ours = {run: stepscope.load(logdir / run).config for run in runs}
    assert ours == {run: theirs.get(run, {}) for run in runs}
