"""The last layer's weights are drawn with a standard deviation of 1."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(32, 512)
        self.head = nn.Linear(512, 4)  # The fault shows here.
        nn.init.normal_(self.head.weight)
        # Fixed: nn.init.normal_(self.head.weight, std=0.02)

    def forward(self, x):
        return self.head(self.hidden(x).relu())


torch.manual_seed(0)
inputs = torch.randn(64, 32)
labels = inputs[:, :4].argmax(1)
print(skipscope.diagnose(Net(), inputs, labels=labels, loss=F.cross_entropy))
