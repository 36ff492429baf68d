"""Each exemption changes the result of a case. One that does not is to be deleted."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.changes import STORED
from skipscope.diagnosis import judge
from skipscope.diagnosis.exemptions import EXEMPTIONS
from tests.diagnosis.digits import IMAGES, LABELS, diagnose


class Net(nn.Module):
    def __init__(self, run, **modules):
        super().__init__()
        self.run, self.parts = run, nn.ModuleDict(modules)

    def forward(self, x):
        return self.run(x, **self.parts)


def dense(*middle):
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), *middle, nn.Linear(128, 10))


def trained():
    model = dense(nn.Linear(128, 128), nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in torch.randint(len(IMAGES), (200, 128)):
        optimizer.zero_grad()
        F.cross_entropy(model(IMAGES[batch]), LABELS[batch]).backward()
        optimizer.step()
    return model


def trial_learns():
    model = dense()
    first = copy.deepcopy(model).requires_grad_(False)
    both = Net(lambda x, model, first: (model(x), first(x)), model=model, first=first)

    def loss(outputs, labels):
        return (
            F.cross_entropy(outputs[0], labels) + 3 * (outputs[0].sum(1) - outputs[1].sum(1)).square().mean()
        )

    return both, {"loss": loss, "optimizer": torch.optim.Adam(model.parameters(), 3e-3)}


def steps_lost_in_eps():
    model = dense()
    return model, {"optimizer": torch.optim.AdamW(model.parameters(), 1e-3, eps=1e8)}


def narrow_but_learns():
    model = dense(nn.Linear(128, 3), nn.Linear(3, 128))
    return model, {"optimizer": torch.optim.Adam(model.parameters(), 1e-2)}


def trained_weights():
    narrow = nn.Linear(128, 2)
    nn.init.constant_(narrow.bias, 10)
    return nn.Sequential(trained()[:4], narrow, nn.ReLU(), nn.Linear(2, 2)), {}


def trained_on_these_inputs():
    model, units = trained(), torch.tensor([1.0] * 63 + [1000.0])
    model[0].weight.data /= units
    return model, {"inputs": IMAGES[:64] * units}


def backbone_left_alone():
    body, head = trained()[:4], nn.Linear(128, 10)
    return nn.Sequential(body, head), {"optimizer": torch.optim.Adam(head.parameters(), 3e-3)}


def target_network():
    def run(x, online, target):
        return online(x) - 0.5 * target(x).detach()

    online = dense()
    return Net(run, online=online, target=copy.deepcopy(online)), {}


def target_not_detached():
    def run(x, online, target):
        return online(x)[:, 0], x[:, 20] + 0.9 * target(x.roll(1, 1)).amax(1)

    online = dense()
    model = Net(run, online=online, target=copy.deepcopy(online))
    optimizer = torch.optim.Adam(online.parameters())
    return model, {"loss": lambda values, labels: F.mse_loss(*values), "optimizer": optimizer}


def trained_head():
    model = trained()
    model[-1].weight.data *= 8
    return model, {}


def eps_compensated():
    model = dense(nn.Linear(128, 128), nn.LayerNorm(128, 1.0), nn.ReLU())
    nn.init.normal_(model[2].weight, std=0.5)
    return model, {}


def dropout_in_branches():
    def run(x, first, branches, head):
        x = first(x)
        for branch in branches:
            x = x + branch(x)
        return head(x)

    branches = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.8)) for _ in range(24))
    return Net(run, first=nn.Linear(64, 64), branches=branches, head=nn.Linear(64, 10)), {}


def residual_chaos():
    def run(x, first, branches, head):
        x = first(x)
        for branch in branches:
            x = F.batch_norm(x + branch(x), None, None, training=True).relu()
        return head(F.layer_norm(x, (512,)))

    def branch():
        norms = [nn.BatchNorm1d(512) for _ in range(2)]
        return nn.Sequential(nn.Linear(512, 512), norms[0], nn.ReLU(), nn.Linear(512, 512), norms[1])

    return Net(
        run,
        first=nn.Linear(64, 512),
        branches=nn.ModuleList(branch() for _ in range(30)),
        head=nn.Linear(512, 10),
    ), {}


@pytest.mark.parametrize("exemption", EXEMPTIONS, ids=lambda each: each.applies.__name__)
def test_it_changes_the_result_of_its_case(exemption, monkeypatch):
    if exemption.case:  # `python -m benchmarks.changes` runs these
        assert any(set(exemption.case.split()) <= set(key.split()) for key in json.loads(STORED.read_bytes()))
        return
    torch.manual_seed(0)
    model, options = globals()[exemption.applies.__name__]()
    exempt = diagnose(model, **options).findings
    monkeypatch.setattr(judge, "EXEMPTIONS", [each for each in EXEMPTIONS if each is not exemption])
    severities = [
        [(each.code, each.severity) for each in found]
        for found in (exempt, diagnose(model, **options).findings)
    ]
    assert severities[0] != severities[1]
