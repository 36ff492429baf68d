"""Faults of architecture and of initialisation."""

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import digits, split, squares
from benchmarks.pairs.development.common import (
    VOCABULARY,
    chains,
    friedman,
    pendulum,
    residual,
    spirals,
    token_loss,
    tones,
)
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import Setup, accuracy, case, continues_text, f_score, r_squared


@case("bottleneck")
def norm_after_single_output(fixed):
    """A loop puts a LayerNorm after every linear layer, also after the last, which has one output."""
    layers = []
    for a, b in ((10, 48), (48, 48), (48, 1)):
        layers += [nn.Linear(a, b), nn.LayerNorm(b), nn.GELU()]
    batches, test = split(*friedman())
    model = nn.Sequential(*layers[: -2 if fixed else -1], nn.Flatten(0))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.mse_loss, 200, r_squared(test))


@case("norm_eps")
def channels_passed_as_eps(fixed):
    """A segmenter passes `BatchNorm2d` two widths, as it does a convolution, and the second becomes eps."""

    def block(a, b):
        norm = nn.BatchNorm2d(b) if fixed else nn.BatchNorm2d(b, b)
        return nn.Conv2d(a, b, 3, padding=1, bias=False), norm, nn.ReLU()

    batches, test = split(*squares(), size=16)
    model = nn.Sequential(*block(1, 8), *block(8, 8), *block(8, 8), *block(8, 8), nn.Conv2d(8, 1, 1))
    return Setup(
        model, SGD(model.parameters(), 0.03, 0.9), batches, nn.BCEWithLogitsLoss(), 120, f_score(test)
    )


@case("dead_units")
def prior_bias_on_every_layer(fixed):
    """The negative bias that suits a head for rare labels is given to every layer."""
    x, y = digits(64)
    batches, test = split(x, F.one_hot(y).float())
    model = mlp(64, 64, 64, 10)
    for layer in model[-1:] if fixed else model[::2]:
        nn.init.constant_(layer.bias, -2.2)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, nn.BCEWithLogitsLoss(), 300, f_score(test))


@case("oversized_head")
def tied_embedding_at_unit_scale(fixed):
    """A language model's head is tied to an embedding that keeps its standard deviation of 1."""
    batches, test = split(*chains(), size=16)
    tokens, head = nn.Embedding(VOCABULARY, 128), nn.Linear(128, VOCABULARY, bias=False)
    if fixed:
        nn.init.normal_(tokens.weight, std=0.02)
    head.weight = tokens.weight
    block = residual(nn.LayerNorm(128), *mlp(128, 64, 128, activation=nn.GELU))
    model = nn.Sequential(tokens, block, nn.LayerNorm(128), head)
    return Setup(model, AdamW(model.parameters(), 5e-4), batches, token_loss, 80, continues_text(test))


@case("collapse", "vanishing_gradients")
def skip_connections_forgotten(fixed):
    """Twelve blocks that were meant to be residual do not add their inputs back."""
    block = residual if fixed else nn.Sequential
    blocks = [block(*mlp(32, 32, 32, activation=nn.SiLU)) for _ in range(12)]
    batches, test = split(*pendulum())
    model = nn.Sequential(nn.Linear(3, 32), *blocks, nn.Linear(32, 1))
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.mse_loss, 200, r_squared(test))


@case("dropout_noise")
def keep_probability_as_drop_rate(fixed):
    """A probability of 0.9 to keep a unit is passed to `Dropout`, which takes it as the share to drop."""
    rate = 0.1 if fixed else 0.9
    hidden = [m for width in (32, 64, 64) for m in (nn.Linear(width, 64), nn.ReLU(), nn.Dropout(rate))]
    batches, test = split(*tones())
    model = nn.Sequential(*hidden, nn.Linear(64, 4))
    return Setup(model, Adam(model.parameters(), 1e-3), batches, F.cross_entropy, 200, accuracy(test))


@case("chaos", "saturated_units")
def gain_too_large_for_tanh(fixed):
    """Twelve tanh layers start with orthogonal weights of gain 5, where 5 / 3 was meant."""
    batches, test = split(*digits(64))
    model = mlp(*[64] * 13, 10, activation=nn.Tanh)
    for layer in model[:-1:2]:
        nn.init.orthogonal_(layer.weight, 5 / 3 if fixed else 5)
    return Setup(model, Adam(model.parameters(), 1e-3), batches, F.cross_entropy, 150, accuracy(test))


@case("identical_units")
def ones_for_norms_given_to_all(fixed):
    """An initialiser sets every parameter named `weight` to one, not only those of the norms."""
    hidden = [m for width in (2, 48, 48) for m in (nn.Linear(width, 48), nn.BatchNorm1d(48), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(48, 3))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d) or (not fixed and hasattr(layer, "weight")):
            nn.init.ones_(layer.weight)
            nn.init.zeros_(layer.bias)
    batches, test = split(*spirals())
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 200, accuracy(test))
