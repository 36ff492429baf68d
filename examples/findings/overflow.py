"""A logarithm is taken of features that may be negative."""

import torch
from torch import nn

import skipscope


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(32, 64)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        x = self.hidden(x).log()
        # Fixed: x = self.hidden(x).relu().log1p()
        return self.head(x)


torch.manual_seed(0)
inputs = torch.randn(64, 32)
print(skipscope.diagnose(Net(), inputs))
