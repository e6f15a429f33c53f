"""A small job with a delay planted in any phase. Under torchrun it trains once for each case."""

import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import stepscope

PHASES = ("data", "forward", "backward", "optimizer")


class Job:
    def __init__(self, **delays):
        self.delays, self.slept = delays, defaultdict(list)
        job = self

        class Batches(Dataset):
            def __len__(self):
                return 1000

            def __getitem__(self, index):
                job.pause("data")
                return torch.randn(8, 4)

        class Slow(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                job.pause("forward")
                return x.clone()

            @staticmethod
            def backward(context, gradient):
                job.pause("backward")
                return gradient

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.norm, self.last = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1)
                self.register_buffer("shared", torch.zeros(1))  # DDP's forward pass waits for it

            def forward(self, x):
                return self.last(Slow.apply(self.norm(self.first(x))))

        class Sgd(torch.optim.SGD):
            def step(self, closure=None):
                job.pause("optimizer")
                return super().step(closure)

        self.model, self.make_optimizer = Net(), lambda model: Sgd(model.parameters(), lr=0.01)
        self.batches = Batches()
        self.loader = DataLoader(self.batches, batch_size=None)

    def pause(self, phase):
        if seconds := self.delays.get(phase):
            began = time.perf_counter()
            time.sleep(seconds)
            self.slept[phase].append(time.perf_counter() - began)

    def train(self, uri, steps, *, batches=None, between=None, wrap=lambda x: x, **options):
        model = wrap(self.model)
        optimizer = self.make_optimizer(model)
        with stepscope.start(uri, **options) as recorder:
            recorder.watch(model, optimizer)
            for step, batch in zip(range(steps), batches or self.loader, strict=False):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                if between:
                    between(step, recorder)
        return stepscope.load(uri)


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def main(folder):
    dist.init_process_group("gloo")
    is_late = dist.get_rank() == 1

    def checkpoint(step, recorder):
        time.sleep(0.4 if step % 7 == 6 and not is_late else 0)

    ddp = nn.parallel.DistributedDataParallel
    for phase in PHASES:
        Job(**{phase: 0.1 * is_late}).train(folder / phase, 20, wrap=ddp)
    Job(data=0.1 * is_late).train(folder / "sharded", 20, wrap=sharded)
    Job(forward=0.1).train(folder / "even", 30, wrap=ddp, between=checkpoint, profile=range(8, 10))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
