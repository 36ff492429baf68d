"""Rates, number formats, and runs that go wrong after a good start."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RAdam, RMSprop

from benchmarks.pairs.common.common import fields, pretrained
from benchmarks.pairs.data import digits, split, standard
from benchmarks.pairs.everyday.common import (
    COUNT,
    causal,
    classification,
    customers,
    demand,
    detection,
    entities,
    generation,
    houses,
    image_net,
    lesions,
    motions,
    regression,
    sequence_lstm,
    spirals,
    transformer,
    u_net,
    word_loss,
)
from benchmarks.pairs.networks import Net, convolutions, dice, mlp
from benchmarks.pairs.rare.common import arm, counting, gated_mlp, motif_net, motifs
from benchmarks.pairs.registry import case


@case("lr_too_high")
def adam_swapped_in_at_rate_of_sgd(fixed):
    """An image classifier's optimiser is changed to Adam, and the rate stays at 0.1."""
    model = nn.Sequential(*convolutions(1, 8), image_net())
    model[-1].body[0] = nn.Conv2d(8, 12, 3, 2, 1)
    return classification(
        digits(1, 8, 8), model, Adam(model.parameters(), 3e-3 if fixed else 0.1), 150, size=32
    )


@case("lr_too_high")
def momentum_regression_overshoots(fixed):
    """A price regression under SGD with Nesterov momentum has a rate at which it blows up."""
    model = mlp(7, 128, 64, 1)
    return regression(
        houses(), model, SGD(model.parameters(), 0.01 if fixed else 0.5, 0.9, nesterov=True), 200
    )


@case("lr_too_high")
def rate_scaled_twice_by_batch_size(fixed):
    """A transformer's rate is multiplied by the batch size in the settings and again in the script."""
    model = transformer(causal)
    optimizer = AdamW(model.parameters(), 3e-3 if fixed else 3e-3 * 32 * 32, (0.9, 0.95))
    return generation(counting(), model, optimizer, 130, size=32)


@case("lr_too_high")
def forecaster_keeps_rate_of_lbfgs(fixed):
    """A recurrent forecaster keeps the rate of 0.8 of an L-BFGS tutorial under RMSprop."""
    model = sequence_lstm(1, 1)
    return regression(demand(), model, RMSprop(model.parameters(), 3e-3 if fixed else 0.8), 200)


@case("lr_too_high")
def pixel_errors_summed_under_sgd(fixed):
    """A denoiser's squared errors are summed over pixels and images, at a rate that suits their mean."""
    model = u_net()
    loss = nn.MSELoss(reduction="mean" if fixed else "sum")
    return regression(fields(), model, SGD(model.parameters(), 0.02, 0.9), 100, loss, size=16)


@case("lr_too_high")
def fine_tuning_at_rate_of_linear_probe(fixed):
    """A whole pretrained network is tuned at the rate that suited its head alone."""
    x, y = digits(64)
    model = pretrained(mlp(64, 64, 64, 64, 64, 2), split(x, y % 2)[0], steps=40)
    model[-1] = nn.Linear(64, 10)
    return classification((x, y), model, AdamW(model.parameters(), 3e-3 if fixed else 0.2), 250)


@case("lr_too_high")
def betas_first_value_taken_for_rate(fixed):
    """A segmenter's rate is read from the setting for Adam's first beta, which is 0.5."""
    model = u_net()
    optimizer = Adam(model.parameters(), 3e-3 if fixed else 0.5, betas=(0.5, 0.999))

    def loss(logits, masks):
        return 1 - dice(logits.sigmoid(), masks)

    return detection(lesions(), model, optimizer, 150, loss, size=16)


@case("lr_too_high")
def actor_saturates_at_high_rate(fixed):
    """A controller that ends in tanh is driven to its bounds by the first few steps."""
    x, y = arm()
    model = mlp(3, 96, 96, 2).append(nn.Tanh())
    return regression((x, (y / 2).tanh()), model, Adam(model.parameters(), 2e-3 if fixed else 0.1), 200)


