"""Models that compute something else in eval mode than they were trained to."""

import itertools

from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.held_out.common import adam, concrete, fabric_net, fabrics, heartbeats, sgd, wines
from benchmarks.pairs.loops import every, update, validate
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, classification, regression


@case("eval_mismatch")
def features_dropped_at_test_time(fixed):
    """`F.dropout` is called without `training`, whose default is true."""

    def run(net, x):
        h = net.body(x)
        return net.head(F.dropout(h, 0.7, net.training) if fixed else F.dropout(h, 0.7))

    model = Net(run, body=mlp(6, 48, 16), head=nn.Linear(16, 1))
    return regression(concrete(), model, adam(model), 200, mark=0.85)


@case("eval_mismatch")
def norm_momentum_from_tensorflow_decay(fixed):
    """A ported network turns a decay of 0.9999 into a momentum that a short run cannot catch up with."""
    model = fabric_net(norm=lambda width: nn.BatchNorm2d(width, momentum=0.1 if fixed else 1e-4))
    x, y = fabrics()
    return classification((0.5 + 0.2 * x, y), model, adam(model), 100, size=32)


@case("eval_mismatch")
def baseline_score_leaves_eval_mode(fixed):
    """The untrained model is scored first, and is then trained in eval mode with idle batch norms."""

    def step(model, optimizer, batch):
        if next(count) == 0:
            validate(model.eval(), [batch])
            model.train(fixed)
        return update(model, optimizer, batch)

    layers = [m for a in (1, *[12] * 6) for m in (nn.Conv1d(a, 12, 3), nn.BatchNorm1d(12), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(12, 4))
    count = itertools.count()
    return classification(heartbeats(), model, sgd(model, 0.02), 120, size=32, step=step)


@case("eval_mismatch")
def validation_class_by_class_in_train_mode(fixed):
    """Each class is validated under `no_grad` alone, which overwrites the running statistics."""

    def step(model, optimizer, batch):
        loss = update(model.train(), optimizer, batch)
        if epoch_ends():
            if fixed:
                model.eval()
            validate(model, [(x[rows], y[rows]) for rows in y[:384].argsort().split(4)])
        return loss

    (x, y), epoch_ends = wines(), every(56)
    layers = [m for a in (11, 24, 24) for m in (nn.Linear(a, 24), nn.ReLU(), nn.BatchNorm1d(24))]
    model = nn.Sequential(*layers, nn.Linear(24, 6))
    return classification((x[384:], y[384:]), model, adam(model), 112, size=32, step=step, mark=0.93)
