"""Networks that turn different inputs into the same features."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from benchmarks.pairs.data import WORDS, articles, mixture
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, classification


@case("collapse", "vanishing_gradients", "vanishing_activations")
def shortcut_overwritten_before_sum(fixed):
    """Each of eight blocks overwrites its input before adding it, so no shortcut is left."""

    def run(net, x):
        h = net.branch(x)
        return (x if fixed else h) + h

    blocks = [Net(run, branch=mlp(32, 32, 32)) for _ in range(8)]
    model = nn.Sequential(nn.Linear(12, 32), *blocks, nn.Linear(32, 5))
    return classification(mixture(), model, SGD(model.parameters(), 0.02, 0.9), 150)


@case("collapse", "vanishing_gradients")
def state_read_after_long_padding(fixed):
    """A recurrent classifier reads its state after fifty steps of padding, and not at the last word."""

    def run(net, x):
        states = net.rnn(net.words(x))[0]
        return net.head(states[torch.arange(len(x)), (x > 0).sum(1) - 1 if fixed else -1])

    x, y = articles()
    rnn = nn.LSTM(12, 24, batch_first=True)
    model = Net(run, words=nn.Embedding(WORDS, 12, padding_idx=0), rnn=rnn, head=nn.Linear(24, 4))
    return classification((F.pad(x, (0, 50)), y), model, Adam(model.parameters(), 5e-3), 100, size=32)
