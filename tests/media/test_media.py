import io
import math
import wave

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import stepscope
from stepscope import media
from tests import tensorboard_view
from tests.helpers import not_measured

AWKWARD = {
    "all NaN": (np.full(3, math.nan), 0, 3, 0),
    "mixed": (np.array([1, math.nan, math.inf, -math.inf]), 1, 1, 2),
    "huge": (np.array([-1e28, 0, 1e28], np.float32), 3, 0, 0),
    "huge and constant": (np.full(3, 1e28), 3, 0, 0),
    "the largest": (np.array([-1.7e308, 1.7e308]), 2, 0, 0),
    "bfloat16": (torch.tensor([1e30, 1], dtype=torch.bfloat16), 2, 0, 0),
    "empty": (torch.empty(0, 3), 0, 0, 0),
    "needs a gradient": (torch.ones(3, requires_grad=True), 3, 0, 0),
    "sparse": (torch.eye(2).to_sparse(), 4, 0, 0),
    "booleans": (torch.tensor([True, False]), 2, 0, 0),
}


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:tensorboard")
@pytest.mark.parametrize("bins", ["tensorflow", "auto", 10])
@pytest.mark.parametrize("name", AWKWARD)
def test_a_histogram_takes_any_values(tmp_path, capsys, name, bins):
    """User reports 22, 23 and 24."""
    values, finite, nans, infinities = AWKWARD[name]
    with stepscope.SummaryWriter(tmp_path) as writer:
        writer.add_histogram("a", values, bins=bins)
    data = stepscope.load(tmp_path).media("a")[0].load()
    assert (sum(data.counts), data.nan_count, data.inf_count) == (finite, nans, infinities)
    assert ("are NaN" in capsys.readouterr().err) == bool(nans)
    ((_, _, shown),) = tensorboard_view.view(tmp_path)["histograms"][".", "a"]
    assert shown[:, 2].sum() == finite


@given(arrays.arrays(st.sampled_from(["f2", "f4", "f8"]), st.integers(1, 50)))
def test_each_value_is_in_the_bucket_that_numpy_puts_it_in(values):
    data, finite = media.Histogram(values)._encode(), values[np.isfinite(values)].astype(float)
    assert (data.num, data.nan_count) == (len(finite), np.isnan(values).sum())
    if len(finite):
        assert (data.min, data.max) == (finite.min(), finite.max())
        assert data.counts == (0, *np.histogram(finite, data.limits)[0])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_floats_at_and_around_each_edge_are_in_the_right_buckets(dtype):
    edges = media.Histogram([-1e21, 1e21])._encode().limits[1:-1]
    near = np.array([*edges, -0.0], dtype)
    values = np.concatenate([near, np.nextafter(near, 1e30), np.nextafter(near, -1e30)])
    data = media.Histogram(values)._encode()
    assert (len(edges), data.counts[1:]) == (1549, tuple(np.histogram(values, data.limits)[0]))


def test_a_histogram_of_many_chunks_has_numpys_moments():
    values = np.random.default_rng(0).normal(1, 2, 300_000).astype(np.float32)
    data, wide = media.Histogram(values)._encode(), values.astype(float)
    assert data.counts[1:] == tuple(np.histogram(wide, data.limits)[0])
    assert (data.sum, data.sum_squares) == pytest.approx((wide.sum(), np.square(wide).sum()))


def test_log_takes_each_kind_as_it_is_at_the_call(tmp_path):
    pixels = torch.zeros(3, 2, 4)
    with stepscope.start(tmp_path, step=7) as recorder:
        recorder.log(
            {
                "loss": 1,
                "histogram": media.Histogram(pixels),
                "image": media.Image(pixels),
                "pillow": media.Image(Image.new("L", (4, 2))),
                "audio": media.Audio([0, 1, -5], 8000),
                "text": media.Text("héllo"),
                "curve": media.PrCurve([0, 1], [0.1, 0.9], 3),
                "bad": media.Image(pixels, "HW"),
            }
        )
        pixels += 1
    stored = stepscope.load(tmp_path).media()
    assert {item.step for item in stored} == {7}
    histogram, image, pillow, audio, text, curve = (item.load() for item in stored)
    assert (histogram.max, image, text, curve.recall) == (0, pillow, "héllo", (1, 1, 0))
    assert not np.asarray(Image.open(io.BytesIO(*image.images))).any()
    with wave.open(io.BytesIO(*audio.clips)) as sound:
        assert np.frombuffer(sound.readframes(9), "<i2").tolist() == [0, 32767, -32767]
    assert "is not in the format 'HW'" in not_measured(tmp_path)
    assert {"images", "audio", "text", "pr_curves"} < set(tensorboard_view.view(tmp_path))


def test_a_restart_supersedes_media_too(tmp_path):
    for first, texts in (0, "abc"), (1, "x"):
        with stepscope.start(tmp_path, step=first) as recorder:
            for text in texts:
                recorder.log({"notes": media.Text(text)})
    run = stepscope.load(tmp_path)
    assert [item.load() for item in run.media()] == ["a", "x"]
    assert len(run.media(history="all")) == 4
