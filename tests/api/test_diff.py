"""``diff`` on runs into which one difference is planted at a known step."""

import copy
import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import stepscope
from stepscope import StepscopeError, SummaryWriter
from tests.helpers import cli

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

STEPS, AT = 30, 23


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.activation, self.scale = F.gelu, 1.0

    def forward(self, x):
        return self.down(self.activation(self.up(x))) * self.scale


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(8), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.drop = nn.Linear(4, 8), nn.Dropout(dropout)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(self.drop(self.embed(x))))


class Job:
    """A loop in which ``change(job)`` is called once, before step ``at``."""

    timings = ("step_time", "dt")

    def __init__(self, seed=0, dropout=0.0, lr=3e-3, passes=1, dtype=None):
        torch.manual_seed(seed)
        self.model, self.passes, self.dtype = Net(dropout), passes, dtype
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)
        self.offset, self.shift, self.clip, self.smoothing = 1000 * seed, 0, 100.0, 0.0
        self.reported, self.clears, self.factor = 1.0, True, 1.0

    def batch(self, step):
        x = torch.randn(32, 4, generator=torch.Generator().manual_seed(step + self.offset))
        return x, (x[:, :3].argmax(1) + self.shift) % 3

    def run(self, path, steps=range(STEPS), change=None, at=AT, **options):
        with stepscope.start(path, step=steps.start, rules=[], **options) as recorder:
            recorder.watch(self.model, self.optimizer)
            for step in steps:
                if change and step == at:
                    change(self)
                if self.clears:
                    self.optimizer.zero_grad()
                parts = zip(*(each.chunk(self.passes) for each in self.batch(step)), strict=True)
                for x, y in parts:
                    with torch.autocast("cpu", self.dtype, enabled=bool(self.dtype)):
                        loss = F.cross_entropy(self.model(x), y, label_smoothing=self.smoothing)
                    (loss * self.factor / self.passes).backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
                self.optimizer.step()
                recorder.log({"loss": loss, "val/loss": self.reported / (step + 1)})
                recorder.log({tag: np.random.default_rng().random() for tag in self.timings})
        return path


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return Job().run(tmp_path_factory.mktemp("diff") / "good", config={"lr": 3e-3, "m": {"w": 8}})


def setting(path, value):
    """A change that sets an attribute, or a key of the optimizer's first group."""

    def change(job):
        *owners, name = path.split(".")
        if owners == ["optimizer"]:
            job.optimizer.param_groups[0][name] = value
        else:
            setattr(job.model.get_submodule(".".join(owners)) if owners else job, name, value)

    return change


def hook_on_a_stock_layer(job):
    job.model.blocks[0].mlp.up.register_forward_hook(lambda _, __, output: output * 1.01)


def weights_overwritten(job):
    with torch.no_grad():
        job.model.blocks[1].mlp.up.weight *= 1.5


def nan_in(name, *, is_frozen=False):
    def change(job):
        job.model.get_parameter(name).requires_grad_(not is_frozen).data.view(-1)[1] = math.nan

    return change


PLANTED = {
    "batch": (setting("offset", 7), "data", None, "the batch differs"),
    "targets": (setting("shift", 1), "data", None, "targets differ"),
    "rate": (setting("optimizer.lr", 0.00301), "learning_rate", None, "0.003 against 0.00301"),
    "output": (setting("blocks.1.mlp.scale", 1.001), "computation", "blocks.1.mlp", "output"),
    "between": (setting("blocks.1.mlp.activation", F.relu), "computation", "blocks.1.mlp", "input"),
    "hook": (hook_on_a_stock_layer, "computation", "blocks.0.mlp.up", "different output"),
    "backward": (
        setting("blocks.0.mlp.activation", lambda x: Doubled.apply(F.gelu(x))),
        *("computation", "blocks.0.mlp.up", "different gradient"),
    ),
    "loss": (setting("smoothing", 0.1), "computation", None, "so the loss does"),
    "scaled": (setting("factor", 4.0), "computation", None, "4 times as large"),
    "uncleared": (setting("clears", False), "computation", "head", "keeps its last gradient"),
    "frozen": (
        lambda job: job.model.embed.requires_grad_(False),
        *("computation", "embed", "gets a gradient only in"),
    ),
    "clipping": (setting("clip", 0.01), "update", None, "clipped differently"),
    "momentum": (setting("optimizer.betas", (0.8, 0.999)), "update", ..., "the update differs"),
    "overwritten": (weights_overwritten, "weights", "blocks.1.mlp.up", "something else"),
    "nan": (nan_in("blocks.1.mlp.up.weight"), "weights", "blocks.1.mlp.up", "overwritten"),
    "frozen nan": (nan_in("embed.bias", is_frozen=True), "weights", "embed", "update before."),
    "computed nan": (
        setting("blocks.1.mlp.activation", torch.sqrt),
        *("computation", "blocks.1.mlp", "weights are the same"),
    ),
    "evaluation": (setting("reported", 1.1), "unknown", None, "how it is evaluated"),
}


