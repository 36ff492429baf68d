"""Targets that the output cannot reach, or that lie outside the loss's range."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, NAdam

from benchmarks.pairs.data import demand, digits, motifs, pendulum, reviews, split, squares, table
from benchmarks.pairs.networks import convolutions, mlp, motif_net, segmenter, sequence_cnn
from benchmarks.pairs.registry import Setup, case, f_score, r_squared, regression


@case("target_scale", fitted=True)
def sigmoid_decoder_standard_targets(fixed):
    """A decoder ends in a sigmoid, but its targets are standardised and lie mostly outside 0 to 1."""
    x = digits(64)[0]
    batches, test = split(x, (x - x.min()) / (x.max() - x.min()) if fixed else x)
    model = nn.Sequential(*mlp(64, 64, 16), *mlp(16, 64, 64), nn.Sigmoid())
    return Setup(model, Adam(model.parameters(), 3e-3), batches, nn.MSELoss(), 400, r_squared(test, 0.5))


@case("target_scale", fitted=True)
def prices_in_dollars(fixed):
    """Prices of some hundred thousand dollars are fitted as they are, under an absolute error."""
    x, y = table()
    batches, test = split(x, y if fixed else 400_000 + 90_000 * y)
    model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.GELU(), *mlp(64, 64, 1))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, nn.L1Loss(), 300, r_squared(test))


@case("target_scale", fitted=True)
def masks_of_0_and_255(fixed):
    """Masks are read from image files as 0 and 255, and given so to a binary cross-entropy."""
    images, masks = squares()
    batches = split(images, masks if fixed else 255 * masks, size=32)[0]
    model = segmenter()
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, f_score(split(images, masks)[1]))


@case("target_scale")
def binary_labels_counted_from_one(fixed):
    """Reviews are labelled 1 and 2, as in their file, and given so to a binary cross-entropy."""

    def loss(logits, labels):
        return (F.softplus(logits) - labels * logits).mean()

    x, y = reviews(words=60)
    batches = split(x, y.float() if fixed else y + 1.0)[0]
    model = nn.Sequential(nn.EmbeddingBag(60, 24, padding_idx=0), *mlp(24, 32, 1), nn.Flatten(0))
    return Setup(model, NAdam(model.parameters(), 1e-2), batches, loss, 200, f_score(split(x, y)[1], 0.85))


@case("target_scale")
def depth_in_millimeters(fixed):
    """Depth maps are read in millimetres, where the network's outputs suit metres."""
    images, masks = squares()
    batches, test = split(images, (2 - masks) * (1 if fixed else 1000), size=32)
    model = convolutions(1, 8, 8).append(nn.Conv2d(8, 1, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.smooth_l1_loss, 300, r_squared(test, 0.6))


@case("target_scale", "loss_mismatch")
def margin_loss_with_zero_labels(fixed):
    """A soft margin loss needs labels of -1 and 1 and is given 0 and 1, so negatives count for nothing."""
    x, y = motifs()
    labels = (y[:, None] == 0).float()
    batches, test = split(x, 2 * labels - 1 if fixed else labels)[0], split(x, labels)[1]
    model = motif_net(1)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.SoftMarginLoss(), 150, f_score(test))


@case("target_scale")
def relu_output_for_signed_velocities(fixed):
    """A dynamics model ends in a ReLU, and half of its targets are negative."""
    model = mlp(3, 64, 64, 2) if fixed else mlp(3, 64, 64, 2).append(nn.ReLU())
    return regression(pendulum(), model, Adam(model.parameters(), 3e-3), 200)


@case("target_scale")
def daily_returns_too_small(fixed):
    """A forecaster's targets are returns of a ten-thousandth, far below the noise of its own steps."""
    x, y = demand()
    model = sequence_cnn(1, 1)
    return regression((x, y if fixed else 1e-4 * y), model, Adam(model.parameters(), 3e-3), 200)
