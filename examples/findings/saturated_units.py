"""Weights with a standard deviation of 1 drive each tanh to its ends."""

import torch
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 128)
model = nn.Sequential()
for _ in range(8):
    layer = nn.Linear(128, 128, bias=False)  # The fault shows here.
    nn.init.normal_(layer.weight)
    # Fixed: nn.init.xavier_normal_(layer.weight)
    model.extend([layer, nn.Tanh()])  # The fault shows here.
model.append(nn.Linear(128, 10))
print(skipscope.diagnose(model, inputs))
