"""Weights whose number format cannot hold the optimiser's steps."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.pairs.data import LETTERS, WORDS, digits, split, table, topics
from benchmarks.pairs.networks import Net, NetWithLoss, mlp, token_loss
from benchmarks.pairs.registry import Setup, accuracy, case, first, r_squared


@case("low_precision", fitted=True, reported=True)
def half_precision_adam(fixed):
    """Adam's default epsilon is zero in half precision, so the first step divides by zero."""
    x, y = digits(64)
    batches, test = split(x.half(), y)
    model = mlp(64, 64, 64, 10).half()
    optimizer = Adam(model.parameters(), 1e-3, eps=1e-4 if fixed else 1e-8)
    return Setup(model, optimizer, batches, F.cross_entropy, 150, accuracy(test))


@case("low_precision", fitted=True)
def bfloat16_embeddings_lose_updates(fixed):
    """The embeddings of a recommender are kept in bfloat16, where Adam's steps round to nothing."""

    def run(net, x):
        return (net.users(x[:, 0]) * net.items(x[:, 1])).sum(1).float()

    x = torch.randint(30, (13_184, 2))
    tastes, traits = 1 + 0.3 * torch.randn(2, 30, 4)
    batches, test = split(x, (tastes[x[:, 0]] * traits[x[:, 1]]).sum(1), size=256)
    model = Net(run, users=nn.Embedding(30, 4), items=nn.Embedding(30, 4))
    for weight in model.parameters():
        nn.init.normal_(weight, 1.0, 0.1)
    model.to(torch.float32 if fixed else torch.bfloat16)
    return Setup(model, Adam(model.parameters(), 1e-3), batches, F.mse_loss, 1000, r_squared(test))


@case("low_precision", fitted=True)
def half_precision_rmsprop(fixed):
    """In half precision, RMSprop's epsilon and its small squared gradients are both zero."""
    x, y = table()
    dtype = torch.float32 if fixed else torch.float16
    batches, test = split(x.to(dtype), y)
    model = mlp(8, 64, 64, 1, activation=nn.SiLU).to(dtype)

    def loss(outputs, targets):
        return F.mse_loss(outputs.float(), targets)

    return Setup(model, RMSprop(model.parameters(), 3e-3), batches, loss, 300, r_squared(test))


@case("low_precision", fitted=True)
def halved_weights_in_place_of_autocast(fixed):
    """A text classifier is converted with `half()` for AdamW. The fixed one uses autocast."""

    def run(net, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=fixed):
            return net.head(net.letters(x).mean(1)).float()

    batches, test = split(*topics())
    model = NetWithLoss(run, F.cross_entropy, letters=nn.Embedding(len(LETTERS), 32), head=mlp(32, 32, 4))
    model = model if fixed else model.half()
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, None, 150, accuracy(test, pick=first))


@case("low_precision")
def landmarks_refined_in_bfloat16(fixed):
    """A map's landmarks, some units from the origin, are refined in bfloat16, which drops small steps."""

    def run(net, x):
        return (net.places(x[:, 0]) - net.places(x[:, 1])).float() - (guess[x[:, 0]] - guess[x[:, 1]])

    guess = (2 * torch.randn(30, 3)).bfloat16().float()
    errors, pairs = 0.25 * torch.randn(30, 3), torch.randint(30, (2432, 2))
    batches, test = split(pairs, errors[pairs[:, 0]] - errors[pairs[:, 1]])
    places = nn.Embedding.from_pretrained(guess.clone(), freeze=False)
    model = Net(run, places=places if fixed else places.bfloat16())
    return Setup(model, Adam(model.parameters(), 2e-3), batches, F.mse_loss, 500, r_squared(test, 0.85))


@case("low_precision")
def bfloat16_weights_under_plain_sgd(fixed):
    """A network is fine-tuned by SGD with its weights in bfloat16, where the late, small steps are lost."""

    def run(net, x):
        return net.body(x.to(net.body[0].weight.dtype)).float()

    x = torch.randn(2432, 32)
    body = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    for layer in body[::2]:
        nn.init.orthogonal_(layer.weight)
    with torch.no_grad():
        batches, test = split(x, body(x) + x @ torch.randn(32, 32) / 32)
    model = Net(run, body=body if fixed else body.bfloat16())
    return Setup(model, SGD(model.parameters(), 0.04), batches, F.mse_loss, 600, r_squared(test, 0.97))


@case("low_precision")
def pretrained_vectors_in_bfloat16(fixed):
    """Word vectors are tuned under a frozen head in the bfloat16 of their file, which drops most steps."""

    def run(net, x):
        return net.head(net.words(x).float())

    x = torch.randint(WORDS, (1920, 6))
    batches, test = split(x, torch.randint(4, (WORDS,))[x])
    words = nn.Embedding(WORDS, 16).to(torch.float32 if fixed else torch.bfloat16)
    model = Net(run, words=words, head=nn.Linear(16, 4).requires_grad_(False))
    return Setup(model, Adam(words.parameters(), 1e-3), batches, token_loss, 2000, accuracy(test, 0.9))


@case("low_precision")
def item_scores_in_bfloat16(fixed):
    """A table of item scores near 4 is refined in bfloat16, where steps of 0.003 round to nothing."""

    def run(net, x):
        return net.scores(x).float().mean(1)

    x, truth = torch.randint(40, (1664, 2)), 4 + 0.3 * torch.randn(40, 1)
    batches, test = split(x, truth[x].mean(1))
    scores = nn.Embedding.from_pretrained(truth + 0.3 * torch.randn(40, 1), freeze=False)
    model = Net(run, scores=scores).to(torch.float32 if fixed else torch.bfloat16)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 400, r_squared(test))
