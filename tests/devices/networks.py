"""A small network and its data, for the tests of devices."""

import torch
from torch import nn

INPUTS = torch.randn(32, 16, generator=torch.Generator().manual_seed(1))
LABELS = INPUTS[:, :4].argmax(1)


def mlp(depth, dropout=0.0):
    """With 12 or more hidden layers it collapses."""
    torch.manual_seed(0)
    noise = [nn.Dropout(dropout)] if dropout else []
    hidden = (part for _ in range(depth) for part in (nn.Linear(16, 16), nn.ReLU(), *noise))
    return nn.Sequential(*hidden, nn.Linear(16, 4))


def codes(diagnosis):
    return diagnosis.verdict, [(each.code, each.layer) for each in diagnosis.findings]
