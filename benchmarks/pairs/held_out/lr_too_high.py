"""Steps that are too large."""

from torch import nn
from torch.nn import functional as F
from torch.optim import Adagrad, RMSprop

from benchmarks.pairs.data import standard
from benchmarks.pairs.held_out.common import (
    WORDS,
    adam,
    beat_net,
    clouds,
    concrete,
    fabric_net,
    fabrics,
    game_net,
    games,
    heartbeats,
    point_net,
    sgd,
    spectra,
    tickets,
)
from benchmarks.pairs.loops import every
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, classification, generation, regression


@case("lr_too_high")
def accumulated_losses_not_averaged(fixed):
    """The losses of eight small batches are accumulated without being divided by eight."""

    def step(model, optimizer, batch):
        loss = F.mse_loss(model(batch[0]), batch[1])
        (loss / 8 if fixed else loss).backward()
        if due():
            optimizer.step()
            optimizer.zero_grad()
        return loss

    model, due = mlp(6, 64, 1), every(8)
    return regression(concrete(), model, sgd(model, 0.1, 0.5), 640, size=16, step=step)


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
