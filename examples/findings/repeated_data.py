"""Each step starts the loader again, and so gets its first batch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipscope

torch.manual_seed(0)
inputs = torch.randn(640, 16)
data = TensorDataset(inputs, inputs[:, :4].argmax(1))
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
with skipscope.watch() as run:
    loader = DataLoader(data, 32)
    # Fixed: loader = DataLoader(data, 32, shuffle=True)
    for _ in range(40):
        inputs, labels = next(iter(loader))
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
print(run.report)
