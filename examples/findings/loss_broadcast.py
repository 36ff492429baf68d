"""The predictions have the shape (64, 1), and the targets have (64,)."""

import torch
from torch import nn

import skipscope


def squared_error(predictions, targets):
    return (predictions - targets).square().mean()
    # Fixed: return (predictions.squeeze(1) - targets).square().mean()


torch.manual_seed(0)
inputs = torch.randn(64, 32)
targets = inputs[:, :4].mean(1)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
print(skipscope.diagnose(model, inputs, labels=targets, loss=squared_error))
