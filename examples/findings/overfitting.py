"""A wide network is trained for long on few, noisy examples."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(2400, 16)
labels = (inputs[:, :4] + 0.7 * torch.randn(2400, 4)).argmax(1)
model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
examples = 100
# Fixed: examples = 2000
with skipscope.watch() as run:
    for step, rows in enumerate(torch.randint(examples, (100, 32))):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        if step % 10 == 9:
            with torch.no_grad():
                loss = F.cross_entropy(model(inputs[2000:]), labels[2000:])  # The fault shows here.
print(run.report)
