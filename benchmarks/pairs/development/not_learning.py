"""Targets that the model cannot work out from its inputs."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.pairs.data import COUNT, WORDS, clouds, motifs, requests, split, standard, waves
from benchmarks.pairs.networks import Net, cloud_net, forecaster, mlp, motif_net, request_net
from benchmarks.pairs.registry import Setup, accuracy, case, classification, r_squared


@case("not_learning", fitted=True)
def inputs_shuffled_without_labels(fixed):
    """The inputs are shuffled and the labels are not."""
    x = torch.randn(13_184, 16)
    y = (x @ torch.randn(16, 5)).argmax(1)
    order = torch.randperm(len(x))
    batches, test = split(x[order], y[order] if fixed else y)
    model = mlp(16, 64, 5)
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 200, accuracy(test))


@case("not_learning", fitted=True)
def first_state_read_for_last(fixed):
    """A forecaster reads its GRU's first state, which has seen one number only."""
    series = waves(11, count=6784)
    batches, test = split(series[:, :-1], series[:, -1:])
    model = forecaster(-1 if fixed else 0)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 200, r_squared(test))


@case("not_learning", fitted=True)
def positions_not_encoded(fixed):
    """A transformer with no position embedding is asked whether the first token is above the last."""

    def run(net, x):
        h = net.tokens(x) + (net.places.weight if fixed else 0)
        return net.head(net.layer(h).mean(1))

    x = torch.rand(6784, 10).argsort(1)[:, :6]
    batches, test = split(x, (x[:, 0] > x[:, -1]).long())
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
    places = nn.Embedding(6, 32) if fixed else None
    model = Net(run, tokens=nn.Embedding(10, 32), places=places, layer=layer, head=nn.Linear(32, 2))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 150, accuracy(test))


@case("not_learning")
def activations_forgotten(fixed):
    """Three linear layers with nothing between them are asked whether a point lies within a sphere."""
    x = torch.randn(6784, 3)
    batches, test = split(x, (x.norm(dim=1) < 1.54).long())
    model = mlp(3, 32, 32, 2, activation=nn.ReLU if fixed else nn.Identity)
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 200, accuracy(test))


@case("not_learning")
def classes_numbered_within_each_batch(fixed):
    """Class names are numbered in order of appearance within each batch, so the numbers keep changing."""

    def renumbered(labels):
        order = list(dict.fromkeys(labels.tolist()))
        return torch.tensor([order.index(label) for label in labels.tolist()])

    batches, test = split(*motifs())
    batches = [(x, y if fixed else renumbered(y)) for x, y in batches]
    model = motif_net()
    return Setup(model, RMSprop(model.parameters(), 3e-3), batches, F.cross_entropy, 150, accuracy(test))


@case("not_learning")
def size_normalized_away(fixed):
    """Each point cloud is scaled to unit size, although its size is what is to be predicted."""
    sizes = 0.5 + torch.rand(1920, 1)
    x = clouds()[0]
    x = sizes[..., None] * x / x.std((1, 2), keepdim=True)
    batches, test = split(x / (x.std() if fixed else x.std((1, 2), keepdim=True)), standard(sizes))
    model = cloud_net(1)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 150, r_squared(test))


@case("not_learning")
def truncation_removes_answer(fixed):
    """Long texts are cut at the wrong end, which leaves out the words that decide the label."""
    x, y = requests()
    texts = torch.cat([torch.randint(5, WORDS, (len(x), 12)), x], 1)
    batches, test = split(texts[:, -10:] if fixed else texts[:, :10], y)
    model = request_net()
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("not_learning")
def vocabulary_built_for_each_sentence(fixed):
    """Words are numbered by a vocabulary that is built anew for every sentence."""
    x, y = requests()
    if not fixed:
        x = torch.rand(COUNT, WORDS).argsort(1).gather(1, x)
    model = request_net()
    return classification((x, y), model, Adam(model.parameters(), 3e-3), 120)
