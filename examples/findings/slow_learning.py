"""Norms hide weights that are too large for a step to change, and a temperature shrinks the logits."""

import torch
from torch import nn

import skipscope


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential()
        for _ in range(6):
            layer = nn.Linear(128, 128)
            nn.init.normal_(layer.weight, std=10)
            # Fixed: nn.init.xavier_normal_(layer.weight)
            self.body.extend([layer, nn.LayerNorm(128, elementwise_affine=False)])
            self.body.append(nn.Tanh())  # The fault shows here.
        self.head = nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.body(x)) / 100
        # Fixed: return self.head(self.body(x))


torch.manual_seed(0)
inputs = torch.randn(64, 128)
print(skipscope.diagnose(Net(), inputs))
