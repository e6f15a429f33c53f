"""Each argument and method of smdebug's page on the hook."""

import inspect
import json
import re
import time

import numpy as np
import pytest
import torch

import stepscope
from stepscope.compat.smdebug import exceptions
from stepscope.compat.smdebug.core.collection_manager import CollectionManager
from stepscope.compat.smdebug.core.hook import BaseHook
from stepscope.compat.smdebug.profiler.profiler_config_parser import ProfilerConfigParser
from tests.compat.smdebug.jobs import EVAL, GLOBAL, LOSS, TRAIN, Job, every, smd
from tests.helpers import points, run_script, wait_until

pytestmark = pytest.mark.slow

OPTIONS = (
    "export_tensorboard=False, tensorboard_dir=None, dry_run=False, reduction_config=None, "
    "save_config=None, include_regex=None, include_collections=None, save_all=False, "
    "include_workers='one'"
)
SIGNATURES = {
    "__init__": "collection_manager, default_include_collections, profiler_config_parser, "
    f"init_step=0, out_dir=None, {OPTIONS}",
    "create_from_json_file": "json_file_path=None",
    "has_default_hook_configuration": "default_saved_collections=['losses']",
    "has_default_configuration": "",
    "close": "",
    "log_outstanding_timeline_metrics": "",
    "should_save_tensor_or_collection": "tensor_name='', collection_name=''",
    "save_tensor": "tensor_name, tensor_value, collections_to_write='default'",
    "set_mode": "mode",
    "export_collections": "",
    "record_trace_events": "timestamp, training_phase='', op_name='', "
    "phase='X', duration=1, **kwargs",
    "save_scalar": "name, value, sm_metric=False, timestamp=None",
    "get_collection": "name, create=True",
    "get_collections": "",
    "add_collection": "collection",
}


def spelt(function):
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(str(p.replace(annotation=p.empty)) for p in parameters if p.name != "self")


def test_the_signatures_are_those_of_the_page():
    assert {name: spelt(getattr(BaseHook, name)) for name in SIGNATURES} == SIGNATURES
    assert spelt(smd.Hook) == f"out_dir=None, {OPTIONS}"


def test_the_base_hook_counts_from_init_step_as_names_repeat(tmp_path):
    hook = BaseHook(CollectionManager(), ["losses"], ProfilerConfigParser(), 100, tmp_path)
    assert hook.step == 100
    for value in 0.1, 0.2, 0.3:
        hook.save_scalar("a", value)
        hook.save_tensor("b", [value, 1])
    hook.close()
    trial = smd.create_trial(tmp_path)
    assert trial.tensor("scalar/a").values() == {100: [0.1], 101: [0.2], 102: [0.3]}
    assert trial.tensor("b").value(101).tolist() == [0.2, 1]


def test_by_default_the_loss_is_saved_every_500_steps_and_charted_at_each(tmp_path):
    job = Job(smd.Hook(tmp_path)).run(3)
    assert job.hook.save_config.get_save_config(TRAIN).save_interval == 500
    trial = job.trial()
    assert (trial.tensor_names(), trial.steps(), trial.modes()) == ([LOSS], [0], [])
    assert points(tmp_path, LOSS) == [(step, seen[LOSS]) for step, seen in enumerate(job.seen)]


