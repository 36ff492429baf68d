"""The features are detached, so no gradient reaches the layer that computes them."""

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
        x = self.hidden(x).relu().detach()
        # Fixed: x = self.hidden(x).relu()
        return self.head(x)


torch.manual_seed(0)
inputs = torch.randn(64, 32)
labels = inputs[:, :4].argmax(1)
print(skipscope.diagnose(Net(), inputs, labels=labels, loss=F.cross_entropy))
