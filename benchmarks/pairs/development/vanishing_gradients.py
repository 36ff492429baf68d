"""Gradients that fade on their way back."""

from torch import nn
from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.pairs.data import digits, split
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import Setup, case, r_squared


@case("vanishing_gradients", "collapse")
def sigmoids_in_deep_autoencoder(fixed):
    """A deep autoencoder has a sigmoid after every hidden layer."""
    x = digits(64)[0]
    batches, test = split(x - x.mean(0), x - x.mean(0))
    model = mlp(64, 48, 48, 32, 24, 32, 48, 48, 64, activation=nn.Tanh if fixed else nn.Sigmoid)
    for layer in model[::2]:
        nn.init.xavier_uniform_(layer.weight)
    return Setup(model, Adam(model.parameters(), 2e-3), batches, F.mse_loss, 150, r_squared(test, 0.5))