def test_an_out_dir_is_needed_and_must_hold_no_finished_run(tmp_path):
    with pytest.raises(ValueError, match="needs an out_dir"):
        smd.Hook()
    Job(smd.Hook(tmp_path)).run(1).hook.close()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(exceptions.SMDebugError, match="already holds a finished run"):
        smd.Hook(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_remote_out_dir_is_written_and_read(bucket):
    job = Job(smd.Hook(f"{bucket.uri}/run", include_collections=["weights"])).run(1)
    weight = job.trial().tensor("Net_fc1.weight").value(0)
    np.testing.assert_array_equal(weight, job.seen[0]["Net_fc1.weight"])


@pytest.mark.parametrize("where", ["inside", "elsewhere", "sagemaker", "nowhere on sagemaker"])
def test_tensorboard_gets_scalars_and_histograms(tmp_path, monkeypatch, where):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = tmp_path / ("run/tensorboard" if where == "inside" else "board")
    options = {"tensorboard_dir": board} if where == "elsewhere" else {"export_tensorboard": True}
    if "sagemaker" in where:
        monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    if where == "sagemaker":
        (config := tmp_path / "board.json").write_text(json.dumps({"LocalPath": str(board)}))
        monkeypatch.setenv("TENSORBOARD_CONFIG_FILE_PATH", str(config))
    collections = ["weights", "biases"]
    hook = smd.Hook(
        tmp_path / "run", save_config=every(2), include_collections=collections, **options
    )
    hook.get_collection("weights").save_histogram = False
    job = Job(hook).run(3, TRAIN)
    hook.save_scalar("lr", 0.5, timestamp=1234.5)
    job.run(1, EVAL).hook.close()
    if where == "nowhere on sagemaker":
        assert not [*tmp_path.rglob("TRAIN")]
        return
    train, held_out = (EventAccumulator(str(board / mode)).Reload() for mode in ("TRAIN", "EVAL"))
    assert [(e.step, e.value) for e in train.Scalars(LOSS)] == [
        (s, job.seen[s][LOSS]) for s in (0, 2)
    ]
    assert [(e.wall_time, e.step, e.value) for e in train.Scalars("scalar/lr")] == [
        (1234.5, 2, 0.5)
    ]
    assert train.Tags()["histograms"] == ["biases/Net_fc1.bias", "biases/Net_fc2.bias"]
    assert [e.step for e in held_out.Scalars(LOSS)] == [3]


def test_a_dry_run_writes_nothing_and_says_what_it_would(tmp_path, capsys):
    hook = smd.Hook(tmp_path / "run", True, dry_run=True, include_collections=["gradients"])
    Job(hook).run(2)
    hook.save_scalar("lr", 1)
    hook.export_collections()
    hook.record_trace_events(timestamp=time.time())
    hook.close()
    assert [*tmp_path.iterdir()] == []
    assert "would save gradient/Net_fc1.bias, first at step 0" in capsys.readouterr().err


def test_include_regex_feeds_the_default_collection(tmp_path):
    trial = Job(smd.Hook(tmp_path, include_regex=["relu_output", "^Net_in"])).run(1).trial()
    assert trial.tensor_names(collection="default") == ["Net_input_0", "relu_output_0"]
    assert trial.tensor_names() == [LOSS, "Net_input_0", "relu_output_0"]


def test_save_all_saves_every_tensor_in_all(tmp_path):
    job = Job(smd.Hook(tmp_path, save_all=True)).run(1)
    trial = job.trial()
    layers = {f"{n}_{side}_0" for n in ("fc1", "relu", "fc2") for side in ("input", "output")}
    of_the_loss = {"CrossEntropyLoss_input_0", "CrossEntropyLoss_input_1"}
    assert set(trial.tensor_names(collection="all")) == {*job.seen[0], *layers, *of_the_loss}
    assert trial.tensor_names(collection="biases") == ["Net_fc1.bias", "Net_fc2.bias"]
    for name, value in job.seen[0].items():
        np.testing.assert_array_equal(trial.tensor(name).value(0), value, strict=True)


@pytest.mark.parametrize(
    ("named", "saved"),
    [
        (None, ["Net_fc1.bias", "Net_fc2.bias", "relu_output_0"]),
        (["weights", "wieghts"], ["Net_fc1.weight", "Net_fc2.weight"]),
    ],
)
def test_with_no_collections_named_those_set_up_in_code_are_saved(tmp_path, capsys, named, saved):
    hook = smd.Hook(tmp_path, include_collections=named)
    hook.get_collection("mine").include("relu_output")
    hook.get_collection("biases").save_config = every(7)
    hook.get_collection("gradients")
    assert Job(hook).run(1).trial().tensor_names() == [LOSS, *saved]
    assert ("no collection named 'wieghts'" in capsys.readouterr().err) == bool(named)


def test_a_collection_can_be_named_after_the_hook_is_made(tmp_path):
    hook = smd.Hook(tmp_path, include_collections=["gradients"])
    hook.include_collections.append("biases")
    assert Job(hook).run(1).trial().has_tensor("Net_fc1.bias")


def test_new_names_at_every_step_do_not_swell_the_run(tmp_path):
    hook = smd.Hook(tmp_path)
    for step in range(100):
        hook.save_scalar("step", step)
        hook.get_collection("mine").add_tensor_name(f"{step}" * 1000)
        hook.save_tensor(f"x{step}", 0, "mine")
    hook.close()
    assert sum(each.stat().st_size for each in tmp_path.glob("events.*")) < 2 << 20
    assert len(smd.create_trial(tmp_path).tensor_names(collection="mine")) == 100


def test_collections_are_got_made_and_added(tmp_path):
    hook = smd.Hook(tmp_path, save_config=every(2))
    with pytest.raises(KeyError, match="no collection named 'mine'"):
        hook.get_collection("mine", create=False)
    hook.get_collection("mine").add_tensor_name("fc1_input_0")
    hook.add_collection(smd.Collection("rare", ["fc2_output"], save_config=every(3)))
    built_in = {"default", "all", "weights", "biases", "gradients", "losses"}
    assert hook.get_collections().keys() == built_in | {"mine", "rare"}
    job = Job(hook).run(4)
    hook.add_collection(smd.Collection("late", "relu_input"))
    trial = job.run(3).trial()
    steps = {name: trial.tensor(name).steps() for name in trial.tensor_names(regex="^[fr]")}
    assert steps == {"fc1_input_0": [0, 2, 4, 6], "fc2_output_0": [0, 3, 6], "relu_input_0": [4, 6]}


def test_a_collection_that_picks_nothing_is_refused_at_the_first_step(tmp_path):
    job = Job(smd.Hook(tmp_path))
    job.hook.get_collection("empty")
    with pytest.raises(exceptions.InvalidCollectionConfiguration, match="'empty' picks no"):
        job.run(1)


def test_the_default_configuration_is_told_from_others(tmp_path, monkeypatch):
    plain = smd.Hook(tmp_path, dry_run=True)
    assert plain.has_default_hook_configuration()
    assert plain.has_default_configuration()
    more = smd.Hook(tmp_path, dry_run=True, include_collections=["weights"])
    assert not more.has_default_hook_configuration()
    assert not more.has_default_configuration()
    assert more.has_default_hook_configuration(["weights", "losses"])
    (path := tmp_path / "profiler.json").write_text('{"ProfilingParameters": {"LocalPath": "x"}}')
    monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(path))
    profiled = smd.Hook(tmp_path, dry_run=True)
    assert profiled.has_default_hook_configuration()
    assert not profiled.has_default_configuration()


