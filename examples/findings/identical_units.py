"""All weights start at the same value."""

import torch
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
for layer in model[::2]:
    nn.init.constant_(layer.weight, 0.01)
    # Fixed: nn.init.kaiming_normal_(layer.weight)
print(skipscope.diagnose(model, inputs))
