"""Faults of the inputs and the targets."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, NAdam

from benchmarks.pairs.common.common import pendulum, request_net, requests, residual_mlp
from benchmarks.pairs.data import digits, rows, split, standard
from benchmarks.pairs.everyday.common import (
    COUNT,
    TERMS,
    classification,
    customers,
    demand,
    detection,
    houses,
    image_net,
    lesions,
    motions,
    regression,
    sequence_cnn,
    sequence_lstm,
    u_net,
)
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.rare.common import arm, gated_mlp, stripes
from benchmarks.pairs.registry import Setup, case, f_score, r_squared
from benchmarks.pairs.varied.common import review_net, reviews


@case("input_scale")
def floor_area_beside_room_counts(fixed):
    """A table of houses is used as it was read, with areas in square feet and years of building."""
    x, y = houses()
    raw = x * torch.tensor([600, 1, 1, 25, 4000, 0.5, 2]) + torch.tensor([2000, 3, 2, 1975, 15000, 1, 5])
    model = mlp(7, 64, 32, 1)
    inputs = (raw - raw.mean(0)) / raw.std(0) if fixed else raw
    return regression((inputs, y), model, Adam(model.parameters(), 3e-3), 250)


@case("input_scale")
def scans_in_hounsfield_units(fixed):
    """Scans reach a segmenter in Hounsfield units, with no window and no scaling."""
    x, masks = lesions()
    scans, model = 250 * x - 600, u_net()
    optimizer = SGD(model.parameters(), 0.05, 0.9)
    return detection((standard(scans) if fixed else scans, masks), model, optimizer, 150, size=16)


@case("input_scale")
def raw_index_levels_into_lstm(fixed):
    """An LSTM's targets are scaled, while its inputs stay at index levels of some thousands."""
    x, y = demand()
    model = sequence_lstm(1, 1)
    return regression((x if fixed else 3200 + 150 * x, y), model, Adam(model.parameters(), 1e-2), 150)


@case("input_scale")
def brain_waves_in_volts(fixed):
    """An EEG reader returns volts, so the signals are some hundred-thousandths in size."""
    x, y = motions()
    volts, model = 2e-5 * x, sequence_cnn()
    return classification(
        (volts / volts.std() if fixed else volts, y), model, AdamW(model.parameters(), 2e-3), 150
    )


@case("input_scale")
def account_balance_with_heavy_tail(fixed):
    """One column of a churn table is a balance that runs into the millions."""
    x, y = customers()
    balance = (10 + 1.5 * x[:, 8]).exp()
    x[:, 8] = standard(balance.log()) if fixed else balance
    model = mlp(9, 48, 48, 1, activation=nn.ELU)
    return detection((x, y), model, NAdam(model.parameters(), 3e-3), 250)


@case("input_scale")
def sixteen_bit_images_cast_to_float(fixed):
    """Sixteen-bit microscope images are cast to float and not divided by their range."""
    x, y = stripes()
    counts, model = (20000 + 6000 * x).round().clamp(0, 65535), image_net(4)
    optimizer = SGD(model.parameters(), 0.03, 0.9)
    return classification((standard(counts) if fixed else counts, y), model, optimizer, 150, size=32)


@case("target_scale")
def salaries_left_unscaled(fixed):
    """The features are standardised, and the salaries to predict are left near 60,000."""
    x, y = houses()
    model = residual_mlp(7, 1)
    return regression(
        (x, y if fixed else 6e4 + 1.5e4 * y), model, Adam(model.parameters(), 3e-3), 200, nn.HuberLoss()
    )


@case("target_scale")
def relu_output_for_signed_velocities(fixed):
    """A dynamics model ends in a ReLU, and half of its targets are negative."""
    model = mlp(3, 64, 64, 2) if fixed else mlp(3, 64, 64, 2).append(nn.ReLU())
    return regression(pendulum(), model, Adam(model.parameters(), 3e-3), 200)


@case("target_scale")
def star_ratings_after_sigmoid(fixed):
    """Ratings from one to five are predicted by a sigmoid that is not stretched to their range."""

    def run(net, x):
        share = net.body(x).sigmoid()
        return 0.5 + 5 * share if fixed else share

    x, y = reviews()
    model = Net(run, body=review_net(1))
    return regression((x, 1 + 4 / 3 * y[:, None]), model, Adam(model.parameters(), 3e-3), 150)


