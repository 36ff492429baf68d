"""Weights that get no gradient."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import digits
from benchmarks.pairs.held_out.common import (
    adam,
    beat_net,
    clouds,
    frauds,
    heartbeats,
    point_net,
    tank_net,
    tanks,
    ticket_net,
    tickets,
    wines,
)
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, classification, detection, regression


@case("stuck")
def argmax_then_requires_grad(fixed):
    """The loss compares predicted grades with true ones, and `requires_grad_` silences the error."""

    def loss(logits, grades):
        if fixed:
            return F.cross_entropy(logits, grades)
        return F.mse_loss(logits.argmax(1).float().requires_grad_(), grades.float())

    model = mlp(11, 40, 6, activation=nn.Hardswish)
    return classification(wines(), model, adam(model), 150, loss)


@case("stuck")
def predictions_unscaled_through_numpy(fixed):
    """Predictions go through NumPy to undo a scaler before the loss."""

    def loss(outputs, levels):
        unscaled = (
            2 * outputs + 3 if fixed else torch.tensor(2 * outputs.detach().numpy() + 3, requires_grad=True)
        )
        return F.l1_loss(unscaled, 2 * levels + 3)

    model = tank_net(cell=nn.RNN)
    return regression(tanks(), model, adam(model), 120, loss)


@case("stuck")
def feature_method_decorated_with_no_grad(fixed):
    """A method for extracting features runs without gradients, and the forward pass calls it."""

    def features(net, x):
        return net.body(x)

    extract = features if fixed else torch.no_grad()(features)
    model = Net(lambda net, x: net.head(extract(net, x)), body=mlp(10, 48, 16), head=nn.Linear(16, 1))
    return detection(frauds(), model, adam(model, 1e-2), 200)


@case("stuck")
def example_losses_gathered_as_floats(fixed):
    """Each example's loss goes into a new tensor, and a weight penalty keeps `backward` from failing."""

    def loss(logits, labels):
        each = F.cross_entropy(logits, labels, reduction="none")
        gathered = torch.stack(list(each)) if fixed else torch.Tensor(each.tolist())
        return gathered.mean() + 1e-4 * model.head[-1].weight.square().sum()

    model = point_net()
    return classification(clouds(), model, adam(model), 100, loss, size=32)


@case("stuck")
def spikes_without_surrogate_gradient(fixed):
    """Spiking units compare their potential with a threshold, which passes no gradient."""

    def run(net, x):
        potential = net.synapses(x)
        spikes, smooth = (potential > 0).float(), (4 * potential).sigmoid()
        return net.readout(spikes + smooth - smooth.detach() if fixed else spikes)

    model = Net(run, synapses=nn.Linear(64, 16), readout=nn.Linear(16, 10))
    return classification(digits(64), model, adam(model, 1e-2), 150)


@case("stuck")
def word_vectors_cast_to_long(fixed):
    """Embeddings are cast to integers and back while a type error is being silenced."""
    model = ticket_net(lambda h: (h if fixed else h.long().float()).mean(1))
    nn.init.normal_(model.words.weight, std=0.3)
    return classification(tickets(), model, adam(model, 1e-2), 120)


@case("stuck", "identical_units", "dead_units")
def search_for_biases_zeroes_everything(fixed):
    """An initialiser zeroes what `name.find("bias")` is true of, and -1 is true as well."""
    model = beat_net()
    for name, parameter in model.named_parameters():
        if "bias" in name if fixed else name.find("bias"):
            nn.init.zeros_(parameter)
    return classification(heartbeats(), model, adam(model), 150, size=32)
