"""Runs that start well and then blow up."""

from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.pairs.data import customers, houses
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, detection, regression


@case("diverging", "collapse", "loss_mismatch")
def log_variance_runs_away(fixed):
    """A predicted log-variance enters the likelihood with the wrong sign, so it runs away."""

    def loss(outputs, targets):
        mean, log_variance = outputs.chunk(2, 1)
        return ((mean - targets) ** 2 * (-log_variance).exp() + (1 if fixed else -1) * log_variance).mean()

    model = mlp(7, 48, 48, 2)
    return regression(houses(), model, Adam(model.parameters(), 3e-3), 250, loss, pick=lambda out: out[:, :1])


@case("diverging", "overflow", "exploding_gradients")
def own_logistic_loss_fails_once_sure(fixed):
    """A hand-written logistic loss works until a probability rounds to one, and then gives NaN."""

    def loss(logits, labels):
        if fixed:
            return -(labels * F.logsigmoid(logits) + (1 - labels) * F.logsigmoid(-logits)).mean()
        p = logits.sigmoid()
        return -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()

    model = mlp(9, 64, 64, 1)
    return detection(customers(), model, Adam(model.parameters(), 5e-3), 250, loss)
