"""Data-parallel MNIST from IDX files. It is plain PyTorch, which `stepscope run` records.

stepscope run --processes 2 examples/mnist.py --data /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
import os
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torch.utils.tensorboard import SummaryWriter


def read_idx(path):
    """Two zeros, a type, the number of dimensions, each one's length, and then the bytes."""
    zipped = path.with_name(f"{path.name}.gz")
    data = gzip.decompress(zipped.read_bytes()) if zipped.exists() else path.read_bytes()
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)


def load(folder, split, limit):
    images = read_idx(folder / f"{split}-images-idx3-ubyte")[:limit]
    labels = read_idx(folder / f"{split}-labels-idx1-ubyte")[:limit]
    return torch.tensor(images).unsqueeze(1) / 127.5 - 1, torch.tensor(labels).long()


parser = argparse.ArgumentParser()
channel = os.environ.get("SM_CHANNEL_TRAIN")  # SageMaker's copy of the input named train
parser.add_argument("--data", type=Path, default=channel, required=not channel)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--limit", type=int, help="use only this many images")
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
writer = SummaryWriter("logs") if distributed.get_rank() == 0 else None

training = TensorDataset(*load(args.data, "train", args.limit))
loader = DataLoader(training, batch_size=64, sampler=DistributedSampler(training))
test_images, test_labels = load(args.data, "t10k", args.limit)

torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv2d(1, 16, 5, stride=2),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 5 * 5, 10),
).to(device)
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

step = 0
for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if writer:
            writer.add_scalar("loss", loss.item(), step)
        step += 1
    if writer:
        with torch.no_grad():
            guesses = network(test_images.to(device)).argmax(1).cpu()
        accuracy = (guesses == test_labels).float().mean().item()
        writer.add_scalar("test/accuracy", accuracy, step - 1)
        print(f"epoch {epoch}: test accuracy {accuracy:.3f}")

if writer:
    writer.close()
distributed.destroy_process_group()
