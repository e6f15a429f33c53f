import copy
import json
import os
import pickle
import subprocess
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.utils.checkpoint import checkpoint

import stepscope
from stepscope.compat.smdebug import exceptions
from stepscope.compat.smdebug.core import json_config
from tests.compat.smdebug.jobs import EVAL, LOSS, TRAIN, Job, Net, every, smd
from tests.helpers import not_measured, points, problems, script_command

pytestmark = pytest.mark.slow


def test_names_steps_and_collections_are_those_that_smdebug_gave(tmp_path, shared_data):
    expected = json.loads((shared_data / "smdebug/b_modes/expected.json").read_text())
    schedule = {
        TRAIN: smd.SaveConfigMode(save_interval=4),
        EVAL: smd.SaveConfigMode(save_interval=2),
    }
    collections = ["weights", "biases", "gradients"]
    job = Job(
        smd.Hook(tmp_path, save_config=smd.SaveConfig(schedule), include_collections=collections)
    )
    trial = job.run(6, TRAIN).run(3, EVAL).run(6, TRAIN).run(3, EVAL).trial()
    ours = {name: each for name, each in expected["tensors"].items() if "scalar" not in name}
    assert trial.tensor_names() == sorted(ours)
    for name, each in ours.items():
        assert {mode.name: trial.tensor(name).steps(mode) for mode in smd.modes} == each["steps"]
        for step, value in trial.tensor(name).values().items():
            np.testing.assert_array_equal(value, job.seen[step][name], strict=True)
    for name, each in expected["collections"].items():
        assert trial.collection(name).include_regex == each["include_regex"]
        assert trial.tensor_names(collection=name) == each["tensor_names"]
    assert (trial.global_step(TRAIN, 8), trial.global_step(EVAL, 4)) == (11, 16)
    means = [(end, np.mean([s[LOSS] for s in job.seen[end - 2 : end + 1]])) for end in (8, 17)]
    np.testing.assert_allclose(points(tmp_path, f"eval/{LOSS}"), means, rtol=1e-6)
    norms = stepscope.load(tmp_path).stats().query("role == 'gradient' and tag == 'fc1.bias'")
    assert norms["step"].tolist() == [*range(6), *range(9, 15)]


NUMPY = {"variance": np.var, "l1": lambda x: abs(x).sum(), "l2": np.linalg.norm}


@pytest.mark.parametrize("raw", [False, True])
def test_saved_and_computed_reductions_both_agree_with_numpy(tmp_path, raw):
    names, norms = ["min", "max", "mean", "std", "variance", "sum", "prod"], ["l1", "l2"]
    config = None if raw else smd.ReductionConfig(names, names, norms, norms)
    hook = smd.Hook(tmp_path, reduction_config=config, include_regex=["^x"])
    values = {"x": torch.rand(2, 2, 2, 3) * 4 - 2, "xi": torch.tensor([[-3, 1], [2, 5]])}
    for name, value in values.items():
        hook.record_tensor_value(name, value)
    hook.close()
    for name, value in values.items():
        tensor, flat = (
            smd.create_trial(tmp_path).tensor(f"{name}_output_0"),
            value.double().numpy().ravel(),
        )
        expected = {
            (key, is_abs): NUMPY.get(key, getattr(np, key, None))(abs(flat) if is_abs else flat)
            for key in names + norms
            for is_abs in (False, True)
        }
        got = {key: tensor.reduction_value(0, key[0], abs=key[1]) for key in expected}
        assert got == pytest.approx(expected, rel=1e-4)
        assert tensor.reduction_values(0) == ({} if raw else got)


def test_a_reduction_does_not_hide_a_nan(tmp_path):
    hook = smd.Hook(
        tmp_path, reduction_config=smd.ReductionConfig(["mean"], ["max"]), save_all=True
    )
    hook.record_tensor_value("nan", torch.tensor([1, np.nan]))
    hook.record_tensor_value("inf", torch.tensor([1, -np.inf]))
    hook.close()
    trial = smd.create_trial(tmp_path)
    assert np.isnan([*trial.tensor("nan_output_0").reduction_values(0).values()]).all()
    assert trial.tensor("inf_output_0").reduction_value(0, "max", abs=True) == np.inf


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.rnn = nn.Sequential(nn.Linear(3, 3)), nn.LSTM(3, 2)

    def forward(self, x):
        return self.rnn(checkpoint(self.block, self.block(x), use_reentrant=False))[0]