@pytest.mark.parametrize(("change", "cause", "layer", "words"), PLANTED.values(), ids=PLANTED)
def test_a_planted_difference_is_put_at_its_step_and_layer(
    good, tmp_path, change, cause, layer, words
):
    found = stepscope.diff(good, Job().run(tmp_path, range(AT + 3), change))
    assert (found.step, found.cause) == (AT, cause)
    assert layer is ... or found.layer == layer
    assert found.message.startswith(f"The runs agree until step {AT - 1}. At step {AT} ")
    assert words in found.message


def test_layers_that_the_step_did_not_measure_are_named_too(tmp_path):
    def run(name, change):
        job = Job()
        job.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        job.optimizer = torch.optim.SGD(job.model.parameters(), 0.1)
        return job.run(tmp_path / name, range(8), change, 7, provenance=False)

    message = stepscope.diff(run("a", None), run("b", lambda job: job.model.eval())).message
    assert "layer 2 gives a different output" in message
    assert "just before it, in layer 1" in message


def test_a_setting_whose_effect_grows_from_the_last_bits_is_no_rounding(tmp_path):
    def run(name, **options):
        job = Job()
        job.optimizer = torch.optim.AdamW(job.model.parameters(), 3e-3, **options)
        return job.run(tmp_path / name, range(60), provenance=False)

    found = stepscope.diff(plain := run("plain"), run("amsgrad", amsgrad=True))
    assert (found.step in range(10), found.cause) == (True, "update")
    assert [*map(str, found.changes)] == ["amsgrad: False -> True"]
    assert "amsgrad is False against True" in found.message
    assert stepscope.diff(plain, run("fused", fused=True)).step is None


def test_a_factor_on_all_gradients_is_found_though_clipping_hides_it(tmp_path):
    first, second = Job(), Job()
    first.clip = second.clip = 0.01
    same = first.run(tmp_path / "a", range(6))
    found = stepscope.diff(same, second.run(tmp_path / "b", range(6), setting("factor", 2.0), 3))
    assert (found.step, found.cause) == (3, "computation")
    assert "2 times as large" in found.message


def test_identical_runs_are_the_same_whatever_their_timings(good, tmp_path):
    found = stepscope.diff(good, Job().run(tmp_path, config={"lr": 3e-3, "m": {"w": 8}}))
    assert (found.step, found.cause, found.layer) == (None, None, None)
    assert {each.kind for each in found.changes} <= {"code"}  # the checkout may be being edited
    assert found.message == f"The runs are the same, from step 0 to {STEPS - 1}."
    assert (
        found.notes[0] == "Not compared step by step, as they differ from their first points: dt."
    )


def test_rounding_is_no_difference_unless_the_tolerance_says_so(good, tmp_path):
    halves = Job(passes=2).run(tmp_path / "halves")
    found = stepscope.diff(good, halves)
    assert (found.step, "but for rounding" in found.message) == (None, True)
    assert stepscope.diff(good, halves, tolerance=0).step == 0
    late = Job(passes=2).run(tmp_path / "late", change=setting("factor", 2.0))
    assert stepscope.diff(good, late).step == AT

    small = Job().run(tmp_path / "small", change=setting("blocks.1.mlp.scale", 1.001))
    assert stepscope.diff(good, small, tolerance=0.05).step is None
    assert stepscope.diff(good, small, tolerance=1e-4).layer == "blocks.1.mlp"


