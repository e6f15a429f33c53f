"""Data-parallel programs. Each runs on both ranks, inside a process group."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.diagnosis.development import data, models
from benchmarks.diagnosis.development.loops import cross_entropy, fit
from benchmarks.diagnosis.programs import faulty, healthy


def own_share(task, rows=4096):
    """This rank's batches of a dataset that every rank holds."""
    dataset = TensorDataset(*task(rows))
    sampler = DistributedSampler(dataset, dist.get_world_size(), dist.get_rank())
    for epoch in range(1000):
        sampler.set_epoch(epoch)
        yield from DataLoader(dataset, 32, sampler=sampler)


@healthy(ranks=2)
def data_parallel(seed, recorder):
    """The ranks' losses and batch norm statistics differ, while their weights agree."""
    model = DistributedDataParallel(models.ResNet())
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    return fit(recorder, model, optimizer, own_share(data.images(seed)), 130, tag="train/loss")


@faulty("replica_drift", ranks=2)
def wrapper_bypassed(seed, recorder):
    """The loop calls model.module, so gradients are never averaged."""
    model = DistributedDataParallel(models.mlp(20, 64, 64, 5))
    optimizer = Adam(model.parameters(), 1e-3)
    recorder.watch(model, optimizer)
    batches = own_share(data.table(seed))
    for _ in range(220):
        rows, labels = next(batches)
        optimizer.zero_grad()
        loss = cross_entropy(model.module(rows), labels)
        loss.backward()
        optimizer.step()
        recorder.log({"loss": loss})


@faulty("duplicate_data", ranks=2)
def no_distributed_sampler(seed, recorder):
    """Both ranks shuffle the whole dataset with the same seed."""
    model = DistributedDataParallel(models.ConvNet())
    batches = data.epochs(data.images(seed)(4096))
    return fit(recorder, model, Adam(model.parameters(), 1e-3), batches, 150, zero_grad="last")
