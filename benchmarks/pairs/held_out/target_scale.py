"""Targets that the output cannot reach, or that lie outside the loss's range."""

from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from benchmarks.pairs.data import standard
from benchmarks.pairs.held_out.common import (
    adam,
    concrete,
    genres,
    road_net,
    roads,
    sgd,
    spectra,
    tank_net,
    tanks,
)
from benchmarks.pairs.loops import backward, every, validate
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, detection, regression


@case("target_scale")
def tank_levels_in_millimetres(fixed):
    """A recurrent network has to reach levels of a few thousand from a state within ±1."""
    (x, y), model = tanks(), tank_net(cell=nn.LSTM)
    return regression((x, y if fixed else 3200 + 600 * y), model, adam(model, 1e-2), 120, size=32)


@case("target_scale")
def strengths_in_psi_under_sgd(fixed):
    """Strengths of several thousand psi make the first gradients huge."""
    (x, y), model = concrete(), mlp(6, 40, 40, 1, activation=nn.ELU)
    return regression((x, y if fixed else 5200 + 1500 * y), model, sgd(model, 0.02), 200)


@case("target_scale", "loss_mismatch")
def sigmoid_kept_from_classifier(fixed):
    """A binary classifier becomes a regressor of standard levels, and keeps its sigmoid."""
    model = tank_net() if fixed else nn.Sequential(tank_net(), nn.Sigmoid())
    return regression(tanks(), model, adam(model, 1e-2), 100, size=32)


@case("target_scale")
def decoder_loop_adds_final_relu(fixed):
    """A loop puts a ReLU after each layer of an autoencoder, whose standard targets are signed."""
    model = mlp(20, 32, 12, 32, 20) if fixed else mlp(20, 32, 12, 32, 20).append(nn.ReLU())
    return regression(spectra(), model, adam(model), 150)


@case("target_scale")
def road_masks_scaled_twice(fixed):
    """Masks of zeros and ones go through the images' transform, which divides them by 255."""
    model = road_net()
    setup = detection(roads(), model, adam(model, 1e-2), 120, size=16)
    if not fixed:
        setup.batches = [(x, masks / 255) for x, masks in setup.batches]
    return setup


@case("target_scale", "bad_data", "loss_mismatch")
def genre_labels_normalized_like_inputs(fixed):
    """The labels are standardised along with the features, and so leave the logistic loss's range."""
    model = mlp(12, 48, 5)
    setup = detection(genres(), model, sgd(model, 0.1), 300)
    if not fixed:
        setup.batches = [(x, standard(labels)) for x, labels in setup.batches]
    return setup


@case("target_scale")
def raw_levels_inside_clipped_loop(fixed):
    """A sound loop clips and validates, on levels in the hundreds."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = backward(model.train(), batch, F.huber_loss)
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if epoch_ends():
            schedule.step(validate(model.eval(), [(x[:128], y[:128])], F.huber_loss))
        return loss

    (x, y), model, epoch_ends = tanks(), tank_net(), every(36)
    y, optimizer = y if fixed else 740 + 90 * y, adam(model, 1e-2)
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer)
    return regression((x[128:], y[128:]), model, optimizer, 108, F.huber_loss, size=32, step=step)
