import json
import math
import re
import subprocess
import sys
from urllib.request import urlopen

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import stepscope
from tests.helpers import log_all, mlp, points, train, wait_until


def tensorboard_reads(path):
    return EventAccumulator(str(path), {"scalars": 0, "histograms": 0}).Reload()


def test_tensorboards_reader_sees_the_same_scalars(tmp_path):
    values, tag = [0.0, 0.1, -3e38, math.inf, 1e-50], "train/损失 [a]"
    log_all(tmp_path, values, tag)
    theirs = [(event.step, event.value) for event in tensorboard_reads(tmp_path).Scalars(tag)]
    assert theirs == points(tmp_path, tag) == list(enumerate(np.float32(values)))


def test_tensorboards_reader_sees_true_histograms(tmp_path):
    model = mlp()
    train(tmp_path, model, 2)
    reader = tensorboard_reads(tmp_path)
    assert {"gradients/0.bias", "outputs/1"} < set(reader.Tags()["histograms"])
    shown = reader.Histograms("weights/2.weight")[-1].histogram_value
    weights = model[2].weight.detach().double().numpy()
    counts, edges = np.histogram(weights, 64)
    assert (shown.bucket, shown.num) == (counts.tolist(), weights.size)
    assert [shown.min, *shown.bucket_limit] == pytest.approx(edges)
    assert shown.sum_squares == pytest.approx(np.square(weights).sum(), rel=1e-5)


def test_tensorboards_reader_follows_a_restart(tmp_path):
    log_all(tmp_path, [1, 2, 3, 4])
    log_all(tmp_path, [30], step=2)
    assert [event.value for event in tensorboard_reads(tmp_path).Scalars("loss")] == [1, 2, 30]


@pytest.mark.parametrize("new_style", [False, True])
def test_we_read_what_torch_writes(tmp_path, new_style):
    with SummaryWriter(tmp_path) as writer:
        writer.add_text("note", "not a scalar")
        for step in range(3):
            writer.add_scalar("loss", step / 2, step, new_style=new_style)
    assert points(tmp_path) == [(0, 0), (1, 0.5), (2, 1)]
    assert stepscope.load(tmp_path).status == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize("fast", ["true", "false"])
def test_stock_tensorboard_serves_scalars_and_histograms(tmp_path, fast):
    train(tmp_path / "a", mlp(), 7)
    options = [f"--logdir={tmp_path}", "--host=127.0.0.1", "--port=0", f"--load_fast={fast}"]
    command = [sys.executable, "-m", "tensorboard.main", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(m[0] for line in process.stderr if (m := re.search(r"http://127\S+", line)))

            def get(path):
                with urlopen(f"{url}data/plugin/{path}") as reply:
                    return json.load(reply)

            wait_until(lambda: "loss" in get("scalars/tags").get("a", ()))
            wait_until(lambda: len(get("scalars/scalars?run=a&tag=loss")) == 7)
            shown = get("scalars/scalars?run=a&tag=loss")
            assert [step for _, step, _ in shown] == list(range(7))
            assert [v for *_, v in shown] == pytest.approx([v for _, v in points(tmp_path / "a")])
            histograms = get("histograms/histograms?run=a&tag=weights/0.weight")
            assert [(s, sum(b[2] for b in bins)) for _, s, bins in histograms] == [
                (step, pytest.approx(128)) for step in (0, 1, 5)
            ]
        finally:
            process.kill()  # it does not always obey SIGTERM
