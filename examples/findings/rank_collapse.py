"""The hidden layers have only eight units each."""

import torch
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
width = 8
# Fixed: width = 128
model = nn.Sequential()
for fan_in in [32, width, width, width, width]:
    layer = nn.Linear(fan_in, width, bias=False)  # The fault shows here.
    nn.init.kaiming_normal_(layer.weight)
    model.extend([layer, nn.ReLU()])  # The fault shows here.
model.append(nn.Linear(width, 10))
print(skipscope.diagnose(model, inputs))
