"""Faults of initialisation and architecture."""

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import digits, split
from benchmarks.pairs.networks import convolutions, mlp
from benchmarks.pairs.registry import Setup, accuracy, case, f_score, r_squared
from benchmarks.pairs.varied.common import (
    clusters,
    contrastive_loss,
    pixel_accuracy,
    retrieves,
    review_net,
    reviews,
    roads,
    sensors,
    two_towers,
    views,
)


def linear_layers(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)]


@case("stuck", "identical_units")
def every_weight_reset_to_zero(fixed):
    """A reset that was meant for the last layer of a value network zeroes all its layers."""
    batches, test = split(*sensors())
    model = mlp(6, 48, 48, 1)
    for layer in linear_layers(model)[-1 if fixed else 0 :]:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 150, r_squared(test))


@case("bottleneck")
def log_softmax_of_single_score(fixed):
    """A binary text classifier keeps the `LogSoftmax` of a multi-class one after its single output."""
    x, y = reviews()
    batches, test = split(x, (y > 1).float()[:, None])
    model = review_net(1) if fixed else review_net(1).append(nn.LogSoftmax(1))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, nn.BCEWithLogitsLoss(), 80, f_score(test))


@case("norm_eps")
def batch_norm_given_two_widths(fixed):
    """Batch norms are written like linear layers, with two widths, and the second becomes eps."""
    layers = []
    for width in (12, 32, 32, 32):
        layers += [nn.Linear(width, 32), nn.BatchNorm1d(32) if fixed else nn.BatchNorm1d(32, 32), nn.ReLU()]
    batches, test = split(*clusters())
    model = nn.Sequential(*layers, nn.Linear(32, 5))
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, F.cross_entropy, 80, accuracy(test))


@case("vanishing_activations", "collapse", "vanishing_gradients")
def transformer_spread_in_plain_stack(fixed):
    """The standard deviation of 0.02 of a transformer is used in a narrow stack without skips or norms."""
    batches, test = split(*clusters())
    model = mlp(12, *[32] * 6, 5)
    for layer in linear_layers(model):
        nn.init.normal_(layer.weight, std=(2 / layer.in_features) ** 0.5 if fixed else 0.02)
        nn.init.zeros_(layer.bias)
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.cross_entropy, 120, accuracy(test))


@case("exploding_activations", "oversized_head")
def fan_in_ignores_kernel_size(fixed):
    """A hand-written He initialisation counts only the channels in the fan-in, and not the kernel."""
    batches, test = split(*roads(), size=16)
    model = nn.Sequential(*convolutions(1, *[8] * 6), nn.Conv2d(8, 3, 1))
    for layer in linear_layers(model):
        fan_in = layer.weight[0].numel() if fixed else layer.in_channels
        nn.init.normal_(layer.weight, std=(2 / fan_in) ** 0.5)
        nn.init.zeros_(layer.bias)
    return Setup(
        model, SGD(model.parameters(), 0.01, 0.9), batches, F.cross_entropy, 100, pixel_accuracy(test)
    )


@case("collapse", "vanishing_gradients")
def six_sigmoid_layers(fixed):
    """A classifier stacks six sigmoid layers, through which almost nothing of the input passes."""
    batches, test = split(*digits(64))
    model = mlp(64, *[48] * 6, 10, activation=nn.Tanh if fixed else nn.Sigmoid)
    for layer in linear_layers(model):
        nn.init.xavier_uniform_(layer.weight)
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.cross_entropy, 120, accuracy(test))


@case("dead_units")
def prior_bias_before_last_relu(fixed):
    """The negative bias that was meant for a rare class's logit is put on the last hidden layer."""
    x, y = clusters(20)
    batches, test = split(x, (y == 1).float()[:, None])
    model = mlp(12, 48, 32, 1)
    nn.init.constant_(linear_layers(model)[-1 if fixed else -2].bias, -3)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, nn.BCEWithLogitsLoss(), 200, f_score(test))


@case("dropout_noise")
def dropout_of_keep_rate_in_towers(fixed):
    """Two towers take `keep_prob = 0.9` from older code as their rate of dropout."""

    def tower():
        rate = 0.1 if fixed else 0.9
        layers = [m for width in (10, 48) for m in (nn.Linear(width, 48), nn.ReLU(), nn.Dropout(rate))]
        return nn.Sequential(*layers, nn.Linear(48, 12))

    batches, test = split(*views())
    model = two_towers(tower(), tower())
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, contrastive_loss, 100, retrieves(test))
