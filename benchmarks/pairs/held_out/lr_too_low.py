"""Steps that are too small."""

import itertools

from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adadelta, AdamW, lr_scheduler

from benchmarks.pairs.held_out.common import (
    WORDS,
    adam,
    beat_net,
    clouds,
    fabric_net,
    fabrics,
    genres,
    heartbeats,
    point_net,
    road_net,
    roads,
    sgd,
    tank_net,
    tanks,
    ticket_net,
    tickets,
)
from benchmarks.pairs.loops import backward, every, update
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, classification, detection, regression


@case("lr_too_low")
def milestones_in_epochs_counted_in_batches(fixed):
    """Milestones at the third and fourth epochs are passed after as many batches."""

    def step(model, optimizer, batch):
        loss = update(model, optimizer, batch)
        if epoch_ends() or not fixed:
            schedule.step()
        return loss

    model, epoch_ends = fabric_net(), every(40)
    optimizer = sgd(model, nesterov=True)
    schedule = lr_scheduler.MultiStepLR(optimizer, [3, 4])
    return classification(fabrics(), model, optimizer, 200, size=32, step=step)


@case("lr_too_low")
def linear_decay_over_number_of_epochs(fixed):
    """A linear decay to zero is given the number of epochs for the number of steps."""

    def step(model, optimizer, batch):
        loss = backward(model, batch)
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        model.zero_grad()
        return loss

    model = ticket_net()
    optimizer = AdamW(model.parameters(), 1e-2)
    schedule = lr_scheduler.PolynomialLR(optimizer, 160 if fixed else 4)
    return classification(tickets(), model, optimizer, 160, size=32, step=step)


@case("lr_too_low")
def own_decay_compounds(fixed):
    """A hand-written decay multiplies the current rate, and not the initial one, by its factor."""

    def step(model, optimizer, batch):
        factor = 0.99 ** next(count)
        for group in optimizer.param_groups:
            group["lr"] = (5e-3 if fixed else group["lr"]) * factor
        return update(model, optimizer, batch, F.binary_cross_entropy_with_logits)

    model, count = mlp(12, 32, 5), itertools.count()
    return detection(genres(), model, adam(model), 200, step=step)


@case("lr_too_low")
def warm_up_stepped_once_an_epoch(fixed):
    """A warm-up that is counted in batches is stepped only after each epoch."""

    def step(model, optimizer, batch):
        loss = update(model, optimizer, batch)
        if epoch_ends() or fixed:
            schedule.step()
        return loss

    model, epoch_ends = beat_net(), every(80)
    optimizer = sgd(model, 0.03)
    schedule = lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=100)
    return classification(heartbeats(), model, optimizer, 240, size=16, step=step)


@case("lr_too_low")
def word_vectors_under_timid_sgd(fixed):
    """Averaged word vectors are trained by plain SGD at a rate that is usual for Adam."""
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 24), nn.Linear(24, 5))
    return classification(tickets(), model, sgd(model, 2.0 if fixed else 3e-4, 0.0), 200)


@case("lr_too_low")
def rate_lowered_to_cure_nan(fixed):
    """The rate was cut to 1e-7 in the search for a NaN, and never put back."""
    model = road_net()
    return detection(roads(), model, adam(model, 1e-2 if fixed else 1e-7), 120, size=16)


@case("lr_too_low")
def one_rate_setting_for_every_optimizer(fixed):
    """A script passes its default rate of 0.001 to whichever optimiser is chosen, here Adadelta."""
    model = tank_net(cell=nn.RNN)
    return regression(tanks(), model, Adadelta(model.parameters(), 1.0 if fixed else 1e-3), 200, size=32)


@case("lr_too_low")
def groups_fall_back_to_backbone_rate(fixed):
    """The groups name their rate `learning_rate`, which is ignored in favour of the tiny default."""
    model, key = point_net(), "lr" if fixed else "learning_rate"
    groups = [
        {"params": model.points.parameters(), key: 3e-3},
        {"params": model.head.parameters(), key: 1e-2},
    ]
    return classification(clouds(), model, AdamW(groups, 2e-6), 120)


@case("lr_too_low")
def unused_warm_up_leaves_rate_at_zero(fixed):
    """Building a linear warm-up sets the rate to zero, and nothing steps it."""
    model = fabric_net(norm=nn.BatchNorm2d)
    optimizer = AdamW(model.parameters(), 5e-3)
    if not fixed:
        lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 100, 1))
    return classification(fabrics(), model, optimizer, 100, size=32)