def test_should_save_follows_the_schedule(tmp_path):
    job = Job(smd.Hook(tmp_path, save_config=every(2), include_collections=["weights"]))
    ask = job.hook.should_save_tensor_or_collection
    for is_due in True, False, True:
        job.run(1)
        assert ask(tensor_name="Net_fc1.weight", collection_name="other") is is_due
        assert ask("anything", "weights") is is_due
        assert not ask(tensor_name="Net_fc1.bias", collection_name="biases")


def test_save_tensor_saves_now_in_any_collection(tmp_path):
    job = Job(smd.Hook(tmp_path, reduction_config=smd.ReductionConfig(["max"]))).run(2)
    value = torch.arange(6, dtype=torch.bfloat16)
    job.hook.save_tensor("a", value)
    value += 1
    job.hook.save_tensor("b", np.int8([-1]), collections_to_write=["new", "weights"])
    job.hook.save_tensor("c", np.array(["x", "é"]), "new")
    trial = job.run(1).trial()
    assert trial.tensor("a").value(1).tolist() == [0, 1, 2, 3, 4, 5]
    assert (trial.tensor("b").value(1), trial.tensor("c").value(1).tolist()) == (-1, ["x", "é"])
    members = {key: trial.tensor_names(collection=key) for key in ("default", "new", "weights")}
    assert members == {"default": ["a"], "new": ["b", "c"], "weights": ["b"]}


def test_a_tensor_that_cannot_be_saved_is_reported_and_training_goes_on(tmp_path, capsys):
    job = Job(smd.Hook(tmp_path, export_tensorboard=True, save_config=every(1))).run(1)
    job.hook.save_tensor("bad", object())
    job.hook.save_tensor("ragged", [[1], [1, 2]])
    job.hook.save_tensor("good", [1, 2])
    trial = job.run(1).trial()
    assert (trial.tensor_names(), trial.steps()) == ([LOSS, "good"], [0, 1])
    assert "could not record the tensor 'bad'" in capsys.readouterr().err


