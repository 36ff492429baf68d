"""The prediction within a diagnosis: few inputs, marks where it is wrong, and no work past them."""

from math import isnan, radians

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skipscope
from skipscope import diagnose
from skipscope.theory.registry import RULES
from tests.theory.cases import Wired, dense, smooth

X = smooth(8, 12)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def wrong_rule(monkeypatch):
    """`nan_to_num` changes nothing, but this rule says that it makes all inputs alike."""
    monkeypatch.setitem(RULES, "nan_to_num", None)
    skipscope.rule(torch.nan_to_num)(lambda input: input + 10)


def errors(diagnosis):
    return [abs(a.angle - b.angle) for a, b in zip(diagnosis.predicted, diagnosis.measured, strict=True)]


def test_theory_stops_where_it_parts_from_the_measurement(wrong_rule, tmp_path):
    model = nn.Sequential(dense(12), Wired(torch.nan_to_num), *(dense() for _ in range(45)))
    diagnosis = diagnose(model, X)
    predicted = diagnosis.predicted
    assert predicted.unreliable_from == "1"
    assert "parts from the measurement at module 1," in predicted.notes[-2]
    assert [row.name for row in predicted] == [row.name for row in diagnosis.measured]
    assert errors(diagnosis)[0] < radians(6) and isnan(predicted["46"].angle)

    for suffix in ("json", "html", "txt", "png"):
        diagnosis.save(tmp_path / f"report.{suffix}")
    assert skipscope.load_report(tmp_path / "report.json").predicted.unreliable_from == "1"
    assert "nan" not in (diagnosis.summary() + skipscope.Comparison(diagnoses=(diagnosis,)).summary()).split()


def test_a_side_branch_that_is_off_does_not_condemn_later_rows(wrong_rule):
    def forward(x, stem, branch, head):
        return head((h := stem(x)) + branch(h.nan_to_num()))

    model = Wired(forward, dense(12), nn.Linear(192, 192, bias=False), dense())
    nn.init.zeros_(model.layers[1].weight)
    diagnosis = diagnose(model, X)
    assert diagnosis.predicted.unreliable_from is None
    assert [row.name for row in diagnosis.predicted if row.source == "measured"] == ["nan_to_num"]
    assert max(errors(diagnosis)) < radians(6)


def test_typical_inputs_are_followed_and_results_repeat():
    inputs = smooth(24, 3, 8, 8)
    inputs[:6] = inputs[0] + 0.1 * inputs[:6]  # the first inputs are far from typical
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU())
    diagnosis = diagnose(model, inputs)
    assert "typical ones of the 24 inputs" in diagnosis.predicted.notes[0]
    assert "measured" not in {row.source for row in diagnosis.predicted}
    assert diagnosis.predicted.unreliable_from is None
    assert max(errors(diagnosis)) < radians(5)
    assert diagnose(model, inputs).predicted == diagnosis.predicted


def test_batch_norm_on_some_inputs_is_centred_over_the_whole_batch():
    model = nn.Sequential(dense(12), nn.BatchNorm1d(192))
    inputs = smooth(2000, 12)
    predicted, measured = skipscope.predict(model, inputs, memory=1 << 20), skipscope.measure(model, inputs)
    assert predicted[-1].angle == pytest.approx(measured[-1].angle, abs=radians(1))


def test_attention_that_mixes_heads_is_measured_until_it_is_applied():
    def forward(x, projection, mix, head):
        q, k, v = (each.unflatten(-1, (6, -1)).transpose(1, 2) for each in projection(x).chunk(3, -1))
        scores = mix((q @ k.mT / 6).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return head((F.dropout(scores.softmax(-1), 0.0) @ v).transpose(1, 2).flatten(2))

    model, inputs = Wired(forward, dense(12, 576), nn.Linear(6, 6), dense()), smooth(8, 5, 12)
    predicted, measured = skipscope.predict(model, inputs), skipscope.measure(model, inputs)
    assert predicted[-1].source == "resumed"
    assert all(abs(a.angle - b.angle) < radians(4) for a, b in zip(predicted, measured, strict=True))
