"""An LSTM takes the first axis for time, but here that axis is the batch."""

import torch
from torch import nn

import skipscope


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 64)
        # Fixed: self.lstm = nn.LSTM(8, 64, batch_first=True)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states[:, -1])


torch.manual_seed(0)
inputs = torch.randn(32, 10, 8)
print(skipscope.diagnose(Net(), inputs))