def test_tensors_are_numbered_through_nests_and_calls(tmp_path):
    hook, model = smd.Hook(tmp_path), Twice()
    hook.get_collection("mine").add_module_tensors(model.block[0], inputs=True, outputs=False)
    hook.get_collection("mine").add_module_tensors(model.rnn)
    hook.register_hook(model)
    loss = model(torch.ones(4, 3)).sum()
    hook.record_tensor_value("my_loss", loss)
    hook.record_tensor_value("unwanted", loss)
    loss.backward()
    hook.close()
    numbered = ["block.0_input_0", "block.0_input_1", "my_loss_output_0"]
    assert smd.create_trial(tmp_path).tensor_names() == numbered + [
        f"rnn_output_{i}" for i in range(3)
    ]


@pytest.mark.parametrize("is_functional", [False, True])
def test_losses_mark_the_steps_of_a_model_whose_call_is_not_seen(tmp_path, is_functional):
    job, seen = Job(smd.Hook(tmp_path, save_config=every(2), include_collections=["gradients"])), {}
    for step in range(4):
        job.optimizer.zero_grad()
        outputs, labels = job.model.forward(torch.randn(4, 64)), torch.arange(4)
        loss = (nn.functional.cross_entropy if is_functional else job.criterion)(outputs, labels)
        job.hook.record_tensor_value("my_loss", loss)
        loss.backward()
        seen[step] = job.model.fc2.bias.grad.tolist()
        job.optimizer.step()
    saved = job.trial().tensor("gradient/Net_fc2.bias").values()
    assert {step: each.tolist() for step, each in saved.items()} == {0: seen[0], 2: seen[2]}


def test_each_call_of_two_models_is_a_step_with_a_curve_of_its_own(tmp_path):
    job, critic = Job(smd.Hook(tmp_path, save_config=every(1))), nn.Linear(10, 10)
    job.hook.register_module(critic)
    for _ in range(2):
        job.criterion(outputs := job.model(torch.ones(1, 64)), torch.tensor([0]))
        job.criterion(critic(outputs), torch.tensor([0]))
    assert job.trial().tensor(LOSS).steps() == [0, 1, 2, 3]
    assert [step for step, _ in points(tmp_path, f"Linear/{LOSS}")] == [1, 3]


def test_only_modules_and_tensors_are_taken(tmp_path):
    hook = smd.Hook(tmp_path, dry_run=True)
    with pytest.raises(exceptions.SMDebugTypeError, match="not a function"):
        hook.register_loss(nn.functional.cross_entropy)
    with pytest.raises(exceptions.SMDebugTypeError, match="a float is not a tensor"):
        hook.record_tensor_value("loss", 1.0)


def test_training_is_unchanged_and_nothing_is_left_behind(tmp_path):
    hooks = len(global_hooks._global_forward_pre_hooks), len(global_hooks._global_forward_hooks)
    plain = Job(None).run(4)
    job = Job(smd.Hook(tmp_path, save_all=True, save_config=every(1))).run(4)
    job.model.hook = job.hook
    for other in copy.deepcopy(job.model), pickle.loads(pickle.dumps(job.model)):
        other(torch.ones(1, 64))
        other.hook.set_mode(EVAL)
        other.hook.close()
    assert stepscope.load(tmp_path).status == "running"
    assert job.trial().steps() == [0, 1, 2, 3]
    assert all(map(torch.equal, plain.model.parameters(), job.model.parameters()))
    assert not any(each._backward_hooks for each in job.model.parameters())
    assert hooks == (
        len(global_hooks._global_forward_pre_hooks),
        len(global_hooks._global_forward_hooks),
    )


