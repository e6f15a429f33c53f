"""The CPU time of `SummaryWriter` beside torch's: all threads, `close` included."""

import statistics
import tempfile
import time

import torch
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from stepscope import SummaryWriter

REPEATS = 5
TAGS = [f"metrics/{number}" for number in range(10)]
WEIGHTS = torch.randn(10_000_000, generator=torch.Generator().manual_seed(0))


def scalars(writer, steps=5_000):
    for step in range(steps):
        for tag in TAGS:
            writer.add_scalar(tag, step / 7, step)
    return steps * len(TAGS)


def histograms(writer, steps=3):
    for step in range(steps):
        writer.add_histogram("weights", WEIGHTS, step)
    return steps


def seconds_a_call(kind, work):
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        with kind(folder) as writer:
            calls = work(writer)
        return (time.process_time() - began) / calls


def main():
    print(f"{'':30}{'stepscope':>12}{'torch':>14}   ratio")
    for name, work in ("add_scalar", scalars), ("add_histogram, 10M float32", histograms):
        pairs = [
            [seconds_a_call(kind, work) for kind in (SummaryWriter, TorchWriter)]
            for _ in range(REPEATS)
        ]
        ours, theirs = (statistics.median(each) * 1e6 for each in zip(*pairs, strict=True))
        print(f"{name:30}{ours:9,.1f} us{theirs:11,.1f} us{theirs / ours:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
