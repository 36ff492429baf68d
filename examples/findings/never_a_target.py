"""The end token is the pad token too."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
END = PAD = 0
# Fixed: END, PAD = 0, 1
rows = [torch.tensor([*range(start, start + 3 + start % 4), END]) for start in range(2, 34)]
tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
labels = tokens.masked_fill(tokens == PAD, -100)
model = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 40))


def loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


print(skipscope.diagnose(model, tokens, labels=labels, loss=loss))  # The fault shows here.
