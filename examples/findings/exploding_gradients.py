"""`where` hides the roots of negative numbers from the output, but not from the gradient."""

import torch
from torch import nn

import skipscope


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(32, 64)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        x = self.hidden(x)
        x = torch.where(x > 0, x.sqrt(), 0)
        # Fixed: x = torch.where(x > 0, x.clamp(min=1e-3).sqrt(), 0)
        return self.head(x)


torch.manual_seed(0)
inputs = torch.randn(64, 32)
print(skipscope.diagnose(Net(), inputs))
