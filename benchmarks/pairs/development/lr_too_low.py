"""Steps that are too small."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from benchmarks.pairs.data import (
    COUNT,
    WORDS,
    bandit,
    counting,
    digits,
    mixture,
    motions,
    rings,
    split,
    standard,
    table,
    yields,
)
from benchmarks.pairs.loops import every, update, validate
from benchmarks.pairs.networks import (
    Net,
    convolutions,
    mlp,
    play,
    scalar,
    sequence_cnn,
    sequence_lstm,
    small_cnn,
    word_gru,
)
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    classification,
    continues_text,
    r_squared,
    regression,
    retrieves,
)


@case("lr_too_low", fitted=True, reported=True)
def scheduler_stepped_every_batch(fixed):
    """A schedule meant for epochs is stepped after each batch, so the rate vanishes at once."""
    images = digits(1, 8, 8)[0]
    batches, test = split(F.avg_pool2d(images, 2), images)
    model = nn.Sequential(*convolutions(1, 16, 16), nn.Conv2d(16, 4, 3, padding=1), nn.PixelShuffle(2))
    optimizer, epochs = Adam(model.parameters(), 2e-3), 10
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, epochs // 2, 0.1)
    count = itertools.count(1)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        if not fixed or next(count) % len(batches) == 0:
            schedule.step()
        return loss

    return Setup(model, optimizer, batches, F.mse_loss, epochs * len(batches), r_squared(test, 0.4), step)


@case("lr_too_low", fitted=True)
def sgd_with_rate_for_adam(fixed):
    """Plain SGD is given the rate of 3e-4 that is customary for Adam."""
    batches, test = split(*digits(1, 8, 8))
    model = small_cnn()
    optimizer = SGD(model.parameters(), 0.15 if fixed else 3e-4)
    return Setup(model, optimizer, batches, nn.CrossEntropyLoss(), 250, accuracy(test))


@case("lr_too_low", fitted=True)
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


@case("lr_too_low", fitted=True)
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


@case("lr_too_low")
def mean_loss_divided_by_token_count(fixed):
    """A loss that already is a mean is divided by the number of tokens, which shrinks every step of SGD."""

    def loss(logits, labels):
        return F.cross_entropy(logits.mT, labels, reduction="sum" if fixed else "mean") / labels.numel()

    batches, test = split(*counting(), size=32)
    model = word_gru(WORDS)
    return Setup(model, SGD(model.parameters(), 0.5, 0.9), batches, loss, 150, continues_text(test))


@case("lr_too_low")
def layer_decay_too_steep(fixed):
    """A rate is multiplied by 0.01 for each layer from the top, where it should shrink by that share."""
    batches, test = split(*yields())
    model = scalar(mlp(6, 32, 32, 16, 1, activation=nn.SiLU))
    factor = 0.99 if fixed else 0.01
    layers = enumerate(reversed(model[0][::2]), 1)
    optimizer = AdamW([{"params": layer.parameters(), "lr": 5e-3 * factor**i} for i, layer in layers])
    return Setup(model, optimizer, batches, F.smooth_l1_loss, 250, r_squared(test))


@case("lr_too_low")
def rate_scaled_by_missing_batch_size(fixed):
    """A base rate is divided by a reference batch of 4,096, and never multiplied by the real batch."""

    def loss(codes, labels):
        codes = F.normalize(codes)
        own = torch.eye(len(codes), dtype=torch.bool)
        positives = (labels[:, None] == labels) & ~own
        return -(codes @ codes.T / 0.2).masked_fill(own, -1e4).log_softmax(1)[positives].mean()

    x, y = mixture()
    batches, test = split(torch.cat([x, torch.randn(len(x), 20)], 1), y)
    model = nn.Sequential(nn.Linear(32, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16))
    optimizer = SGD(model.parameters(), 3.2 * (64 if fixed else 1) / 4096, 0.9)
    return Setup(model, optimizer, batches, loss, 120, retrieves(test))


@case("lr_too_low")
def policy_gradient_with_timid_sgd(fixed):
    """A policy gradient uses plain SGD at a rate of 1e-3."""

    def loss(logits, best):
        log_probabilities, advantages = play(logits.softmax(1), best)
        return -(log_probabilities * advantages).mean()

    batches, test = split(*bandit())
    model = mlp(6, 32, 4, activation=nn.Tanh)
    return Setup(
        model, SGD(model.parameters(), 0.5 if fixed else 1e-3), batches, loss, 250, accuracy(test, 0.7)
    )


@case("lr_too_low", "clipping")
def clipped_before_unscaling(fixed):
    """Gradients are clipped while still scaled, so the scaler then shrinks them to almost nothing."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        if fixed:
            scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    model, scaler = sequence_cnn(), torch.amp.GradScaler("cpu")
    return classification(motions(), model, SGD(model.parameters(), 0.05, 0.9), 120, step=step)


@case("lr_too_low")
def plateau_schedule_fed_batch_losses(fixed):
    """A plateau schedule is given each batch's noisy loss, and not each epoch's validation loss."""

    def step(model, optimizer, batch):
        loss = update(model.train(), optimizer, batch)
        if not fixed:
            schedule.step(loss.item())
        elif epoch_ends():
            schedule.step(validate(model.eval(), [(x[:128], y[:128])]))
        return loss

    (x, y), model, epoch_ends = rings(), mlp(2, 64, 64, 4), every(60)
    optimizer = Adam(model.parameters(), 5e-3)
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    return classification((x[128:], y[128:]), model, optimizer, 360, size=32, step=step)


@case("lr_too_low")
def plain_sgd_at_default_rate(fixed):
    """An LSTM classifier is trained by SGD with its defaults, a rate of 0.001 and no momentum."""
    model = sequence_lstm()
    optimizer = SGD(model.parameters(), 0.1, 0.9) if fixed else SGD(model.parameters())
    return classification(motions(), model, optimizer, 200)


@case("lr_too_low")
def factorization_at_rate_for_bert(fixed):
    """User and item embeddings start from scratch at a fine-tuning recipe's rate of 2e-5."""

    def run(net, x):
        return (net.users(x[:, 0]) * net.items(x[:, 1])).sum(1)

    x, tastes = torch.randint(30, (COUNT, 2)), torch.randn(2, 30, 3)
    y = standard((tastes[0, x[:, 0]] * tastes[1, x[:, 1]]).sum(1))
    model = Net(run, users=nn.Embedding(30, 8), items=nn.Embedding(30, 8))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return regression((x, y), model, AdamW(model.parameters(), 2e-2 if fixed else 2e-5), 400)
