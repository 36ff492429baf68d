"""Layers of attention follow one another, without skip connections."""

import torch
from torch import nn

import skipscope


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
        self.norm = nn.LayerNorm(64)

    def forward(self, x):
        return self.norm(self.attention(x, x, x)[0])
        # Fixed: return self.norm(x + self.attention(x, x, x)[0])


torch.manual_seed(0)
inputs = torch.randn(32, 8, 64)
model = nn.Sequential(*(Block() for _ in range(4)), nn.Linear(64, 10))
print(skipscope.diagnose(model, inputs))
