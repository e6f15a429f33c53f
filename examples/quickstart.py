"""Record a small PyTorch job, then read it back: python examples/quickstart.py [RUN]"""

import sys

import torch
from torch import nn

import stepscope

uri = sys.argv[1] if len(sys.argv) > 1 else "runs/quickstart"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

with stepscope.start(uri, config={"lr": 1e-2}) as recorder:
    recorder.watch(model, optimizer)
    for _ in range(200):
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        recorder.log({"loss": loss})

run = stepscope.load(uri)
print(run.scalars().tail(3))
print(run.stats(layer="0").query("step == 100")[["role", "tag", "norm", "std", "update_ratio"]])
print(run.status, "with findings:", stepscope.check(uri))
