"""Small networks and losses that several pairs share."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import LETTERS


class Net(nn.Module):
    """Named parts, and a forward pass `run(self, x)` over them."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


class NetWithLoss(Net):
    """A `Net` that returns its output and, when given targets, its own `loss(output, targets)`."""

    def __init__(self, run, loss, **parts):
        super().__init__(run, **parts)
        self.loss = loss

    def forward(self, x, targets=None):
        output = self.run(self, x)
        return output, None if targets is None else self.loss(output, targets)


def mlp(*widths, activation=nn.ReLU):
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def convolutions(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU())])


def small_cnn():
    return nn.Sequential(*convolutions(1, 8, 16), nn.MaxPool2d(2), nn.Flatten(), *mlp(256, 64, 10))


def segmenter(classes=1):
    return nn.Sequential(*convolutions(1, 8, 8), nn.Conv2d(8, classes, 1))


def forecaster(position=-1):
    """A GRU over a series of numbers, with a head on its state at one position."""

    def run(net, x):
        return net.head(net.rnn(x[..., None])[0][:, position])

    return Net(run, rnn=nn.GRU(1, 32, batch_first=True), head=nn.Linear(32, 1))


def graph_net(nodes, features, outputs):
    def run(net, x):
        edges, h = x[..., :nodes], x[..., nodes:]
        for layer in net.layers:
            h = F.relu(layer(h + edges @ h))
        return net.head(h.mean(1))

    layers = nn.ModuleList([nn.Linear(features, 32), nn.Linear(32, 32)])
    return Net(run, layers=layers, head=mlp(32, 32, outputs))


def encoder(depth, batch_first=True):
    layers = (nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=batch_first) for _ in range(depth))
    return nn.ModuleList(layers)


def language_model(depth, causal=True):
    def run(net, x):
        length = x.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length) if causal else None
        h = net.letters(x) + net.places(torch.arange(length))
        for layer in net.layers:
            h = layer(h, mask)
        return net.head(h)

    letters, places = nn.Embedding(len(LETTERS), 32), nn.Embedding(16, 32)
    return Net(run, letters=letters, places=places, layers=encoder(depth), head=nn.Linear(32, len(LETTERS)))


def letter_loss(outputs, targets):
    return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def play(probabilities, best):
    """The log-probabilities of sampled actions, and their advantages."""
    actions = torch.multinomial(probabilities.detach(), 1)
    rewards = (actions[:, 0] == best).float()
    return probabilities.gather(1, actions)[:, 0].log(), rewards - rewards.mean()


def dice(probabilities, masks):
    return (2 * (probabilities * masks).sum() + 1) / (probabilities.sum() + masks.sum() + 1)
