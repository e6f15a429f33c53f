"""Goodput and throughput, of runs whose every second is known."""

import json
import math
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import stepscope
from stepscope.charts.cost import FIGURES, Cost
from stepscope.formats import layout, tables
from stepscope.read.source import Source
from stepscope.records import Conditions, Parameter, Span, Startup, Update, Workload
from stepscope.schema.peaks import peak_of
from stepscope.schema.phases import BACKWARD, DATA, EVALUATION, FORWARD, OTHER, WAITING, phases_of
from tests.helpers import edit_manifest, log_all, script_command, wait_until
from tests.wide_runs import writer_files, writer_name

ORIGIN = 1.7e9
STEP = {DATA: 1, FORWARD: 2, BACKWARD: 4, OTHER: 0.5}
H100 = "NVIDIA H100 80GB HBM3"


def workload(step, samples=8, *, flops=989e12, device=H100, split="data"):
    fields = samples, 100 * samples, flops, "bfloat16", "", device, 1, split, math.nan, True
    return Workload(step, ORIGIN + step, *fields)


def attempt(folder, number, began, steps, *, extra=None, rows=(), tail=0, rank=0, of=1, **fields):
    """A process that starts up for 20 s, and whose first step takes 10 s more. Returns its end."""
    parts = [STEP | {FORWARD: 12} if step == steps[0] else STEP for step in steps]
    parts = [each | (extra or {}).get(step, {}) for step, each in zip(steps, parts, strict=True)]
    ends = ORIGIN + began + 20 + np.cumsum([sum(each.values()) for each in parts])
    phases = phases_of(
        step=steps,
        wall_time=ends,
        data_is_inferred=[False] * len(steps),
        is_steady=[step > steps[0] for step in steps],
        counts=[*map(len, parts)],
        codes=[code for each in parts for code in each],
        seconds=[seconds for each in parts for seconds in each.values()],
    )
    startup = Startup(steps[0], ends[0], ends[0] - ORIGIN - began)
    fields = {"status": "finished", "first_step": steps[0], "last_step": steps[-1]} | fields
    files = writer_files(
        number, rank, of, at=ends[-1] + tail, started=ORIGIN + began + 15, **fields
    )
    data = tables.encode([phases, startup, *rows])
    for path, content in (files | {layout.tables_path(writer_name(number, rank), 0): data}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return ends[-1] + tail - ORIGIN


def nonzero(seconds):
    return {part: round(each, 3) for part, each in seconds.items() if abs(each) > 1e-4}


def test_the_step_in_which_a_job_hung_and_failed_was_of_no_use(tmp_path):
    last = Update(9, ORIGIN + 700, (Parameter("w", ""),), [1], [1], [3], "unfinished")
    attempt(tmp_path, 0, 0, range(10), extra={9: {BACKWARD: 600}}, rows=[last], status="failed")
    seconds = stepscope.load(tmp_path).goodput().seconds
    assert (seconds["useful"], seconds["stalled"]) == pytest.approx((9 * 6, 603.5))


def test_every_second_of_a_restarted_run_is_in_one_part(tmp_path):
    saving = Span(3, ORIGIN + 60, "checkpoint", ORIGIN + 55, 5)
    extra = {2: {EVALUATION: 3}, 3: {OTHER: 5.5}}
    died = attempt(tmp_path, 0, 0, range(10), extra=extra, rows=[saving], tail=600, status="failed")
    ended = attempt(tmp_path, 1, died + 1000, range(6, 20), tail=2)
    its = stepscope.load(tmp_path).goodput()
    assert nonzero(its.seconds) == {
        "useful": 20 * 6,
        "startup": 2 * 30,
        "data": 20,
        "evaluation": 3,
        "checkpoints": 5,
        "other": 20 * 0.5 + 2,
        "redone": 4 * 7.5,
        "stalled": 600,
        "down": 1000,
    }
    assert (its.wall_seconds, its.steps_redone) == (pytest.approx(ended), 4)
    assert its.share == pytest.approx(120 / ended)


def test_waiting_for_a_late_rank_is_not_useful(tmp_path):
    extra = {step: {BACKWARD + WAITING: 5} for step in range(10)}
    ended = attempt(tmp_path, 0, 0, range(10), extra=extra, of=2)
    seconds = stepscope.load(tmp_path).goodput().seconds
    assert (seconds["useful"], seconds["ranks"]) == pytest.approx((10 * 6, 10 * 5))
    assert sum(seconds.values()) == pytest.approx(ended)


def test_attempts_that_overlap_count_their_time_once(tmp_path):
    ended = attempt(tmp_path, 0, 0, range(10))
    last = attempt(tmp_path, 1, ended - 40, range(10, 20))
    its = stepscope.load(tmp_path).goodput()
    assert (sum(its.seconds.values()), min(its.seconds.values())) == (pytest.approx(last), 0)


def test_an_evaluation_long_after_training_is_no_time_down(tmp_path):
    ended = attempt(tmp_path, 0, 0, range(10))
    log_all(tmp_path, [0.9], "accuracy", resume=True)
    assert stepscope.load(tmp_path).goodput().wall_seconds == pytest.approx(ended)


def test_steps_that_were_not_timed_are_not_called_useful(tmp_path):
    log_all(tmp_path, range(5), profile=False)
    edit_manifest(tmp_path, started=ORIGIN, heartbeat=ORIGIN + 9)
    run = stepscope.load(tmp_path)
    assert (run.goodput().share, nonzero(run.goodput().seconds)) == (None, {"untimed": 9})
    assert run.throughput().samples_per_second is None


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_runs_of_earlier_releases_have_a_goodput_and_no_rates(version):
    run = stepscope.load(Path(__file__).parents[1] / "released" / version / "restarted")
    its, spans = run.goodput(), [run.spans(history=it).seconds.sum() for it in ("all", "latest")]
    assert sum(its.seconds.values()) == pytest.approx(its.wall_seconds)
    assert min(its.seconds[part] for part in ("useful", "startup", "down")) > 0
    assert its.seconds["redone"] == pytest.approx(spans[0] - spans[1], abs=1e-3)
    assert "were not recorded" in run.throughput().notes[0]


def test_ranks_add_up_without_evaluation_and_what_was_redone(tmp_path):
    for rank in range(3):
        rows = [workload(0), workload(8, 1000)]
        died = attempt(tmp_path, 0, 0, range(10), rows=rows, rank=rank, of=3, status="failed")
        rows, extra = [workload(6), workload(9, 8 + rank)], {7: {EVALUATION: 50}}
        attempt(tmp_path, 1, died, range(6, 12), rows=rows, extra=extra, rank=rank, of=3)
    its = stepscope.load(tmp_path).throughput()
    assert its.steps.samples.tolist() == [24] * 9 + [27] * 3
    assert its.samples_per_second == pytest.approx((7 * 24 + 3 * 27) / (10 * 7.5))
    assert its.tokens_per_second == pytest.approx(100 * its.samples_per_second)
    assert (its.mfu, its.flops_per_step, its.notes) == (pytest.approx(1 / 7.5), 3 * 989e12, ())


def test_goodput_reads_only_the_lowest_rank(tmp_path, monkeypatch):
    for rank in range(3):
        ended = attempt(tmp_path, 0, 0, range(10), rank=rank, of=3)
    run, read = stepscope.load(tmp_path), set()
    monkeypatch.setattr(Source, "catch_up", lambda self, kind: read.add(self.rank))
    assert (run.goodput().wall_seconds, read) == (pytest.approx(ended), {0})


@pytest.mark.parametrize(
    ("split", "norms", "samples", "note"),
    [
        ("model", [1, 1], None, "split over ranks"),
        ("unknown", [1, 2], None, "gradients differ"),
        ("data", [1], None, "1 writers recorded for the job's 2 ranks"),
        ("unknown", [1, 1], 16 / 7.5, ""),
    ],
)
def test_ranks_are_added_up_only_if_each_has_its_own_samples(tmp_path, split, norms, samples, note):
    for rank, norm in enumerate(norms):
        conditions = Conditions(0, ORIGIN, 0.1, norm, math.nan, False, False, rank)
        attempt(
            tmp_path, 0, 0, range(4), rows=[workload(0, split=split), conditions], rank=rank, of=2
        )
    its = stepscope.load(tmp_path).throughput()
    assert (its.samples_per_second, its.mfu is None) == (pytest.approx(samples), not samples)
    assert note in "".join(its.notes)


def test_only_a_device_that_is_known_by_its_whole_name_has_a_peak():
    known = {H100: 989, "NVIDIA H100 PCIe": 756, "NVIDIA H100 NVL": 835, "NVIDIA H200": 989}
    known |= {"NVIDIA A100-SXM4-80GB": 312, "NVIDIA A100 80GB PCIe": 312, "NVIDIA L40S": 362}
    assert {name: peak_of(name, "bfloat16") / 1e12 for name in known} == known
    others = ["NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA L40", "NVIDIA H20", "Tesla T4", "cpu"]
    assert {peak_of(name, "bfloat16") for name in others} == {peak_of(H100, "float64")} == {None}


def test_a_utilisation_of_over_100_percent_is_left_out(tmp_path):
    attempt(tmp_path, 0, 0, range(4), rows=[workload(0, flops=15 * 989e12)])
    its = stepscope.load(tmp_path).throughput()
    assert (its.mfu, "comes to 200%" in its.notes[0]) == (None, True)


def test_the_tiles_and_figures_show_those_numbers(tmp_path):
    died = attempt(tmp_path, 0, 0, range(10), rows=[workload(0, 150)], status="failed")
    attempt(tmp_path, 1, died + 40, range(6, 20), rows=[workload(6, 150)])
    run = stepscope.load(tmp_path)
    cost = Cost(run.goodput(), run.throughput())
    assert {tile.label: tile.value for tile in cost.tiles()} == {
        "Wall time": "4.7 min",
        "Goodput": "43%",
        "Samples a second": "20",
        "Tokens a second": "2 k",
        "Model FLOPs": "132 TFLOP/s",
        "FLOPs utilisation": "13.3%",
    }
    assert ("Steps redone (4)", "30 s", "10.7%") in cost.rows()
    bars, line = (json.loads(json.dumps(it(cost), allow_nan=False)) for it in FIGURES.values())
    assert bars["layout"]["xaxis"]["title"]["text"] == "s of wall time"
    assert {bar["name"]: bar["x"] for bar in bars["data"]}["down"] == pytest.approx([40, 0, 40])
    assert line["data"][0]["y"][1:6] == [2000] * 5


JOB = """
    import sys, time, torch, stepscope

    folder, first, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    def slept(what, seconds):
        began = time.time()
        time.sleep(seconds)
        print(what, time.time() - began, flush=True)

    class Slow(torch.nn.Linear):
        def forward(self, x):
            slept(f"forward:{step}", 0.1)
            return super().forward(x)

    def batch(rows):
        slept(f"data:{rows[0]}", 0.05)
        return torch.ones(4, 2)

    model = Slow(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(range(first, last), collate_fn=batch)
    with stepscope.start(folder, step=first) as recorder:
        recorder.watch(model, optimizer)
        print("ready", time.time(), flush=True)
        for step, x in enumerate(loader, first):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        recorder.flush()
        print("done", time.time(), flush=True)
        sys.stdin.read()
"""


@pytest.mark.slow
def test_a_job_that_is_killed_and_resumed(tmp_path):
    pytest.importorskip("torch")

    def launch(first, last, is_killed):
        said, command = {"began": time.time()}, script_command(JOB, tmp_path, first, last)
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as process:
            while "done" not in said:
                what, seconds = process.stdout.readline().split()
                said[what] = float(seconds)
            if is_killed:
                process.kill()
        return said | {"ended": time.time()}

    def slept(said, what, steps):
        return sum(said[f"{what}:{step}"] for step in steps)

    killed = launch(0, 12, is_killed=True)
    wait_until(lambda: stepscope.load(tmp_path).status == "lost")
    time.sleep(2)
    resumed = launch(6, 18, is_killed=False)

    run = stepscope.load(tmp_path)
    its, seconds = run.goodput(), run.goodput().seconds
    assert (its.steps_redone, sum(seconds.values())) == (6, pytest.approx(its.wall_seconds))
    # A busy machine can only add to a part. So each has its sleeps, and all fit in the wall time.
    # A first step keeps only a usual step's time, and a process's birth is known to a second.
    stood = [(killed, range(1, 6)), (resumed, range(7, 18))]
    least = {
        "useful": sum(slept(said, "forward", steps) for said, steps in stood),
        "data": sum(slept(said, "data", steps) for said, steps in stood),
        "redone": sum(slept(killed, what, range(6, 12)) for what in ("forward", "data")),
        "startup": sum(said["ready"] - said["began"] - 1 for said in (killed, resumed)),
        "down": resumed["began"] - killed["ended"] - 1,
    }
    assert {part: each for part, each in least.items() if seconds[part] < each - 0.01} == {}
    assert its.wall_seconds < resumed["ended"] - killed["began"] + 1
    assert run.throughput().steps.samples.tolist() == [4] * 18