def test_the_tolerance_suits_the_dtype(good, tmp_path):
    coarse = Job(dtype=torch.bfloat16).run(tmp_path / "coarse", range(8))
    assert (found := stepscope.diff(good, coarse)).step is None
    assert found.tolerance > 50 * stepscope.diff(good, good).tolerance
    assert found.notes[0] == f"Only {good} goes on, to step {STEPS - 1}."
    changed = Job(dtype=torch.bfloat16).run(tmp_path / "other", range(8), setting("offset", 7), 5)
    assert ((found := stepscope.diff(coarse, changed)).step, found.cause) == (5, "data")


def test_other_seeds_part_at_once_and_differ_by_more_than_noise_only_with_a_fault(tmp_path):
    steps = range(160)
    first, second = (Job(seed).run(tmp_path / str(seed), steps) for seed in (0, 1))
    found = stepscope.diff(first, second)
    assert (found.step, found.cause, found.layer, found.beyond_noise) == (0, "weights", "embed", [])
    assert stepscope.diff(first, second, up_to_noise=True).step is None

    def spoil(job):
        job.batch = lambda step: (Job.batch(job, step)[0], torch.randint(3, (32,)))

    found = stepscope.diff(first, Job(1).run(tmp_path / "bad", steps, spoil, 84), up_to_noise=True)
    assert abs(found.step - 84) < 10
    assert next(each.step for each in found.beyond_noise if each.tag == "loss") == 84
    assert "loss from step 84" in found.message
    halves = Job(1, passes=2).run(tmp_path / "halves", steps, spoil, 84)
    assert "loss from step 84" in stepscope.diff(first, halves).message


def restore(job, checkpoint, *, without):
    model, optimizer, random = copy.deepcopy(checkpoint)
    if without == "head":
        model = {name: each for name, each in model.items() if not name.startswith("head")}
    job.model.load_state_dict(model, strict=False)
    if without != "optimizer":
        job.optimizer.load_state_dict(optimizer)
    if without != "random":
        torch.set_rng_state(random)
    job.offset = -5 * (without == "loader")


@pytest.mark.parametrize(
    ("without", "cause", "layer"),
    [
        (None, None, None),
        ("head", "weights", "head"),
        ("loader", "data", None),
        ("random", "computation", "drop"),
        ("optimizer", "update", ...),
    ],
)
def test_two_attempts_show_what_a_checkpoint_left_out(tmp_path, without, cause, layer):
    saved = []

    def save(job):
        state = job.model.state_dict(), job.optimizer.state_dict(), torch.get_rng_state()
        saved.append(copy.deepcopy(state))

    Job(dropout=0.1).run(tmp_path, range(9), save, 5)
    restore(job := Job(dropout=0.1), saved[0], without=without)
    found = stepscope.diff(job.run(tmp_path, range(5, 10)))
    assert (found.a, found.b) == ("attempt 0", "attempt 1")
    assert (found.step, found.cause) == (cause and 5, cause)
    assert layer is ... or found.layer == layer


def test_attempts_with_no_step_in_common_are_compared_by_their_weights(tmp_path):
    (job := Job()).run(tmp_path, range(3))
    older = copy.deepcopy(job.model.state_dict())
    job.run(tmp_path, range(3, 6))
    assert "weights are the same before step 3" in stepscope.diff(tmp_path).message
    job.model.load_state_dict(older)
    found = stepscope.diff(job.run(tmp_path, range(6, 8)))
    assert (found.step, found.cause) == (6, "weights")
    assert stepscope.diff(tmp_path, attempts=(0, 1)).step is None
    with pytest.raises(StepscopeError, match=r"attempt 7 .* it has 0, 1, 2"):
        stepscope.diff(tmp_path, attempts=(0, 7))


