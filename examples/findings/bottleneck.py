"""A model with one output ends in a softmax, which is always 1."""

import torch
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
model.append(nn.Softmax(dim=1))
# Fixed: model.append(nn.Sigmoid())
print(skipscope.diagnose(model, inputs))
