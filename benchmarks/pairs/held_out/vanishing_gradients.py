"""Gradients that fade on their way back."""

from torch import nn

from benchmarks.pairs.held_out.common import sgd, wines
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, classification


@case("vanishing_gradients", "collapse", "vanishing_activations")
def textbook_sigmoids_stacked_deep(fixed):
    """A textbook's sigmoid network is made five hidden layers deep."""
    model = mlp(11, *[32] * 5, 6, activation=nn.SELU if fixed else nn.Sigmoid)
    return classification(wines(), model, sgd(model, 0.03), 200)