def test_a_run_that_died_does_not_agree_with_one_that_went_on(good, tmp_path):
    with pytest.raises(ZeroDivisionError):
        Job().run(tmp_path, change=lambda job: 1 / 0, at=4)
    found = stepscope.diff(good, tmp_path)
    assert (found.step, found.cause) == (4, "unknown")
    assert "failed: ZeroDivisionError" in found.message


def test_a_copy_that_was_cut_short_does_not_agree(good, tmp_path):
    (tables,) = shutil.copytree(good, tmp_path / "cut").glob("stepscope/*/tables-*")
    tables.write_bytes(tables.read_bytes()[:-50])
    found = stepscope.diff(good, tmp_path / "cut")
    assert (found.cause, "cut short" in found.message) == ("unknown", True)


def test_config_and_model_changes_are_listed(good, tmp_path):
    job = Job(dropout=0.25)
    job.model.blocks.append(Block())
    job.model.head.bias.requires_grad_(False)
    found = stepscope.diff(good, job.run(tmp_path, range(2), config={"lr": 3e-3, "m": {"w": 9}}))
    assert [str(each) for each in found.changes if each.kind in ("config", "model")] == [
        "m.w: 8 -> 9",
        "drop: Dropout(p=0.0, inplace=False) -> Dropout(p=0.25, inplace=False)",
        "blocks.2: (none) -> Block",
        "head.bias trainable: True -> False",
    ]


def test_code_and_packages_are_compared(tmp_path):
    def git(*args):
        who = "-c", "user.name=a", "-c", "user.email=a@example.com"
        subprocess.run(["git", *who, *args], cwd=tmp_path, check=True, capture_output=True)

    def run(name, version):
        (site := tmp_path / version).joinpath(f"tokens-{version}.dist-info").mkdir(parents=True)
        environment = os.environ | {"PYTHONPATH": str(site), "RUN": name}
        subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, check=True)
        return tmp_path / name

    code = "import os, stepscope\nwith stepscope.start(os.environ['RUN']) as it:\n"
    (script := tmp_path / "train.py").write_text(code + "    it.log({'loss': 1.5})\n")
    git("init")
    git("add", "train.py")
    git("commit", "-m", "Train")
    first = run("a", "1.0")
    script.write_text(code + "    it.log({'loss': 2.5})\n")
    found = stepscope.diff(first, run("b", "2.0"))
    changes = {each.kind: each for each in found.changes}
    assert str(changes["packages"]) == "tokens: 1.0 -> 2.0"
    assert (changes["code"].name, changes["code"].a) == ("train.py", None)
    assert "+    it.log({'loss': 2.5})" in changes["code"].b
    assert (found.step, found.tag) == (0, "loss")


def curves(path, **series):
    with SummaryWriter(path) as writer:
        for tag, values in series.items():
            for step, value in enumerate(values):
                writer.add_scalar(tag, value, 10 * step)
    return path


def test_plain_tensorboard_logs_are_compared_by_their_curves(tmp_path):
    rng, steps = np.random.default_rng(0), np.arange(300)
    loss = 1 + 3 / (1 + steps / 20) + rng.normal(0, 0.05, 300)
    base = curves(
        tmp_path / "base", loss=loss, lr=0 * steps + 1e-3, samples_per_second=rng.random(300)
    )

    def against(**series):
        shutil.rmtree(tmp_path / "other", ignore_errors=True)
        found = stepscope.diff(base, curves(tmp_path / "other", **series))
        return found.step, found.cause, [each.step for each in found.beyond_noise]

    assert against(loss=loss, samples_per_second=rng.random(300)) == (None, None, [])
    assert against(loss=loss * (1 + 1e-7 * 1.02**steps)) == (None, None, [])
    assert against(loss=loss + 0.002 * (steps >= 57)) == (570, "unknown", [])
    assert against(loss=loss, lr=np.where(steps < 99, 1e-3, 1e-4)) == (990, "learning_rate", [])
    assert against(loss=np.where(steps < 250, loss, math.nan)) == (2500, "unknown", [2500])
    reseeded = loss + rng.normal(0, 0.07, 300)
    assert against(loss=reseeded + 0.8 * (steps >= 123))[2] == [1230]
    with pytest.raises(StepscopeError, match="no step and no tag in common"):
        against(reward=loss)


