"""`F.dropout` is not told the model's mode, and so stays on in eval mode."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(32, 64)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        x = F.dropout(self.hidden(x).relu(), 0.2)
        # Fixed: x = F.dropout(self.hidden(x).relu(), 0.2, self.training)
        return self.head(x)


torch.manual_seed(0)
inputs = torch.randn(64, 32)
print(skipscope.diagnose(Net(), inputs))
