"""Small training scripts, written as smdebug's users wrote theirs."""

import pytest
import torch
from torch import nn

import stepscope.compat.smdebug.pytorch as smd
from stepscope.compat.smdebug.core import json_config

LOSS = "CrossEntropyLoss_output_0"
TRAIN, EVAL, PREDICT, GLOBAL = smd.modes


@pytest.fixture(autouse=True)
def no_sagemaker(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(json_config, "CONFIG_FOLDER", tmp_path_factory.mktemp("config"))
    yield
    monkeypatch.undo()
    if hook := smd.get_hook():
        hook.close()
    smd.del_hook()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc1, self.relu, self.fc2 = nn.Linear(64, 6), nn.ReLU(), nn.Linear(6, 10)

    def forward(self, x):
        return self.fc2(self.relu(self.fc1(x)))


class Job:
    """It keeps its own copy of what the hook should have seen at each global step."""

    def __init__(self, hook, model=None, lr=0.1):
        self.hook, self.model, self.criterion = hook, model or Net(), nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=lr)
        self.seen = []
        if hook:
            hook.register_module(self.model)
            hook.register_loss(self.criterion)

    def run(self, steps, mode=None):
        if mode and self.hook:
            self.hook.set_mode(mode)
        learns = mode in (None, TRAIN)
        for _ in range(steps):
            inputs = torch.randn(16, 64)
            seen = {f"Net_{name}": p.detach().clone() for name, p in self.model.named_parameters()}
            with torch.set_grad_enabled(learns):
                outputs = self.model(inputs)
                loss = self.criterion(outputs, inputs[:, :10].argmax(1))
            seen |= {LOSS: loss.detach(), "Net_input_0": inputs, "Net_output_0": outputs.detach()}
            if learns:
                self.optimizer.zero_grad()
                loss.backward()
                named = self.model.named_parameters()
                seen |= {f"gradient/Net_{name}": p.grad.clone() for name, p in named}
                self.optimizer.step()
            self.seen.append({name: value.numpy() for name, value in seen.items()})
        return self

    def trial(self):
        self.hook.close()
        return smd.create_trial(self.hook.out_dir)


def every(interval):
    return smd.SaveConfig(save_interval=interval)