def test_a_scalar_stays_with_the_step_and_mode_it_was_saved_in(tmp_path, capsys):
    job = Job(smd.Hook(tmp_path))
    job.hook.save_scalar("early", 7)
    job.run(3, TRAIN).hook.set_mode(EVAL)
    job.hook.save_scalar("lr", 0.1, sm_metric=True)
    job.hook.save_scalar("bad", torch.tensor([-np.inf]))
    for value in [1, 2], "1", None:
        with pytest.raises(TypeError, match="not one number"):
            job.hook.save_scalar("many", value)
    trial = job.run(2, EVAL).trial()
    assert trial.tensor("scalar/early").values(TRAIN) == {0: [7]}
    assert trial.tensor("scalar/lr").values(TRAIN) == {2: [0.1]}
    assert trial.tensor("scalar/bad").value(2).tolist() == [-np.inf]
    assert points(tmp_path, "scalar/lr") == [(2, np.float32(0.1))]
    assert re.findall(r"(\w+)=(.*?);", capsys.readouterr().out) == [("lr", "0.1")]


def test_set_mode_takes_only_modes(tmp_path):
    hook = smd.Hook(tmp_path, dry_run=True)
    assert hook.mode is GLOBAL
    hook.set_mode(EVAL)
    assert hook.mode is EVAL
    with pytest.raises(ValueError, match=r"modes\.TRAIN"):
        hook.set_mode("train")


def test_exported_collections_can_be_read_at_once(tmp_path):
    hook = smd.Hook(tmp_path)
    hook.add_collection(mine := smd.Collection("mine", "x", save_config=every(3)))
    hook.export_collections()
    assert smd.create_trial(tmp_path).collection("mine") == mine


def test_trace_events_are_spans_and_can_be_flushed(tmp_path):
    hook = Job(smd.Hook(tmp_path)).run(2).hook
    now = time.time()
    hook.record_trace_events(
        timestamp=now, training_phase="io", op_name="read", duration=0.25, pid=1
    )
    hook.record_trace_events(timestamp=now, op_name="pair", phase="B")
    hook.record_trace_events(timestamp=now + 2, op_name="pair", phase="E")
    hook.record_trace_events(timestamp="never", op_name="bad")
    hook.log_outstanding_timeline_metrics()
    spans = stepscope.load(tmp_path).spans().query("name in ('io/read', 'pair', 'bad')")
    rows = sorted(spans[["name", "step", "start", "seconds"]].itertuples(index=False))
    assert rows == [("io/read", 1, now, 0.25), ("pair", 1, now, 2)]


def test_an_end_closes_the_latest_span_of_its_lane(tmp_path):
    hook, now = smd.Hook(tmp_path), float(int(time.time()) - 100)
    events = ["B io a", "B io b", "B net c", "B io d", "E io a", "E io other", "E io other"]
    for second, (phase, lane, name) in enumerate(map(str.split, [*events, "M io label"])):
        hook.record_trace_events(now + second, lane, name, phase)
    hook.close()
    spans = stepscope.load(tmp_path).spans()
    seconds = dict(zip(spans["name"], spans["seconds"], strict=True))
    assert seconds.pop("net/c") >= 98  # it lasts until the hook is closed
    assert seconds == {"io/a": 4, "io/d": 2, "io/b": 5}


def test_close_finishes_the_run_and_saves_no_more(tmp_path, capsys):
    job = Job(smd.Hook(tmp_path, save_config=every(1))).run(2)
    assert wait_until(lambda: stepscope.load(tmp_path).status == "running")
    job.hook.close()
    job.run(2).hook.save_scalar("late", 1)
    assert job.trial().steps() == [0, 1]
    assert stepscope.load(tmp_path).status == "finished"
    assert "is closed" in capsys.readouterr().err


@pytest.mark.parametrize(("ending", "status"), [("pass", "finished"), ("1 / 0", "failed")])
def test_a_script_that_does_not_close_its_hook_loses_nothing(tmp_path, ending, status):
    code = f"""
        import sys
        from stepscope.compat.smdebug.core.collection_manager import CollectionManager
        from stepscope.compat.smdebug.core.hook import BaseHook
        hook = BaseHook(CollectionManager(), [], None, out_dir=sys.argv[1])
        hook.save_tensor("x", [1, 2])
        assert not {{"torch", "pandas"}} & set(sys.modules)
        {ending}
    """
    run_script(code, tmp_path)
    assert stepscope.load(tmp_path).status == status
    assert smd.create_trial(tmp_path).tensor("x").value(0).tolist() == [1, 2]
