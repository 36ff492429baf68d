"""Features are made binary, and only a tiny term lets a gradient back through."""

import torch
from torch import nn

import skipscope


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(32, 64)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        x = self.hidden(x)  # The fault shows here.
        x = x.sign() + 1e-20 * x
        # Fixed: x = x + (x.sign() - x).detach()
        return self.head(x)


torch.manual_seed(0)
inputs = torch.randn(64, 32)
print(skipscope.diagnose(Net(), inputs))
