"""Learning rates that are too high or too low, and steps that half precision loses."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.common.common import (
    WORDS,
    factors,
    fields,
    glyphs,
    melodies,
    melody_net,
    mixture,
    pendulum,
    requests,
    residual_mlp,
    retrieves,
    scalar,
    token_loss,
    yields,
)
from benchmarks.pairs.data import bandit, split
from benchmarks.pairs.networks import Net, convolutions, mlp, play
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    r_squared,
)


@case("lr_too_high")
def rate_and_decay_exchanged(fixed):
    """AdamW's rate of 0.003 and its weight decay of 0.3 are read from the settings in the wrong order."""
    batches, test = split(*glyphs())
    model = nn.Sequential(*convolutions(1, 8, 8), nn.Flatten(), *mlp(288, 32, 32, 4))
    rate, decay = (3e-3, 0.3) if fixed else (0.3, 3e-3)
    optimizer = AdamW(model.parameters(), rate, weight_decay=decay)
    return Setup(model, optimizer, batches, F.cross_entropy, 150, accuracy(test))


@case("lr_too_high")
def rate_of_clipped_recipe(fixed):
    """A language model takes its rate of 20 from a recipe that clips gradients, and does not clip."""
    batches, test = split(*melodies(), size=32)
    model = melody_net()
    optimizer = SGD(model.parameters(), 0.1 if fixed else 20, 0.9)
    return Setup(model, optimizer, batches, token_loss, 80, accuracy(test))


@case("lr_too_high")
def rate_left_at_end_of_sweep(fixed):
    """A range test leaves the optimiser at its last and highest rate, and training goes on from there."""
    batches, test = split(*pendulum())
    model = residual_mlp(3, 2)
    optimizer = SGD(model.parameters(), 0.02, 0.9, nesterov=True)
    if not fixed:
        optimizer.param_groups[0]["lr"] = 1.0
    return Setup(model, optimizer, batches, F.mse_loss, 150, r_squared(test, 0.85))


@case("lr_too_high")
def policy_rate_of_tabular_method(fixed):
    """A policy network keeps the step size of 0.5 of a tabular method, and settles on one action."""

    def loss(logits, best):
        log_probabilities, advantages = play(logits.softmax(-1), best)
        return -(log_probabilities * advantages).mean()

    batches, test = split(*bandit(), size=128)
    model = mlp(6, 32, 32, 4, activation=nn.ELU)
    optimizer = Adam(model.parameters(), 3e-3 if fixed else 0.5)
    return Setup(model, optimizer, batches, loss, 250, accuracy(test))


@case("lr_too_low")
def final_rate_used_as_peak(fixed):
    """A denoiser is trained throughout at the lowest rate of its cosine schedule, not at the peak."""
    batches, test = split(*fields(), size=32)
    body = [nn.Conv2d(1, 12, 4, 2, 1), nn.GELU(), nn.Conv2d(12, 12, 3, padding=1), nn.GELU()]
    model = nn.Sequential(*body, nn.ConvTranspose2d(12, 1, 4, 2, 1))
    optimizer = torch.optim.Adamax(model.parameters(), 5e-3 if fixed else 5e-6)
    return Setup(model, optimizer, batches, F.l1_loss, 150, r_squared(test))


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


@case("low_precision")
def half_precision_amsgrad(fixed):
    """A whole text model is cast to float16, where the epsilon of AMSGrad is zero."""
    batches, test = split(*requests(), size=32)
    body = [nn.Embedding(WORDS, 16, padding_idx=0), nn.Linear(16, 16), nn.GELU(), nn.Flatten()]
    model = nn.Sequential(*body, nn.Linear(128, 4)).to(torch.float32 if fixed else torch.float16)

    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    return Setup(model, Adam(model.parameters(), 5e-3, amsgrad=True), batches, loss, 120, accuracy(test))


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
def half_precision_denoiser(fixed):
    """A denoiser's weights are stored in float16, where AdamW's mean of squared gradients underflows."""

    def run(net, x):
        return x + net.body(x.to(net.body[0].weight.dtype)).float()

    clean = factors()
    batches, test = split(clean + 0.7 * torch.randn_like(clean), clean)
    model = Net(run, body=mlp(16, 48, 16, activation=nn.SiLU).to(torch.float32 if fixed else torch.float16))
    optimizer = AdamW(model.parameters(), 3e-3, betas=(0.9, 0.99))
    return Setup(model, optimizer, batches, F.mse_loss, 200, r_squared(test))
