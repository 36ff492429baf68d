"""A bias starts so low that the ReLU after it is never on."""

import torch
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))  # The fault shows here.
nn.init.constant_(model[0].bias, -10)
# Fixed: nn.init.zeros_(model[0].bias)
print(skipscope.diagnose(model, inputs))
