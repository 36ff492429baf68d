"""The gradients are clipped before `unscale_`."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
labels = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
scaler = torch.amp.GradScaler("cpu")
with skipscope.watch() as run:
    for _ in range(40):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(inputs), labels)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        # Fixed: scaler.unscale_(optimizer)
        # Fixed: nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
print(run.report)
