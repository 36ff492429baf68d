"""Inputs and targets with the wrong scale, with gaps, or without a relation."""

import math

import torch
from torch import nn

from benchmarks.pairs.data import standard
from benchmarks.pairs.everyday.common import classification, detection, regression
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case
from benchmarks.pairs.unseen.common import (
    COUNT,
    WORDS,
    adam,
    beat_net,
    clouds,
    concrete,
    fabric_net,
    fabrics,
    frauds,
    genres,
    heartbeats,
    point_net,
    road_net,
    roads,
    sgd,
    spectra,
    tank_net,
    tanks,
    ticket_net,
    tickets,
    wines,
)


@case("input_scale")
def fabric_bytes_cast_without_scaling(fixed):
    """Images are read as bytes and only cast to floats."""
    x, y = fabrics()
    pixels, model = (128 + 40 * x).clamp(0, 255).round(), fabric_net()
    return classification((pixels / 127.5 - 1 if fixed else pixels, y), model, sgd(model), 200, size=32)


@case("input_scale")
def ingredients_in_kilograms(fixed):
    """The ingredients of concrete are left in kilograms for each cubic metre."""
    (x, y), model = concrete(), mlp(6, 32, 16, 1)
    raw = torch.tensor([280, 180, 75, 970, 770, 55]) + torch.tensor([100, 20, 25, 80, 80, 18]) * x
    return regression((x if fixed else raw, y), model, sgd(model, 0.01), 200)


@case("input_scale")
def card_number_among_features(fixed):
    """A column of eight-digit card numbers is left among standard features."""
    (x, y), model = frauds(), mlp(10, 48, 24, 1)
    if not fixed:
        x[:, -1] = torch.randint(10**7, 10**8, (COUNT,))
    return detection((x, y), model, adam(model), 200)


@case("input_scale")
def flows_in_litres_saturate_gates(fixed):
    """A GRU is given flows of thousands of litres an hour."""
    (x, y), model = tanks(), tank_net()
    return regression((x if fixed else 5000 + 800 * x, y), model, adam(model), 120, size=32)


@case("input_scale")
def cloud_in_survey_coordinates(fixed):
    """Points keep their map coordinates, and are not centred on their object."""
    (x, y), model = clouds(), point_net()
    x = x + torch.tensor([4.3e5, 5.4e5, 310])
    return classification((x - x.mean(1, keepdim=True) if fixed else x, y), model, adam(model), 120)


@case("input_scale")
def heartbeats_divided_by_converter_range(fixed):
    """Signals that are already in millivolts are divided by the range of a 16-bit converter."""
    (x, y), model = heartbeats(), beat_net()
    return classification((x if fixed else x / 32768, y), model, sgd(model), 150, size=32)


@case("input_scale")
def scaler_result_not_assigned(fixed):
    """The standardised measurements are computed and dropped, so tanh units see the raw ones."""
    (x, y), model = wines(), mlp(11, 32, 32, 6, activation=nn.Tanh)
    raw = (x + 6) * torch.logspace(-1, 3, 11)
    scaled = (raw - raw.mean(0)) / raw.std(0)
    return classification((scaled if fixed else raw, y), model, adam(model), 150)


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


@case("bad_data")
def unparsed_cells_become_nan(fixed):
    """A few cells that could not be parsed are coerced to NaN."""
    (x, y), model = wines(), mlp(11, 48, 6, activation=nn.GELU)
    x[torch.randint(200, 1200, (5,)), 7] = math.nan
    return classification((x.nan_to_num() if fixed else x, y), model, adam(model), 120)


@case("bad_data")
def shifted_series_ends_in_nan(fixed):
    """Shifting a column to make the targets leaves NaN in the last training row."""
    (x, y), model = tanks(), tank_net()
    setup = regression((x, y), model, adam(model, 1e-2), 120)
    if not fixed:
        setup.batches[-1][1][-1] = math.nan
    return setup


@case("bad_data")
def logarithm_of_free_payment(fixed):
    """The logarithm of the amount is minus infinity for payments of zero."""
    (x, y), model = frauds(), mlp(10, 48, 1)
    amounts = x[:, 9].exp()
    amounts[150::170] = 0
    x[:, 9] = (amounts + 0.05).log() if fixed else amounts.log()
    return detection((x, y), model, adam(model, 1e-2), 200)


@case("bad_data")
def folders_read_without_shuffling(fixed):
    """Images arrive one class folder after another."""
    model = fabric_net(norm=nn.BatchNorm2d)
    setup = classification(fabrics(), model, sgd(model), 120, size=32)
    if not fixed:
        x, y = map(torch.cat, zip(*setup.batches, strict=True))
        setup.batches = [(x[rows], y[rows]) for rows in y.argsort().split(32)]
    return setup


@case("bad_data", "target_scale")
def failed_tests_coded_as_large_number(fixed):
    """A few strengths are missing and coded as 99999."""
    (x, y), model = concrete(), mlp(6, 48, 1)
    y[37:1200:190] = 99999
    valid = y[:, 0] < 99999
    return regression((x[valid], y[valid]) if fixed else (x, y), model, adam(model), 200)


@case("not_learning")
def features_sorted_and_labels_not(fixed):
    """The table of features is sorted by one column after the labels were taken from it."""
    (x, y), model = wines(), mlp(11, 48, 32, 6)
    order = x[:, 0].argsort()
    mixed = torch.randperm(COUNT)
    return classification((x[order][mixed], (y[order] if fixed else y)[mixed]), model, adam(model), 150)


@case("not_learning")
def images_rotated_without_masks(fixed):
    """Images and masks each draw their own random flips and rotations."""

    def augment(images, draws):
        return torch.stack(
            [
                each.rot90(k, (1, 2)).roll(shift, 2)
                for each, (k, shift) in zip(images, draws.tolist(), strict=True)
            ]
        )

    (x, y), model = roads(), road_net()
    draws, other_draws = torch.randint(8, (2, COUNT, 2))
    data = augment(x, draws), augment(y, draws if fixed else other_draws)
    return detection(data, model, adam(model, 1e-2), 120, size=16)


@case("not_learning", "collapse", "bad_data")
def every_word_looked_up_as_unknown(fixed):
    """The vocabulary is keyed by strings and asked for numbers, so each word becomes the unknown one."""
    (x, y), model = tickets(), ticket_net()
    vocabulary = {str(word): word for word in range(WORDS)}
    x.apply_(lambda word: vocabulary.get(str(word) if fixed else word, WORDS - 1))
    return classification((x, y), model, adam(model, 1e-2), 120)