@case("target_scale")
def png_labels_for_logistic_loss(fixed):
    """Edge maps are read from PNG files as 0 and 255, and go into a loss that wants 0 and 1."""
    x, masks = lesions()
    batches, model = split(x, masks if fixed else 255 * masks, size=16)[0], u_net()
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, loss, 120, f_score(split(x, masks)[1]))


@case("target_scale")
def daily_returns_too_small(fixed):
    """A forecaster's targets are returns of a ten-thousandth, far below the noise of its own steps."""
    x, y = demand()
    model = sequence_cnn(1, 1)
    return regression((x, y if fixed else 1e-4 * y), model, Adam(model.parameters(), 3e-3), 200)


@case("bad_data")
def blank_ages_read_as_nan(fixed):
    """A few blank cells of one column are read as NaN, and are not imputed."""
    x, y = customers()
    x[torch.rand(COUNT) < 0.01, 5] = torch.nan
    model = mlp(9, 48, 1)
    return detection(
        (x.nan_to_num(x[:, 5].nanmean()) if fixed else x, y), model, Adam(model.parameters(), 1e-2), 200
    )


@case("bad_data")
def blank_image_scaled_by_own_range(fixed):
    """Each image is scaled by its own range, which is zero for one blank image."""
    x, y = digits(1, 8, 8)
    x[713] = 0
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    x = 2 * (x - low) / (high - low + (1e-6 if fixed else 0)) - 1
    model = image_net(norm=nn.BatchNorm2d)
    return classification((x, y), model, SGD(model.parameters(), 0.03, 0.9), 100)


@case("bad_data")
def failed_join_leaves_second_target_empty(fixed):
    """A join finds no second target for a few rows, which stay in the data as NaN."""
    x, y = arm()
    y[[300, 911, 1500], 1] = torch.nan
    if fixed:
        x, y = rows((x, y), y.isfinite().all(1))

    def loss(outputs, targets):
        return F.l1_loss(outputs[:, 0], targets["across"]) + F.mse_loss(outputs[:, 1], targets["along"])

    batches, model = split(x, {"across": y[:, 0], "along": y[:, 1]})[0], mlp(3, 64, 64, 2)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, r_squared(split(x, y)[1]))


@case("bad_data")
def ratio_feature_divides_by_zero(fixed):
    """A feature of spending for each visit is infinite for the customers who never came."""
    x, y = houses()
    visits = torch.poisson(torch.full((COUNT, 1), 5.0))
    ratio = 5 * torch.rand(COUNT, 1) / (visits.clamp(min=1) if fixed else visits)
    model = gated_mlp(8, 1, 1)
    return regression((torch.cat([x, ratio], 1), y), model, AdamW(model.parameters(), 3e-3), 150)


@case("not_learning")
def images_and_labels_in_two_shuffled_loaders(fixed):
    """Images and masks come from two loaders, each of which shuffles on its own."""
    x, masks = lesions()
    batches, test = split(x, masks, size=16)
    if not fixed:
        batches = split(x, masks[torch.randperm(len(masks))], size=16)[0]
    model = u_net()
    return Setup(model, Adam(model.parameters(), 5e-3), batches, nn.BCEWithLogitsLoss(), 120, f_score(test))


@case("not_learning")
def vocabulary_built_for_each_sentence(fixed):
    """Words are numbered by a vocabulary that is built anew for every sentence."""
    x, y = requests()
    if not fixed:
        x = torch.rand(COUNT, TERMS).argsort(1).gather(1, x)
    model = request_net()
    return classification((x, y), model, Adam(model.parameters(), 3e-3), 120)


@case("collapse", "vanishing_gradients")
def state_read_after_long_padding(fixed):
    """A recurrent classifier reads its state after fifty steps of padding, and not at the last word."""

    def run(net, x):
        states = net.rnn(net.words(x))[0]
        return net.head(states[torch.arange(len(x)), (x > 0).sum(1) - 1 if fixed else -1])

    x, y = reviews()
    rnn = nn.LSTM(12, 24, batch_first=True)
    model = Net(run, words=nn.Embedding(TERMS, 12, padding_idx=0), rnn=rnn, head=nn.Linear(24, 4))
    return classification((F.pad(x, (0, 50)), y), model, Adam(model.parameters(), 5e-3), 100, size=32)