def test_the_command_is_a_regression_test(good, tmp_path):
    other = Job().run(tmp_path / "b", change=setting("offset", 7), config={"lr": "\x1b[2J[red]"})
    parted = cli("diff", good, other, "--json")
    found = json.loads(parted.stdout)
    assert (parted.returncode, found["step"], found["cause"]) == (1, AT, "data")
    assert found["changes"][0] == {"kind": "config", "name": "lr", "a": 3e-3, "b": "\x1b[2J[red]"}
    loose = cli("diff", good, other, "--up-to-noise")
    assert (loose.returncode, "\x1b" in loose.stdout, "[red]" in loose.stdout) == (0, False, True)
    refused = cli("diff", good, tmp_path)
    assert (refused.returncode, "it is a logdir, not a run" in refused.stderr) == (2, True)


@pytest.mark.parametrize(("setting_", "value"), [("weight_decay", 0.009), ("foreach", True)])
def test_a_slight_weight_decay_is_an_update_and_another_kernel_is_not(
    good, tmp_path, setting_, value
):
    other = Job().run(tmp_path, range(6), setting(f"optimizer.{setting_}", value), 0)
    found = stepscope.diff(good, other)
    assert (found.step, found.cause) == ((None, None) if value is True else (0, "update"))


def test_a_loss_that_is_not_finite_is_blamed_on_no_layer_and_no_scaler(good, tmp_path):
    found = stepscope.diff(
        good, Job().run(tmp_path / "a", range(3), setting("factor", math.nan), 2)
    )
    assert (found.step, found.cause, found.layer) == (2, "computation", None)

    def scaled(name, factor):
        job, scaler = Job(), torch.amp.GradScaler("cpu")
        with stepscope.start(tmp_path / name, rules=[], provenance=False) as recorder:
            recorder.watch(job.model, job.optimizer, scaler=scaler)
            for step, weight in enumerate([1, 1, factor, 1]):
                job.optimizer.zero_grad()
                scaler.scale(job.model(job.batch(step)[0]).mean() * weight).backward()
                scaler.step(job.optimizer)
                scaler.update()
        return tmp_path / name

    found = stepscope.diff(scaled("b", 1), scaled("c", math.inf))
    assert (found.step, found.cause) == (2, "computation")


def test_the_first_of_two_updates_in_a_step_is_the_cause_of_what_follows(tmp_path):
    def adversarial(name, beta):
        torch.manual_seed(0)
        maker, critic = nn.Sequential(nn.Linear(3, 4)), Net()
        making, judging = (torch.optim.Adam(it.parameters(), 1e-2) for it in (maker, critic))
        with stepscope.start(tmp_path / name, rules=[], provenance=False) as recorder:
            recorder.watch(maker, making)
            recorder.watch(critic, judging)
            for step in range(5):
                judging.param_groups[0]["betas"] = (beta if step >= 3 else 0.9, 0.999)
                fake = maker(torch.randn(8, 3))
                for optimizer, x, sign in (judging, fake.detach(), 1), (making, fake, -1):
                    optimizer.zero_grad()
                    F.softplus(sign * critic(x)).mean().backward()
                    optimizer.step()
        return tmp_path / name

    found = stepscope.diff(adversarial("a", 0.9), adversarial("b", 0.5))
    assert (found.step, found.cause, found.layer[:3]) == (3, "update", "Net")