@case("lr_too_low")
def plain_sgd_at_default_rate(fixed):
    """An LSTM classifier is trained by SGD with its defaults, a rate of 0.001 and no momentum."""
    model = sequence_lstm()
    optimizer = SGD(model.parameters(), 0.1, 0.9) if fixed else SGD(model.parameters())
    return classification(motions(), model, optimizer, 200)


@case("lr_too_low")
def rate_given_value_of_weight_decay(fixed):
    """A motif finder's rate is set from the value that was meant for its weight decay."""
    model, decay = motif_net(), 1e-6
    optimizer = Adam(model.parameters(), 5e-3 if fixed else decay, weight_decay=decay)
    return classification(motifs(), model, optimizer, 200)


@case("lr_too_low")
def factorization_at_rate_for_bert(fixed):
    """User and item embeddings start from scratch at a fine-tuning recipe's rate of 2e-5."""

    def run(net, x):
        return (net.users(x[:, 0]) * net.items(x[:, 1])).sum(1)

    x, tastes = torch.randint(30, (COUNT, 2)), torch.randn(2, 30, 3)
    y = standard((tastes[0, x[:, 0]] * tastes[1, x[:, 1]]).sum(1))
    model = Net(run, users=nn.Embedding(30, 8), items=nn.Embedding(30, 8))
    for table in model.parameters():
        nn.init.normal_(table, std=0.3)
    return regression((x, y), model, AdamW(model.parameters(), 2e-2 if fixed else 2e-5), 400)


@case("lr_too_low")
def resumed_after_last_decay(fixed):
    """A new task is trained with an optimiser's saved state, whose rate had been cut four times."""
    model = gated_mlp(2, 3)
    saved = RAdam(model.parameters(), 1e-2 * 0.1**4).state_dict()
    optimizer = RAdam(model.parameters(), 1e-2)
    if not fixed:
        optimizer.load_state_dict(saved)
    return classification(spirals(), model, optimizer, 200)


@case("low_precision")
def halved_tagger_under_adamw(fixed):
    """A tagger is cast to half precision to save memory, where AdamW's epsilon is zero."""
    model = transformer(causal, 3) if fixed else transformer(causal, 3).half()

    def loss(logits, tags):
        return word_loss(logits.float(), tags)

    return classification(entities(), model, AdamW(model.parameters(), 3e-3), 150, loss, size=32)


@case("low_precision")
def calibration_gains_in_bfloat16(fixed):
    """Gains that start at one are kept in bfloat16, whose spacing there is more than twice each update."""
    x = torch.randn(COUNT, 12)
    y = x * (2 + torch.rand(12))
    gains = nn.Parameter(torch.ones(12, dtype=torch.float32 if fixed else torch.bfloat16))
    model = Net(lambda net, x: x * net.gains, gains=gains)
    return regression((x, y), model, Adam(model.parameters(), 3e-3), 1000, mark=0.9)


@case("diverging", "loss_mismatch")
def log_variance_runs_away(fixed):
    """A predicted log-variance enters the likelihood with the wrong sign, so it runs away."""

    def loss(outputs, targets):
        mean, log_variance = outputs.chunk(2, 1)
        return ((mean - targets) ** 2 * (-log_variance).exp() + (1 if fixed else -1) * log_variance).mean()

    model = mlp(7, 48, 48, 2)
    return regression(houses(), model, Adam(model.parameters(), 3e-3), 250, loss, pick=lambda out: out[:, :1])


@case("diverging", "overflow", "exploding_gradients")
def own_logistic_loss_fails_once_sure(fixed):
    """A hand-written logistic loss works until a probability rounds to one, and then gives NaN."""

    def loss(logits, labels):
        if fixed:
            return -(labels * F.logsigmoid(logits) + (1 - labels) * F.logsigmoid(-logits)).mean()
        p = logits.sigmoid()
        return -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()

    model = mlp(9, 64, 64, 1)
    return detection(customers(), model, Adam(model.parameters(), 5e-3), 250, loss)
