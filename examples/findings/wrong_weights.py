"""A moving average decays too slowly for so short a run."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 16)
labels = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
# Fixed: average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
with skipscope.watch() as run:
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        average.update_parameters(model)
    with torch.no_grad():
        predictions = average(torch.randn(8, 16))  # The fault shows here.
print(run.report)
