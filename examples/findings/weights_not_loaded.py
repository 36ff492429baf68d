"""The checkpoint is from a `DataParallel`, so its keys start with `module.`."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
labels = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
saved = model.state_dict(prefix="module.")
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
with skipscope.watch() as run:
    model.load_state_dict(saved, strict=False)
    # Fixed: model.load_state_dict({key.removeprefix("module."): each for key, each in saved.items()})
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
print(run.report)
