"""Learning rates that are too high or too low, and updates that half precision spoils."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.pairs.data import (
    LETTERS,
    digits,
    prose,
    split,
    table,
    topics,
)
from benchmarks.pairs.networks import (
    Net,
    NetWithLoss,
    convolutions,
    language_model,
    letter_loss,
    mlp,
    small_cnn,
)
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    continues_text,
    first,
    r_squared,
)


@case("lr_too_high")
def summed_loss_with_rate_for_mean(fixed):
    """The squared error is summed over the batch, and SGD keeps a rate that suits its mean."""
    batches, test = split(*table(), size=128)
    model = mlp(8, 64, 64, 1)
    optimizer = SGD(model.parameters(), 0.03 / 128 if fixed else 0.03, 0.9)
    return Setup(model, optimizer, batches, nn.MSELoss(reduction="sum"), 250, r_squared(test))


@case("lr_too_high")
def rmsprop_with_rate_for_sgd(fixed):
    """A denoising autoencoder moves from SGD to RMSprop, and keeps its rate of 0.1."""
    x = digits(1, 8, 8)[0]
    clean = (x - x.min()) / (x.max() - x.min())
    batches, test = split(x + 0.3 * torch.randn_like(x), clean, size=32)
    down = [*convolutions(1, 16), nn.Conv2d(16, 16, 4, 2, 1), nn.ReLU()]
    model = nn.Sequential(*down, nn.ConvTranspose2d(16, 8, 2, 2), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    optimizer = RMSprop(model.parameters(), 2e-3 if fixed else 0.1)
    learned = r_squared(test, pick=torch.sigmoid)
    return Setup(model, optimizer, batches, F.binary_cross_entropy_with_logits, 250, learned)


@case("lr_too_high")
def one_group_with_mistyped_rate(fixed):
    """The rate of a language model's transformer layers is typed as 3e-1 for 3e-3."""
    batches, test = split(*prose(), size=32)
    model = language_model(2)
    rest = [p for part in (model.letters, model.places, model.head) for p in part.parameters()]
    groups = [{"params": rest}, {"params": model.layers.parameters(), "lr": 3e-3 if fixed else 3e-1}]
    return Setup(model, AdamW(groups, 1e-2), batches, letter_loss, 120, continues_text(test))


@case("lr_too_low")
def sgd_with_rate_for_adam(fixed):
    """Plain SGD is given the rate of 3e-4 that is customary for Adam."""
    batches, test = split(*digits(1, 8, 8))
    model = small_cnn()
    optimizer = SGD(model.parameters(), 0.15 if fixed else 3e-4)
    return Setup(model, optimizer, batches, nn.CrossEntropyLoss(), 250, accuracy(test))


@case("lr_too_low")
def fine_tuning_rate_from_scratch(fixed):
    """Two towers that match the halves of an image start from scratch, at rates meant for fine-tuning."""

    def run(net, x):
        return F.normalize(net.top(x[:, :32])), F.normalize(net.bottom(x[:, 32:]))

    def loss(codes, places):
        logits = codes[0] @ codes[1].T / 0.1
        return (F.cross_entropy(logits, places) + F.cross_entropy(logits.T, places)) / 2

    def finds_partner(model):
        top, bottom = model(test[0][:64])
        return ((top @ bottom.T).topk(5).indices == torch.arange(64)[:, None]).any(1).float().mean()

    x = digits(64)[0]
    batches, test = split(x, torch.arange(len(x)) % 64)
    model = Net(run, top=mlp(32, 64, 16), bottom=mlp(32, 64, 16))
    rates = (3e-3, 2e-3) if fixed else (5e-6, 2e-6)
    groups = [{"params": t.parameters(), "lr": lr} for t, lr in zip(model.children(), rates, strict=True)]
    return Setup(model, AdamW(groups), batches, loss, 250, Reaches(0.5, finds_partner))


@case("lr_too_low")
def warm_up_never_stepped(fixed):
    """Building a warm-up sets the rate to its first value, where it stays. The loss ranks all pairs."""

    def loss(scores, relevance):
        above = relevance > relevance.T
        return F.softplus(scores.T - scores)[above].mean()

    def orders_pairs(model):
        scores = model(test[0])
        return (scores > scores.T)[test[1] > test[1].T].float().mean()

    batches, test = split(*table())
    model = mlp(8, 64, 64, 1, activation=nn.GELU)
    optimizer = Adam(model.parameters(), 3e-3)
    if not fixed:
        torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1e-4, total_iters=50)
    return Setup(model, optimizer, batches, loss, 200, Reaches(0.85, orders_pairs))


@case("low_precision")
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


@case("low_precision")
def half_precision_rmsprop(fixed):
    """In half precision, RMSprop's epsilon and its small squared gradients are both zero."""
    x, y = table()
    dtype = torch.float32 if fixed else torch.float16
    batches, test = split(x.to(dtype), y)
    model = mlp(8, 64, 64, 1, activation=nn.SiLU).to(dtype)

    def loss(outputs, targets):
        return F.mse_loss(outputs.float(), targets)

    return Setup(model, RMSprop(model.parameters(), 3e-3), batches, loss, 300, r_squared(test))


@case("low_precision")
def halved_weights_in_place_of_autocast(fixed):
    """A text classifier is converted with `half()` for AdamW. The fixed one uses autocast."""

    def run(net, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=fixed):
            return net.head(net.letters(x).mean(1)).float()

    batches, test = split(*topics())
    model = NetWithLoss(run, F.cross_entropy, letters=nn.Embedding(len(LETTERS), 32), head=mlp(32, 32, 4))
    model = model if fixed else model.half()
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, None, 150, accuracy(test, pick=first))
