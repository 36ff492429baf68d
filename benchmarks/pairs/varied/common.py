"""Generated tasks and small networks that the pairs of this group share."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import standard
from benchmarks.pairs.networks import Net
from benchmarks.pairs.registry import Reaches, whole

COUNT = 1664
TOKENS = 24


def clusters(classes=5, features=12):
    """Points from two opposite clusters for each class, so that no linear model separates them."""
    y = torch.randint(classes, (COUNT,))
    centers = torch.randn(classes, features)[y] * torch.randn(COUNT, 1).sign()
    return standard(centers + 0.4 * torch.randn(COUNT, features)), y


def sensors(outputs=1):
    """Six standard readings, and standard targets that depend smoothly on them."""
    x = torch.randn(COUNT, 6)
    mixed = x @ nn.init.orthogonal_(torch.empty(6, 6))
    return x, standard(mixed[:, :outputs].abs() + 0.5 * mixed[:, -outputs:].tanh())


def pulses():
    """Signals of one channel and 20 samples with a pulse somewhere, and which of four shapes it has."""
    shapes = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1], [-1, -1, 1, 1], [-1, -1, -1, -1]])
    y, places = torch.randint(4, (COUNT,)), torch.randint(17, (COUNT, 1)) + torch.arange(4)
    x = torch.zeros(COUNT, 20).scatter(1, places, shapes[y])
    return standard(x + 0.15 * torch.randn_like(x))[:, None], y


def reviews():
    """Ten tokens, most of them from the five that belong to the class, and the class of four."""
    y = torch.randint(4, (COUNT,))
    typical = 4 + 5 * y[:, None] + torch.randint(5, (COUNT, 10))
    return typical.where(torch.rand(COUNT, 10) < 0.7, torch.randint_like(typical, 1, TOKENS)), y


def chains():
    """Twelve tokens, each of which mostly follows from the one before, and the tokens that come next."""
    successor, tokens = 1 + torch.randperm(TOKENS - 1), [torch.randint(1, TOKENS, (COUNT,))]
    for _ in range(12):
        noise = torch.randint(1, TOKENS, (COUNT,))
        tokens.append(successor[tokens[-1] - 1].where(torch.rand(COUNT) < 0.8, noise))
    text = torch.stack(tokens, 1)
    return text[:, :-1], text[:, 1:]


def clouds():
    """Twelve points in space, and the axis along which they are stretched."""
    y = torch.randint(3, (COUNT,))
    return standard(torch.randn(COUNT, 12, 3) * (1 + 2 * F.one_hot(y)[:, None])), y


def roads():
    """Noisy images of 6 by 6 pixels with a bright row and a dark column, and each pixel's class of three."""
    lines = torch.arange(6) == torch.randint(6, (2, COUNT, 1))
    y = torch.where(lines[0][:, :, None], 1, 2 * lines[1][:, None, :])
    x = torch.tensor([0.0, 1, -1])[y][:, None]
    return standard(x + 0.25 * torch.randn_like(x)), y


def views():
    """Two noisy linear views of the same four causes, side by side, and the causes."""
    causes = torch.randn(COUNT, 4)
    x = torch.einsum("nc,vcf->nvf", causes, torch.randn(2, 4, 10))
    return standard(x + 0.1 * torch.randn_like(x)), causes


def pulse_features():
    layers = [nn.Conv1d(1, 16, 5, padding=2), nn.ReLU(), nn.Conv1d(16, 24, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten())


def pulse_net(outputs=4):
    return nn.Sequential(*pulse_features(), nn.Linear(24, outputs))


def review_net(outputs=4):
    return nn.Sequential(nn.EmbeddingBag(TOKENS, 24), nn.Linear(24, 32), nn.GELU(), nn.Linear(32, outputs))


def recurrent_language_model():
    def run(net, x):
        return net.head(net.rnn(net.embed(x))[0])

    rnn = nn.LSTM(16, 32, batch_first=True)
    return Net(run, embed=nn.Embedding(TOKENS, 16), rnn=rnn, head=nn.Linear(32, TOKENS))


def token_loss(outputs, targets):
    return F.cross_entropy(outputs.mT, targets)


def contrastive_loss(codes, _targets):
    """The cross-entropy of finding each example's second view among those of the batch."""
    left, right = F.normalize(codes, dim=-1).unbind(1)
    return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))


def two_towers(left, right):
    def run(net, x):
        return torch.stack([net.left(x[:, 0]), net.right(x[:, 1])], 1)

    return Net(run, left=left, right=right)


def retrieves(test, mark=0.6):
    """How often an example's first view is nearest to its own second view, among 64."""

    def measure(model):
        left, right = F.normalize(model(test[0][:64]), dim=-1).unbind(1)
        return ((left @ right.T).argmax(1) == torch.arange(64)).float().mean()

    return Reaches(mark, measure)


def pixel_accuracy(test, mark=0.9, pick=whole):
    return Reaches(mark, lambda model: (pick(model(test[0])).argmax(1) == test[1]).float().mean())


def pretrain(model, batches, loss=F.cross_entropy):
    """Trains a model for three epochs, and returns it with no gradients left."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in batches * 3:
        loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
