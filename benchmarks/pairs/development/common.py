"""Tasks, networks and judges that several unseen pairs share."""

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import standard
from benchmarks.pairs.networks import Net
from benchmarks.pairs.registry import Reaches, Setup, trains

VOCABULARY = 40


def friedman(count=2432):
    """Ten standard features, and Friedman's first function of five of them."""
    x = torch.rand(count, 10)
    a, b, c, d, e = x[:, :5].T
    return standard(x), standard(10 * (torch.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e)


def tumors():
    """Thirty measurements in their own units, and whether each tumour is malignant."""
    x, y = load_breast_cancer(return_X_y=True)
    order = torch.randperm(len(x))
    return torch.tensor(x).float()[order], 1 - torch.tensor(y).float()[order]


def spirals(count=2432):
    """Points on the three arms of a spiral, and their arms."""
    y, radius = torch.randint(3, (count,)), 0.2 + 0.8 * torch.rand(count)
    angle = 7 * radius + 2 * torch.pi / 3 * y + 0.15 * torch.randn(count)
    return standard(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)), y


def chains(count=2432, length=12):
    """Tokens above zero that nine times in ten follow from the one before, and the next tokens."""
    successor = 1 + torch.randperm(VOCABULARY - 1)
    tokens = torch.randint(1, VOCABULARY, (count, length + 1))
    for i in range(length):
        tokens[:, i + 1] = torch.where(torch.rand(count) < 0.9, successor[tokens[:, i] - 1], tokens[:, i + 1])
    return tokens[:, :-1], tokens[:, 1:]


def reviews(count=2432, words=200):
    """Six to twelve words and then padding, and whether the words' hidden scores have a positive sum."""
    x = torch.randint(1, words, (count, 12)) * (torch.arange(12) < torch.randint(6, 13, (count, 1)))
    scores = F.pad(standard(torch.randn(words - 1)), (1, 0))
    return x, (scores[x].sum(1) > 0).long()


def entities(count=1920):
    """Ten tokens, and tags that mark the tokens 0 to 9 and the token after each."""
    x = torch.randint(VOCABULARY, (count, 10))
    return x, torch.where(x < 10, 1, 2 * F.pad(x < 10, (1, -1)))


def tones(count=1920, length=32):
    """Noisy tones of four pitches, and their pitches."""
    y = torch.randint(4, (count,))
    angles = 0.5 * (1 + y[:, None]) * torch.arange(length) + 2 * torch.pi * torch.rand(count, 1)
    return standard(angles.sin() + 0.3 * torch.randn(count, length)), y


def spots(count=1408):
    """Images of 8 by 8 pixels with one blurred spot, and its coordinates between -1 and 1."""
    centers = 1.6 * torch.rand(count, 2) - 0.8
    profiles = (-8 * (torch.linspace(-1, 1, 8) - centers[..., None]) ** 2).exp()
    return standard(profiles[:, :1, :, None] * profiles[:, 1:, None, :]), centers


def pendulum(count=2432):
    """A pendulum's state, and the torque between -1 and 1 that a controller applies."""
    angle, speed = torch.pi * (2 * torch.rand(count) - 1), torch.randn(count)
    torque = (1.5 * angle.sin() + speed * angle.cos()).tanh()
    return torch.stack([angle.cos(), angle.sin(), speed], 1), torque[:, None]


def residual(*layers):
    return Net(lambda net, x: x + net.branch(x), branch=nn.Sequential(*layers))


def transformer_layer():
    return nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True)


def token_gru(outputs=VOCABULARY):
    def run(net, x):
        return net.head(net.rnn(net.tokens(x))[0])

    rnn = nn.GRU(16, 32, batch_first=True)
    return Net(run, tokens=nn.Embedding(VOCABULARY, 16), rnn=rnn, head=nn.Linear(32, outputs))


def tone_net(outputs=4):
    body = [nn.Conv1d(1, 16, 7, 2), nn.ReLU(), nn.Conv1d(16, 24, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1)]
    return nn.Sequential(nn.Unflatten(1, (1, -1)), *body, nn.Flatten(), nn.Linear(24, outputs))


def token_loss(logits, labels):
    return F.cross_entropy(logits.mT, labels)


def pretrained(model, batches, loss=F.cross_entropy, steps=120):
    trains(Setup(model, torch.optim.Adam(model.parameters(), 5e-3), batches, loss, steps, bool))
    model.zero_grad()
    return model


def retrieves(test, mark=0.85):
    """The share of held-out examples whose nearest neighbour, by angle, has the same label."""

    def measure(model):
        codes = F.normalize(model(test[0]))
        return (test[1][(codes @ codes.T).fill_diagonal_(-2).argmax(1)] == test[1]).float().mean()

    return Reaches(mark, measure)
