"""BatchNorm is given two sizes, as a linear layer is. Its second argument is `eps`."""

import torch
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 128)
model = nn.Sequential()
for _ in range(3):
    model.append(nn.Linear(128, 128))
    model.append(nn.BatchNorm1d(128, 128))
    # Fixed: model.append(nn.BatchNorm1d(128))
    model.append(nn.ReLU())
model.append(nn.Linear(128, 10))
print(skipscope.diagnose(model, inputs))
