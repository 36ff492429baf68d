"""Designs that resemble faults are told from them by what their numbers do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.pairs.networks import Net
from tests.diagnosis.digits import IMAGES, LABELS, codes, diagnose

COUNT = 24
INPUTS, OTHERS = IMAGES[:COUNT], IMAGES[COUNT : 2 * COUNT]
LINKS = (LABELS[:COUNT, None] == LABELS[:COUNT]).float()


def attention(net, x, links):
    h = net.first(x)
    return net.last((h @ h.T).masked_fill(links == 0, -1e9).softmax(1) @ h)


def nearest(net, x):
    return net.last(net.first(x)[torch.cdist(x, x).topk(3, largest=False)[1]].mean(1))


def hard_negatives(net, x, others):
    scores = net.first(x) @ torch.cat([net.first(x.roll(1, 1)), net.first(others)]).T
    return (scores.logsumexp(1) - scores.diagonal()).mean()


def relations(net, x, others):
    return net.last((net.first(x)[:, None] - net.first(others)).abs()).sum(-1)


@pytest.mark.parametrize(
    "run, inputs, is_fault",
    [
        (attention, (INPUTS, LINKS), False),
        (lambda net, x: attention(net, x, LINKS), (INPUTS,), False),
        (nearest, (INPUTS,), False),
        (hard_negatives, (INPUTS, OTHERS), False),
        (relations, (INPUTS, OTHERS), False),
        (attention, (INPUTS, torch.ones(COUNT, COUNT).tril()), True),
    ],
    ids=["edges", "fixed edges", "neighbours", "negatives", "pairs", "causal mask over the batch"],
)
def test_examples_may_meet_along_edges_or_to_be_compared(run, inputs, is_fault):
    torch.manual_seed(0)
    model = Net(run, first=nn.Linear(64, 16), last=nn.Linear(16, 10))
    model.forward = lambda *given: run(model, *given)
    assert ("batch_mixing" in codes(diagnose(model, inputs))) == is_fault


def test_an_unrolled_cell_and_parallel_branches_are_shallow():
    def unrolled(net, x):
        state = None
        for pixel in x[..., None].unbind(1):
            state = net.cell(pixel, state)
        return net.head(state)

    def side_by_side(net, x):
        return net.head(torch.cat([each(x) for each in net.branches], 1).relu())

    torch.manual_seed(0)
    branches = nn.ModuleList(nn.Linear(64, 2) for _ in range(32))
    assert not diagnose(Net(side_by_side, branches=branches, head=nn.Linear(64, 10)), INPUTS).findings
    cell = Net(unrolled, cell=nn.GRUCell(1, 64), head=nn.Linear(64, 10))
    assert not diagnose(cell, torch.randn(32, 60)).findings


@pytest.mark.parametrize("targets, expected", [(IMAGES[:64], []), (IMAGES[64:128], ["bottleneck"])])
def test_a_narrow_code_is_a_design_if_the_target_is_the_input(targets, expected):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 3), nn.Linear(3, 64))
    noisy = IMAGES[:64] + 0.3 * torch.randn(64, 64)
    assert codes(diagnose(model, noisy, labels=targets, loss=F.mse_loss)) == expected


def test_an_autoencoder_is_judged_by_what_its_code_can_hold():
    torch.manual_seed(0)
    inputs = 0.5 + 0.2 * torch.randn(2400, 16) @ torch.randn(16, 64) / 4
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2), nn.Linear(2, 64))
    optimizer, batches = (
        torch.optim.Adam(model.parameters(), 0.01),
        DataLoader(TensorDataset(inputs, inputs), 64),
    )
    assert not diagnose(model, batches, loss=F.mse_loss, optimizer=optimizer, steps=100).findings


@pytest.mark.parametrize("is_also_free", [True, False])
def test_a_clipped_value_is_no_fault_beside_a_free_one(is_also_free):
    def loss(values, targets):
        clipped = (values.clamp(-0.2, 0.2) - targets) ** 2
        return (torch.max((values - targets) ** 2, clipped) if is_also_free else clipped).mean()

    torch.manual_seed(0)
    found = diagnose(nn.Linear(64, 1), INPUTS, labels=LABELS[:COUNT, None] / 3, loss=loss)
    assert codes(found) == ([] if is_also_free else ["target_scale"])


def test_two_dropouts_of_one_half_do_not_drown_a_signal():
    torch.manual_seed(0)
    first, second = (nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout()) for _ in range(2))
    nn.init.constant_(first[0].bias, 3)
    assert "dropout_noise" not in codes(diagnose(nn.Sequential(first, second, nn.Linear(64, 10)), INPUTS))


@pytest.mark.parametrize("eps, severity", [(0.8, "note"), (16, "at_risk")])
def test_a_large_eps_is_a_note_unless_it_shrinks_the_signal(eps, severity):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256, eps), nn.ReLU(), nn.Linear(256, 10))
    assert [(each.code, each.severity) for each in diagnose(model, INPUTS).findings] == [
        ("norm_eps", severity)
    ]


def test_the_sums_in_a_dice_loss_are_no_targets():
    def loss(logits, masks):
        overlap = (logits.sigmoid() * masks).sum(1)
        missed, extra = masks.sum(1) - overlap, logits.sigmoid().sum(1) - overlap
        return (1 - 2 * overlap / (2 * overlap + missed + extra)).mean()

    torch.manual_seed(0)
    assert not diagnose(nn.Linear(64, 64), INPUTS, labels=(INPUTS > 0).float(), loss=loss).findings
