"""Sequences whose tokens become alike."""

import torch
from torch import nn
from torch.optim import Adam

from benchmarks.pairs.data import COUNT, WORDS
from benchmarks.pairs.networks import Net, word_loss
from benchmarks.pairs.registry import case, classification


@case("token_collapse", "collapse")
def attention_stack_without_shortcuts(fixed):
    """A tagger stacks four attention layers with no shortcuts, which average its tokens into one."""

    def run(net, x):
        h = net.words(x)
        for attention, norm in zip(net.layers, net.norms, strict=True):
            mixed = attention(h, h, h, need_weights=False)[0]
            h = norm(h + mixed if fixed else mixed)
        return net.head(h)

    x = torch.randint(1, WORDS, (COUNT, 8))
    layers = nn.ModuleList(nn.MultiheadAttention(16, 2, batch_first=True) for _ in range(4))
    norms = nn.ModuleList(nn.LayerNorm(16) for _ in layers)
    model = Net(run, words=nn.Embedding(WORDS, 16), layers=layers, norms=norms, head=nn.Linear(16, 4))
    return classification((x, x % 4), model, Adam(model.parameters(), 3e-3), 100, word_loss, size=16)
