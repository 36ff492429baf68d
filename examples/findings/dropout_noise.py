"""The probability of keeping a unit is passed as that of dropping it."""

import torch
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 128)
model = nn.Sequential()
for _ in range(3):
    model.extend([nn.Linear(128, 128), nn.ReLU()])
    model.append(nn.Dropout(0.9))
    # Fixed: model.append(nn.Dropout(0.1))
model.append(nn.Linear(128, 10))
print(skipscope.diagnose(model, inputs))
