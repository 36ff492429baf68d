"""The labels are shifted, and the loss shifts them again."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
text = (torch.randint(20, (32, 1)) + torch.arange(13)) % 20
inputs, labels = text[:, :-1], text[:, 1:]
model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 20))


def loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    # Fixed: return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


print(skipscope.diagnose(model, inputs, labels=labels, loss=loss))
