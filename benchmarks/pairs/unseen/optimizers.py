"""Learning rates and number formats."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adadelta, Adagrad, AdamW, RMSprop, lr_scheduler

from benchmarks.pairs.data import split, standard
from benchmarks.pairs.everyday.common import classification, detection, generation, regression
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import Reaches, Setup, case
from benchmarks.pairs.unseen.common import (
    COUNT,
    WORDS,
    adam,
    beat_net,
    clouds,
    fabric_net,
    fabrics,
    game_net,
    games,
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
)


@case("lr_too_high")
def adam_at_one_half_for_heartbeats(fixed):
    """A convolutional classifier of heartbeats is trained by Adam at 0.5."""
    model = beat_net()
    return classification(heartbeats(), model, adam(model, 5e-3 if fixed else 0.5), 150, size=32, mark=0.9)


@case("lr_too_high")
def rate_written_with_ten_as_mantissa(fixed):
    """The rate 10e-2 is written for a hundredth, in a transformer that classifies tickets."""
    layers = [nn.TransformerEncoderLayer(24, 2, 48, 0.0, batch_first=True) for _ in range(2)]
    body = nn.Sequential(nn.Embedding(WORDS, 24), *layers)
    model = Net(lambda net, x: net.head(net.body(x).mean(1)), body=body, head=nn.Linear(24, 5))
    return classification(tickets(), model, adam(model, 1e-2 if fixed else 10e-2), 150, size=32)


@case("lr_too_high")
def linear_regression_beyond_stable_rate(fixed):
    """Plain gradient descent fits a linear map of correlated bands at a rate of one."""
    x, model = spectra()[0], nn.Linear(20, 1)
    y = standard(x[:, 2:3] - x[:, 11:12])
    return regression((x, y), model, sgd(model, 0.02 if fixed else 1.0, 0.0), 150)


@case("lr_too_high")
def rmsprop_given_its_smoothing_as_rate(fixed):
    """RMSprop's smoothing constant is passed by position, and lands in the rate."""
    model = point_net()
    optimizer = RMSprop(model.parameters(), 3e-3, alpha=0.9) if fixed else RMSprop(model.parameters(), 0.9)
    return classification(clouds(), model, optimizer, 120)


@case("lr_too_high")
def recurrent_rate_of_word_model_example(fixed):
    """A rate of 20 is copied from a language model whose gradients were clipped."""
    model = game_net()
    return generation(games(), model, sgd(model, 0.1 if fixed else 20.0), 100, size=32)


@case("lr_too_high")
def norms_removed_and_rate_kept(fixed):
    """A residual network loses its batch norms, and keeps the high rate that they allowed."""
    model = fabric_net()
    return classification(
        fabrics(), model, sgd(model, 0.05 if fixed else 1.5, weight_decay=5e-4), 150, size=32
    )


@case("lr_too_high")
def autoencoder_under_adagrad_at_ten(fixed):
    """A search over rates leaves its last and largest value in the settings."""
    model = mlp(20, 32, 8, 32, 20, activation=nn.Tanh)
    return regression(spectra(), model, Adagrad(model.parameters(), 0.03 if fixed else 10.0), 150)


@case("lr_too_high")
def move_losses_summed_over_tokens(fixed):
    """The cross-entropy is summed over all moves of a batch, at a rate that suits the mean."""

    def loss(logits, moves):
        each = F.cross_entropy(logits.mT, moves, reduction="none")
        return each.mean() if fixed else each.sum()

    model = game_net()
    return generation(games(), model, sgd(model, 0.1), 100, loss, size=32)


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


@case("low_precision")
def ticket_classifier_loaded_in_half(fixed):
    """A classifier is loaded in float16, where Adam divides zero by zero for unused words."""
    model = ticket_net().to(torch.float32 if fixed else torch.float16)
    return classification(
        tickets(), model, adam(model, 1e-2), 120, lambda logits, y: F.cross_entropy(logits.float(), y)
    )


@case("low_precision")
def long_tuning_in_pure_bfloat16(fixed):
    """Embeddings of unit scale are tuned in bfloat16, where most updates round to nothing."""
    x = torch.randint(16, (COUNT,))
    model = nn.Embedding(16, 8)
    y = (model.weight.detach() + 0.15 * torch.randn(16, 8))[x]
    start = model.weight.detach()[x]
    model = model.to(torch.float32 if fixed else torch.bfloat16)
    batches, (test_x, test_y) = split(x, y)
    error = F.mse_loss(start, y)
    judge = Reaches(0.85, lambda model: 1 - F.mse_loss(model(test_x).float(), test_y) / error)
    return Setup(
        model, adam(model, 4e-4), batches, lambda outputs, y: F.mse_loss(outputs.float(), y), 900, judge
    )
