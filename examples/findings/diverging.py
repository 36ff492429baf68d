"""A warm-up takes the rate far past what the network can bear."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=3.0, momentum=0.9)
# Fixed: optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.03 if step < 60 else 1.0)
with skipscope.watch() as run:
    for _ in range(100):
        inputs = torch.randn(64, 32)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), inputs[:, :4].argmax(1)).backward()
        optimizer.step()
        scheduler.step()
print(run.report)
