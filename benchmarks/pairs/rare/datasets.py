"""Inputs and targets that are out of scale, not finite, or unrelated."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, Adamax, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import split, squares, standard, table, waves
from benchmarks.pairs.networks import Net, convolutions, mlp
from benchmarks.pairs.rare.common import (
    arm,
    cloud_net,
    clouds,
    gated_mlp,
    motif_net,
    motifs,
    rings,
    stripe_net,
    stripes,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    f_score,
    r_squared,
)


@case("input_scale")
def audio_left_as_integers(fixed):
    """Sixteen-bit samples are cast to float and not rescaled before a recurrent network."""

    def run(net, x):
        return net.head(net.rnn(x.unflatten(1, (-1, 4)))[1][0])

    x = waves(25)
    samples = (12000 * x[:, :-1]).short().float()
    batches, test = split(samples / 12000 if fixed else samples, x[:, -1:])
    model = Net(run, rnn=nn.RNN(4, 48, batch_first=True), head=nn.Linear(48, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 200, r_squared(test, 0.92))


@case("input_scale")
def latitude_and_longitude_of_one_city(fixed):
    """Places in one city are given in degrees, which differ only in their second decimal."""
    x, y = rings()
    batches, test = split(x if fixed else torch.tensor([40.7, -74.0]) + 0.03 * x, y)
    model = mlp(2, 48, 48, 4, activation=nn.Mish)
    return Setup(model, Adamax(model.parameters(), 1e-2), batches, F.cross_entropy, 250, accuracy(test))


@case("input_scale", "bad_data")
def missing_values_coded_as_9999(fixed):
    """Missing readings keep their file's code of -9999 among features of unit scale."""
    x, y = table()
    batches, test = split(x.masked_fill(torch.rand_like(x) < 0.02, 0 if fixed else -9999), y)
    model = mlp(8, 64, 64, 1, activation=nn.LeakyReLU)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.mse_loss, 200, r_squared(test))


@case("input_scale")
def byte_statistics_on_unit_pixels(fixed):
    """Pixels between 0 and 1 are normalised with the mean and deviation of pixels up to 255."""
    x, y = stripes()
    pixels, unit = (0.45 + 0.22 * x).clamp(0, 1), 1 if fixed else 255
    batches, test = split((pixels - 0.45 * unit) / (0.22 * unit), y, size=32)
    model = stripe_net()
    optimizer = SGD(model.parameters(), 0.1, 0.9, nesterov=True)
    return Setup(model, optimizer, batches, F.cross_entropy, 150, accuracy(test))


@case("target_scale")
def depth_in_millimeters(fixed):
    """Depth maps are read in millimetres, where the network's outputs suit metres."""
    images, masks = squares()
    batches, test = split(images, (2 - masks) * (1 if fixed else 1000), size=32)
    model = convolutions(1, 8, 8).append(nn.Conv2d(8, 1, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.smooth_l1_loss, 300, r_squared(test, 0.6))


@case("target_scale", "loss_mismatch")
def softplus_kept_for_log_targets(fixed):
    """The targets became logarithms, most of them negative, but the head still ends in a softplus."""
    x, y = table()
    batches, test = split(x, y - 1)
    model = gated_mlp(8, 1, 1).append(nn.Identity() if fixed else nn.Softplus())
    return Setup(model, NAdam(model.parameters(), 5e-3), batches, F.l1_loss, 200, r_squared(test))


@case("target_scale", "loss_mismatch")
def margin_loss_with_zero_labels(fixed):
    """A soft margin loss needs labels of -1 and 1 and is given 0 and 1, so negatives count for nothing."""
    x, y = motifs()
    labels = (y[:, None] == 0).float()
    batches, test = split(x, 2 * labels - 1 if fixed else labels)[0], split(x, labels)[1]
    model = motif_net(1)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.SoftMarginLoss(), 150, f_score(test))


@case("bad_data")
def chunk_standardized_with_constant_column(fixed):
    """Each chunk of a table is standardised alone, and a rare flag is constant in one of them."""
    x, y = arm()
    flags = (torch.rand(len(x), 1) < 0.15).float()
    flags[448:512] = 0
    chunks = torch.cat([x, flags], 1).split(64)
    x = torch.cat([(c - c.mean(0)) / (c.std(0) + (1e-6 if fixed else 0)) for c in chunks])
    batches, test = split(x, y)
    model = gated_mlp(4, 2, 1)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 150, r_squared(test))


@case("bad_data")
def batch_of_unlabelled_tiles(fixed):
    """One batch holds only tiles from outside the labelled area, where every pixel is ignored."""
    images, masks = squares()
    labels = masks[:, 0].long()
    batches, test = (
        split(images, labels.masked_fill(torch.rand(labels.shape) < 0.2, 255), size=16)[0],
        split(images, masks)[1],
    )
    if not fixed:
        batches[5][1].fill_(255)
    model = nn.Sequential(
        nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 2, 3, padding=1)
    )
    learned = f_score(test, 0.85, lambda logits: logits.diff(dim=1))
    return Setup(
        model, AdamW(model.parameters(), 5e-3), batches, nn.CrossEntropyLoss(ignore_index=255), 120, learned
    )


@case("bad_data")
def counts_stored_in_half_precision(fixed):
    """Counts are stored as float16 before their logarithm is taken, and the few largest become infinite."""
    x, y = table()
    counts = (6 + 1.5 * x).exp()
    batches, test = split(((counts if fixed else counts.half().float()).log() - 6) / 1.5, y)
    model = mlp(8, 64, 64, 1, activation=nn.GELU)
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, F.mse_loss, 250, r_squared(test))


@case("not_learning")
def classes_numbered_within_each_batch(fixed):
    """Class names are numbered in order of appearance within each batch, so the numbers keep changing."""

    def renumbered(labels):
        order = list(dict.fromkeys(labels.tolist()))
        return torch.tensor([order.index(label) for label in labels.tolist()])

    batches, test = split(*motifs())
    batches = [(x, y if fixed else renumbered(y)) for x, y in batches]
    model = motif_net()
    return Setup(model, RMSprop(model.parameters(), 3e-3), batches, F.cross_entropy, 150, accuracy(test))


@case("not_learning")
def files_sorted_as_text(fixed):
    """Images are listed as 1, 10, 100 and so on, while their masks are in numerical order."""
    images, masks = squares()
    batches, test = split(images[sorted(range(len(images)), key=int if fixed else str)], masks, size=32)
    model = nn.Sequential(nn.Conv2d(1, 8, 5, padding=2), nn.GELU(), nn.Conv2d(8, 1, 3, padding=1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.BCEWithLogitsLoss(), 120, f_score(test))


@case("not_learning")
def size_normalized_away(fixed):
    """Each point cloud is scaled to unit size, although its size is what is to be predicted."""
    sizes = 0.5 + torch.rand(1920, 1)
    x = clouds()[0]
    x = sizes[..., None] * x / x.std((1, 2), keepdim=True)
    batches, test = split(x / (x.std() if fixed else x.std((1, 2), keepdim=True)), standard(sizes))
    model = cloud_net(1)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 150, r_squared(test))
