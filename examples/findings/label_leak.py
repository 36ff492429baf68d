"""A language model's targets are not shifted, so each is the token that the model has just read."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope


def next_token_loss(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    # Fixed: return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


torch.manual_seed(0)
tokens = torch.randint(20, (64, 12))
model = nn.Sequential(nn.Embedding(20, 64), nn.Linear(64, 20))
print(skipscope.diagnose(model, tokens, labels=tokens, loss=next_token_loss))
