"""Forty layers with BatchNorm follow one another, without skip connections."""

import torch
from torch import nn

import skipscope


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 128)
        self.norm = nn.BatchNorm1d(128)

    def forward(self, x):
        return self.linear(self.norm(x).relu())
        # Fixed: return x + 0.2 * self.linear(self.norm(x).relu())


torch.manual_seed(0)
inputs = torch.randn(64, 128)
model = nn.Sequential(*(Block() for _ in range(40)), nn.Linear(128, 10))
print(skipscope.diagnose(model, inputs))
