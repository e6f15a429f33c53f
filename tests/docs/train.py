"""The reader's own ``train.py``: plain PyTorch, which does not mention the recorder."""

import argparse
import os
from collections import OrderedDict

import torch
from torch import nn

STEPS = 30


class Net(nn.Module):
    def __init__(self, encoder=None):
        torch.manual_seed(0)
        super().__init__()
        self.fc1 = nn.Linear(8, 16)
        self.encoder = encoder or nn.Sequential(nn.GELU(), nn.Linear(16, 16), nn.GELU())
        self.head = nn.Linear(16, 1)

    def forward(self, inputs):
        return self.head(self.encoder(self.fc1(inputs)))


class Fragile(nn.Module):
    """Makes a NaN of any value beyond 100."""

    def forward(self, x):
        return x * torch.log(100 - x.abs()) / 5


def fragile_at(name):
    layer = Fragile()
    for part in reversed(name.split(".")):
        layer = nn.Sequential(OrderedDict({part: layer}))
    return layer


def make_model():
    return Net(fragile_at("3.gate"))


class Training:
    """A regression, with the names that the examples leave to the reader."""

    def __init__(self, model=None, *, steps=STEPS, outliers_at=None, lr=0.01):
        self.model, self.criterion = model or Net(), nn.MSELoss()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr)
        self.loader = torch.randn(steps, 32, 8, generator=torch.Generator().manual_seed(0))
        if outliers_at is not None:
            self.loader[outliers_at, [2, 5]] = 1e4

    def train_step(self, batch, model=None):
        loss = self.criterion((model or self.model)(batch), batch.sum(1, keepdim=True))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def train(self, model=None):
        return [self.train_step(batch, model).item() for batch in self.loader]

    def names(self, **more):
        return vars(self) | {"train_step": self.train_step, "train": self.train} | more


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    lr, model = parser.parse_args().lr, Net()
    if is_distributed := "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    Training(model, lr=lr).train()
    print(f"trained at {lr}")
    if is_distributed:
        torch.distributed.destroy_process_group()
