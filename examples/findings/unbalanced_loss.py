"""A penalty on the logits is summed over the batch, while the cross-entropy is a mean."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope


def penalised_loss(logits, labels):
    fit = F.cross_entropy(logits, labels)
    return fit + logits.abs().sum()
    # Fixed: return fit + 0.01 * logits.abs().mean()


torch.manual_seed(0)
inputs = torch.randn(64, 32)
labels = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
print(skipscope.diagnose(model, inputs, labels=labels, loss=penalised_loss))
