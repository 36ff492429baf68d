"""Mistakes in the data, the loss and the optimiser are named."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from benchmarks.pairs.networks import Net, mlp
from tests.diagnosis.digits import IMAGES, LABELS, codes, diagnose, loader


def spoilt(tensor, value):
    return tensor.index_fill(0, torch.tensor(1500), value)


@pytest.mark.parametrize(
    ("targets", "outputs", "loss", "options", "code", "words"),
    [
        (spoilt(LABELS, -1), 10, F.cross_entropy, {}, "bad_data", "the label -1"),
        (spoilt(IMAGES[:, 20:22], -99999), 2, F.mse_loss, {}, "bad_data", "far outside"),
        (LABELS.sort().values, 10, F.cross_entropy, {}, "bad_data", "of one class"),
        (
            F.one_hot(LABELS).float(),
            10,
            lambda x, y: F.cross_entropy(y, x),
            {},
            "loss_mismatch",
            "targets first",
        ),
        (0 * LABELS, 1, F.cross_entropy, {}, "loss_mismatch", "only one class"),
        (LABELS[:, None] / 9, 1, lambda x, y: (x - y).mean(), {}, "loss_mismatch", "plain difference"),
        (LABELS, 10, F.cross_entropy, {"maximize": True}, "loss_mismatch", "maximises"),
        (LABELS, 10, F.cross_entropy, {"momentum": 1.05}, "lr_too_high", "momentum"),
    ],
)
def test_a_mistake_is_named(targets, outputs, loss, options, code, words):
    model = mlp(64, 32, outputs)
    optimizer = optim.SGD(model.parameters(), 0.01, **options)
    finding = diagnose(model, loader(targets), loss=loss, optimizer=optimizer).findings[0]
    assert (finding.code, words in finding.message) == (code, True)


def test_a_group_at_rate_zero_is_named():
    model = mlp(64, 32, 10)
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
    assert codes(diagnose(model, optimizer=optim.Adam(groups, 1e-2))) == ["not_updated"]


def test_a_term_that_is_read_as_a_number_is_named():
    def loss(output, labels):
        return F.cross_entropy(output, labels).item() + 0.01 * output.square().mean()

    assert codes(diagnose(mlp(64, 32, 10), loss=loss)) == ["stuck"]


def test_a_softmax_does_not_suit_several_labels():
    several = torch.stack([LABELS > 2, LABELS % 2 == 0, LABELS < 7], 1).float()
    for activation, expected in ((nn.Softmax(1), ["loss_mismatch"]), (nn.Sigmoid(), [])):
        assert (
            codes(diagnose(mlp(64, 32, 3).append(activation), loader(several), loss=nn.BCELoss())) == expected
        )


def test_a_step_that_runs_only_in_training_is_named():
    scaled = Net(lambda net, x: net.body(x / 8 if net.training else x), body=mlp(64, 32, 10))
    softened = Net(
        lambda net, x: net.body(x) if net.training else net.body(x).softmax(1), body=mlp(64, 32, 10)
    )
    assert (codes(diagnose(scaled)), codes(diagnose(softened))) == (["eval_mismatch"], [])


def test_a_loss_whose_main_term_has_no_gradient_is_stuck():
    def loss(logits, labels):
        each = torch.tensor(F.cross_entropy(logits, labels, reduction="none").tolist())
        return each.mean() + 1e-4 * model[-1].weight.square().sum()

    model = mlp(64, 32, 10)
    diagnosis = diagnose(model, loss=loss, optimizer=optim.Adam(model.parameters()))
    assert diagnosis.verdict != "healthy" and diagnosis.findings[0].code == "stuck"


def test_a_loss_that_selects_by_the_predictions_is_diagnosed():
    def loss(logits, labels):
        unsure = torch.where(logits.softmax(1).amax(1) < 0.9)[0]
        order = torch.arange(len(unsure))
        return F.cross_entropy(logits[unsure][order], labels[unsure][order])

    model = mlp(64, 32, 10)
    assert diagnose(model, loss=loss, optimizer=optim.Adam(model.parameters(), 3e-3)).verdict == "healthy"
