"""The scheduler catches up on a rate that was saved with its decay."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
labels = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.1)
fresh = scheduler.state_dict()
optimizer.step()
scheduler.step()
saved = optimizer.state_dict(), scheduler.state_dict()
scheduler.load_state_dict(fresh)
with skipscope.watch() as run:
    optimizer.load_state_dict(saved[0])  # The fault shows here.
    scheduler.step()
    # Fixed: scheduler.load_state_dict(saved[1])
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
print(run.report)
