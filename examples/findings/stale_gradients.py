"""The loop never calls `zero_grad`."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
labels = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
with skipscope.watch() as run:
    for _ in range(40):
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        # Fixed: optimizer.step()
        # Fixed: optimizer.zero_grad()
print(run.report)
