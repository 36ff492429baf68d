"""The weights are drawn with a standard deviation of 1, whatever the layer's width."""

import torch
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 128)
model = nn.Sequential()
for _ in range(6):
    layer = nn.Linear(128, 128, bias=False)  # The fault shows here.
    nn.init.normal_(layer.weight)
    # Fixed: nn.init.kaiming_normal_(layer.weight)
    model.extend([layer, nn.ReLU()])
model.append(nn.Linear(128, 10))
print(skipscope.diagnose(model, inputs))
