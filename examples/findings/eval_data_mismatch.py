"""Only the training inputs are standardised."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = 10 + 5 * torch.randn(640, 16)
labels = inputs[:, :4].argmax(1)
train, valid = (inputs[:512] - 10) / 5, inputs[512:]
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
with skipscope.watch() as run:
    for rows in torch.randint(512, (40, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(train[rows]), labels[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        loss = F.cross_entropy(model(valid), labels[512:])
        # Fixed: loss = F.cross_entropy(model((valid - 10) / 5), labels[512:])
print(run.report)