def test_check_finds_the_layer_of_a_nan_at_its_global_step(tmp_path):
    job = Job(smd.Hook(tmp_path)).run(3, TRAIN).run(2, EVAL).run(2, TRAIN)
    job.model.relu.register_forward_hook(lambda module, args, result: result.log() * 0)
    job.run(1, TRAIN).run(2, EVAL).hook.close()
    first = problems(tmp_path)[0]
    assert (first.rule, first.step, first.layer) == ("non_finite", 7, "relu")


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_healthy_job_checks_clean(tmp_path, accumulation):
    untimed = '{"DisableProfiler": true}'  # a busy machine does make steps slow
    (json_config.CONFIG_FOLDER / "profilerconfig.json").write_text(untimed)
    job = Job(smd.Hook(tmp_path))
    for step in range(240):
        inputs = torch.randn(64, 64)
        (job.criterion(job.model(inputs), inputs[:, :10].argmax(1)) / accumulation).backward()
        if step % accumulation == accumulation - 1:
            job.optimizer.step()
            job.optimizer.zero_grad()
        if step % 40 == 39:
            job.run(5, EVAL).hook.set_mode(TRAIN)
    job.hook.close()
    assert problems(tmp_path) == []
    assert "Could not record" not in not_measured(tmp_path)
    assert "loss" not in not_measured(tmp_path).replace("validation loss", "")


def test_weights_updated_by_hand_are_followed_too(tmp_path):
    hook, model = smd.Hook(tmp_path), Net()
    hook.register_module(model)
    for _ in range(3):
        model.zero_grad()
        model(torch.ones(2, 64)).sum().backward()
        for each in model.parameters():
            each.data -= 0.01 * each.grad
    hook.close()
    run = stepscope.load(tmp_path)
    assert run.stats().query("role == 'gradient' and tag == 'fc1.bias'")["step"].tolist() == [
        0,
        1,
        2,
    ]
    assert run.spans().query("name == 'backward'")["step"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("workers", ["one", "all"])
def test_include_workers_under_ddp(tmp_path, workers):
    code = """
        import os, sys, torch
        from tests.compat.smdebug.jobs import Job, Net, every, smd
        rank = int(os.environ["RANK"])
        peers = f"file://{sys.argv[1]}/peers"
        torch.distributed.init_process_group("gloo", peers, rank=rank, world_size=2)
        hook = smd.Hook(f"{sys.argv[1]}/run", save_config=every(2), include_workers=sys.argv[2],
                        include_collections=["gradients", "weights"])
        job = Job(hook, torch.nn.parallel.DistributedDataParallel(Net()))
        torch.manual_seed(rank)
        job.run(3).hook.close()
        torch.distributed.destroy_process_group()
    """
    command, env = (
        script_command(code, tmp_path, workers),
        os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    ranks = [subprocess.Popen(command, env=env | {"RANK": rank}) for rank in "01"]
    try:
        assert [each.wait(240) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    trial, name = smd.create_trial(tmp_path / "run"), "DistributedDataParallel_module.fc1.weight"
    assert trial.workers() == ["worker_0", "worker_1"][: 1 + (workers == "all")]
    assert (trial.steps(), trial.tensor(name).workers(2)) == ([0, 2], trial.workers())
    if workers == "all":
        for tensor, is_same in (name, True), (f"gradient/{name}", False):
            values = [trial.tensor(tensor).value(2, worker=each) for each in trial.workers()]
            assert np.array_equal(*values) is is_same


def test_the_hooks_settings_may_be_changed_until_the_first_step(tmp_path):
    hook = smd.Hook(tmp_path)
    hook.save_config, hook.include_collections = every(2), ["weights"]
    hook.reduction_config = smd.ReductionConfig(["max"])
    weight = Job(hook).run(3).trial().tensor("Net_fc1.weight")
    assert (weight.steps(), [*weight.reduction_values(2)]) == ([0, 2], [("max", False)])


def test_a_pass_in_eval_mode_is_timed_as_evaluation_even_with_gradients_on(tmp_path):
    job = Job(smd.Hook(tmp_path)).run(2, TRAIN)
    job.hook.set_mode(EVAL)
    slow = job.model.fc1.register_forward_hook(lambda *_: time.sleep(0.05))
    job.model(torch.randn(1, 64))
    slow.remove()
    job.run(1, TRAIN).hook.close()
    seconds = stepscope.load(tmp_path).spans().groupby("name", observed=True)["seconds"].sum()
    assert min(seconds["evaluation"], seconds["Step:ModeKeys.EVAL"]) >= 0.05