def test_curves_that_must_not_be_called_equal(tmp_path):
    steps = np.arange(100)
    loss, late = 2 / (1 + steps / 10) + 0.02 * np.sin(steps), steps >= 50

    def step_of(a, b, **options):
        root = tmp_path / str(len([*tmp_path.iterdir()]))
        return stepscope.diff(curves(root / "a", **a), curves(root / "b", **b), **options).step

    rates = {"lr": 0 * steps + 1e-3}, {"lr": np.where(late, 1e-4, 1e-3)}
    assert step_of(*rates) == 500
    assert step_of(*(each | {"loss": loss} for each in rates), tolerance=1e-3) == 500
    spiked = np.where(steps, loss, 1e6)
    assert step_of({"loss": spiked}, {"loss": spiked * (1 + late)}, tolerance=0.01) == 500
    rounded = {"loss": (loss / 10).round(4)}, {"loss": (loss / 10).round(4) + 1e-4 * late}
    assert (step_of(*rounded, tolerance=0), step_of(*rounded, tolerance=1e-3)) == (500, None)
    assert step_of({"loss": loss, "kl": loss}, {"loss": loss, "kl": 3 * loss}) == 0
    assert 400 < step_of({"loss": loss}, {"loss": loss + 1e-7 * 1.3**steps}) < 700


def test_a_setting_that_became_text_is_a_change(tmp_path):
    for name, value in ("a", False), ("b", "False"):
        with stepscope.start(tmp_path / name, config={"amp": value}, provenance=False) as recorder:
            recorder.log({"loss": 1.0})
    assert [*map(str, stepscope.diff(tmp_path / "a", tmp_path / "b").changes)] == [
        "amp: False -> 'False'"
    ]


@pytest.mark.parametrize("bad", [{"tolerance": "1%"}, {"attempts": 1}, {"attempts": ("0", "0")}])
def test_bad_arguments_are_named(good, bad):
    with pytest.raises(StepscopeError, match=f"{next(iter(bad))} must"):
        stepscope.diff(good, good, **bad)


def test_a_weight_decay_of_a_few_parameters_is_an_update(tmp_path):
    def run(name, decay):
        first, *rest = (job := Job()).model.parameters()
        groups = [{"params": [first], "weight_decay": decay}, {"params": rest}]
        job.optimizer = torch.optim.AdamW(groups, 1e-3)
        return job.run(tmp_path / name, range(3), provenance=False)

    found = stepscope.diff(run("a", 0), run("b", 0.01))
    assert (found.step, found.cause, found.layer) == (0, "update", "embed")


def test_a_mean_that_begins_anew_at_a_restart_is_no_difference(tmp_path):
    def run(job, name, steps):
        with stepscope.start(tmp_path / name, step=steps.start, rules=[]) as recorder:
            recorder.watch(job.model, job.optimizer)
            losses = []
            for step in steps:
                job.optimizer.zero_grad()
                losses.append(job.model(job.batch(step)[0]).square().mean())
                losses[-1].backward()
                job.optimizer.step()
            recorder.log({"train_loss": sum(losses) / len(losses)})
        return tmp_path / name

    run(job := Job(), "resumed", range(2))
    assert (
        stepscope.diff(run(Job(), "whole", range(4)), run(job, "resumed", range(2, 4))).step is None
    )


def test_another_seed_hides_no_frozen_layer_and_no_other_rate(tmp_path):
    def spoil(job):
        job.model.embed.requires_grad_(False)
        job.optimizer.param_groups[0]["lr"] = 4e-3

    first, second = (
        Job().run(tmp_path / "a", range(60)),
        Job(1).run(tmp_path / "b", range(60), spoil, 10),
    )
    found = stepscope.diff(first, second, up_to_noise=True)
    assert (found.layer, found.tag) == ("embed", "gradient norm")
    assert 10 <= found.step <= 30
    assert "at step 10 the learning rate differs: 0.003 against 0.004" in found.message


def test_curves_in_folders_below_are_not_passed_over_in_silence(tmp_path):
    curves(tmp_path / "bare")
    curves(tmp_path / "rates", lr=[1e-3])
    for name in "bare", "rates":
        curves(tmp_path / name / "loss_train", loss=[1.0])
    with pytest.raises(StepscopeError, match=r"is a logdir.* such as .*loss_train"):
        stepscope.diff(tmp_path / "bare", tmp_path / "bare")
    assert "runs of their own" in str(stepscope.diff(tmp_path / "rates", tmp_path / "rates"))
