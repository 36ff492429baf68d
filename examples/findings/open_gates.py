"""The gates of thirty highway layers start half open."""

import torch
from torch import nn

import skipscope


class Highway(nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = nn.Linear(64, 64)
        self.gate = nn.Linear(64, 64)
        nn.init.zeros_(self.gate.bias)
        # Fixed: nn.init.constant_(self.gate.bias, -4)

    def forward(self, x):
        gate = self.gate(x).sigmoid()  # The fault shows here.
        return gate * self.transform(x).relu() + (1 - gate) * x


torch.manual_seed(0)
inputs = torch.randn(64, 64)
model = nn.Sequential(*(Highway() for _ in range(30)), nn.Linear(64, 10))
print(skipscope.diagnose(model, inputs))
