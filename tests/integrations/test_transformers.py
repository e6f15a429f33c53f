import pytest
import torch
from numpy.testing import assert_allclose
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import stepscope
from stepscope.callbacks import Transformers
from tests.helpers import points, problems


def trainer(folder, callbacks, **options):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=30, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(30, (64, 8))]
    settings = {"max_steps": 24, "save_steps": 12, "eval_strategy": "steps", "eval_steps": 12}
    settings |= {"report_to": "none", "use_cpu": True, "hub_token": "a secret"}
    arguments = TrainingArguments(folder, per_device_train_batch_size=4, **settings | options)
    data = {"train_dataset": rows, "eval_dataset": rows[:4]}
    return Trainer(GPT2LMHeadModel(config), arguments, callbacks=callbacks, **data)


@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 3}, {"gradient_checkpointing": True}]
)
def test_each_steps_loss_is_what_the_trainer_would_log_at_every_step(tmp_path, options):
    plain = trainer(tmp_path / "plain", [], logging_steps=1, **options)
    plain.train()
    trainer(tmp_path / "saved", [Transformers(tmp_path / "run")], **options).train()
    for tag in "loss", "eval_loss":
        logged = [(row["step"] - 1, row[tag]) for row in plain.state.log_history if tag in row]
        assert_allclose(points(tmp_path / "run", tag), logged, rtol=1e-5)
    run = stepscope.load(tmp_path / "run")
    assert set(run.stats(layer="transformer.h.1.mlp")["role"]) == {"weight", "gradient", "output"}
    assert (run.config["max_steps"], "a secret" in str(run.config)) == (24, False)
    assert problems(tmp_path / "run") == []


def test_an_evaluation_does_not_repeat_its_steps_epoch(tmp_path):
    trainer(tmp_path, [Transformers(tmp_path / "run")], logging_steps=6).train()
    assert points(tmp_path / "run", "epoch") == [(n - 1, n / 16) for n in (6, 12, 18, 24)]


def test_a_checkpoint_resumes_at_its_step(tmp_path):
    trainer(tmp_path, [Transformers(tmp_path / "run")]).train()
    again = trainer(tmp_path, [Transformers(tmp_path / "run")], max_steps=15)
    again.train(str(tmp_path / "checkpoint-12"))
    assert [step for step, _ in points(tmp_path / "run")] == list(range(15))
    assert not again.model._forward_hooks
