"""Outputs that start far too large."""

from torch import nn
from torch.optim import AdamW

from benchmarks.pairs.data import WORDS, melodies, split
from benchmarks.pairs.networks import mlp, residual, token_loss
from benchmarks.pairs.registry import Setup, case, continues_text


@case("oversized_head")
def tied_embedding_at_unit_scale(fixed):
    """A language model's head is tied to an embedding that keeps its standard deviation of 1."""
    batches, test = split(*melodies(), size=16)
    tokens, head = nn.Embedding(WORDS, 128), nn.Linear(128, WORDS, bias=False)
    if fixed:
        nn.init.normal_(tokens.weight, std=0.02)
    head.weight = tokens.weight
    block = residual(nn.LayerNorm(128), *mlp(128, 64, 128, activation=nn.GELU))
    model = nn.Sequential(tokens, block, nn.LayerNorm(128), head)
    return Setup(model, AdamW(model.parameters(), 5e-4), batches, token_loss, 80, continues_text(test))
