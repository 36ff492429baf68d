"""Small networks and losses that several pairs share."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import LETTERS, WORDS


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


def residual(*layers):
    return Net(lambda net, x: x + net.branch(x), branch=nn.Sequential(*layers))


def scalar(model):
    """The model, with the axis of its single output removed."""
    return nn.Sequential(model, nn.Flatten(0))


def gated_mlp(inputs, outputs, depth=2):
    """A residual network of pre-norm SwiGLU blocks."""

    def run(net, x):
        gate, value = net.up(net.norm(x)).chunk(2, -1)
        return x + net.down(F.silu(gate) * value)

    blocks = [
        Net(run, norm=nn.RMSNorm(32), up=nn.Linear(32, 96), down=nn.Linear(48, 32)) for _ in range(depth)
    ]
    return nn.Sequential(nn.Linear(inputs, 32), *blocks, nn.Linear(32, outputs))


def image_net(outputs=10, norm=nn.Identity):
    """Two strided convolutions and a dense head, for images of 8 by 8 pixels."""
    layers = [m for a, b in ((1, 12), (12, 24)) for m in (nn.Conv2d(a, b, 3, 2, 1), norm(b), nn.ReLU())]
    body = nn.Sequential(*layers, nn.Flatten())
    return Net(lambda net, x: net.head(net.body(x)), body=body, head=mlp(96, 48, outputs))


def stripe_net(outputs=4):
    body = [nn.Conv2d(1, 12, 3), nn.SiLU(), nn.Conv2d(12, 16, 3, 2), nn.SiLU()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, outputs))


def u_net(outputs=1):
    def run(net, x):
        fine = F.relu(net.stem(x))
        return net.head(torch.cat([fine, F.relu(net.up(F.relu(net.down(fine))))], 1))

    down, up = nn.Conv2d(8, 12, 2, 2), nn.ConvTranspose2d(12, 8, 2, 2)
    return Net(run, stem=nn.Conv2d(1, 8, 3, padding=1), down=down, up=up, head=nn.Conv2d(16, outputs, 1))


def cloud_net(outputs=3):
    return Net(
        lambda net, x: net.head(net.points(x).mean(1)), points=mlp(3, 32, 32), head=mlp(32, 32, outputs)
    )


def motif_net(outputs=3):
    return nn.Sequential(
        nn.Conv1d(4, 24, 6), nn.GELU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(24, outputs)
    )


def sequence_cnn(inputs=3, outputs=4):
    body = nn.Sequential(nn.Conv1d(inputs, 16, 3), nn.ReLU(), nn.Conv1d(16, 16, 3), nn.ReLU(), nn.Flatten())
    return Net(lambda net, x: net.head(net.body(x.mT)), body=body, head=nn.Linear(96, outputs))


def sequence_lstm(inputs=3, outputs=4):
    rnn = nn.LSTM(inputs, 32, batch_first=True)
    return Net(lambda net, x: net.head(net.rnn(x)[1][0][-1]), rnn=rnn, head=nn.Linear(32, outputs))


def word_bag(outputs=4):
    return nn.Sequential(nn.EmbeddingBag(WORDS, 24), nn.Linear(24, 32), nn.GELU(), nn.Linear(32, outputs))


def request_net(outputs=4):
    def run(net, x):
        return net.head(net.conv(net.words(x).mT).amax(-1))

    conv = nn.Conv1d(16, 32, 3, padding=1)
    return Net(run, words=nn.Embedding(WORDS, 16), conv=conv, head=mlp(32, 32, outputs))


def word_gru(outputs=3):
    rnn, head = nn.GRU(16, 32, batch_first=True), nn.Linear(32, outputs)
    return Net(
        lambda net, x: net.head(net.rnn(net.words(x))[0]), words=nn.Embedding(WORDS, 16), rnn=rnn, head=head
    )


def initialized(model, initialize):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            initialize(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def word_loss(logits, labels):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))


def token_loss(logits, labels):
    return F.cross_entropy(logits.mT, labels)


def play(probabilities, best):
    """The log-probabilities of sampled actions, and their advantages."""
    actions = torch.multinomial(probabilities.detach(), 1)
    rewards = (actions[:, 0] == best).float()
    return probabilities.gather(1, actions)[:, 0].log(), rewards - rewards.mean()


def dice(probabilities, masks):
    return (2 * (probabilities * masks).sum() + 1) / (probabilities.sum() + masks.sum() + 1)
