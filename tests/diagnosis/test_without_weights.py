"""A factory's verdict comes from theory alone, and is that of the built model."""

import pytest
import torch
from torch import nn

import skipscope
from benchmarks.survey.networks import Gated, Transformer, dense, stack
from skipscope.errors import InputError

WIDE = 320


def changed(build, change):
    def factory():
        model = build()
        with torch.no_grad():
            change(model)
        return model

    return factory


def plain(depth, activation="relu", norm=None, dropout=0):
    return lambda: dense(depth, WIDE, activation, norm, dropout, 1, shape=(64,))


def each_weight(initialise):
    return lambda model: [initialise(each) for each in model.parameters() if each.ndim > 1]


CASES = {
    "shallow": (plain(2), None),
    "zero head": (changed(plain(2), lambda model: model[-1].weight.zero_()), None),
    "deep": (plain(30), "collapse"),
    "deep with a zero head": (changed(plain(30), lambda model: model[-1].weight.zero_()), "collapse"),
    "batch norm": (plain(40, norm="batch"), "chaos"),
    "large": (changed(plain(6), each_weight(nn.init.normal_)), "exploding_activations"),
    "huge": (changed(plain(40), each_weight(nn.init.normal_)), "overflow"),
    "saturated": (changed(plain(6, "tanh"), each_weight(nn.init.normal_)), "saturated_units"),
    "constant": (changed(plain(3), each_weight(lambda each: each.fill_(0.01))), "identical_units"),
    "dead": (changed(plain(3), lambda model: model[3].bias.fill_(-8)), "dead_units"),
    "zero layer": (changed(plain(3), lambda model: model[3].weight.zero_() @ model[3].bias.zero_()), "stuck"),
    "frozen": (changed(plain(2), lambda model: model.requires_grad_(False)), "not_updated"),
    "dropout": (plain(12, norm="layer", dropout=0.5), "dropout_noise"),
    "open gates": (lambda: stack(Gated, 40, WIDE, (64,), activation="relu", form="transform"), "open_gates"),
    "no skips": (lambda: Transformer(8, WIDE, "relu", "skipless", False, (64,), 10), "token_collapse"),
}


@pytest.fixture
def inputs():
    return torch.randn(16, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", CASES)
def test_theory_finds_what_measurement_does(name, inputs):
    factory, code = CASES[name]
    torch.manual_seed(0)
    for model in (factory, factory()):
        diagnosis = skipscope.diagnose(model, inputs)
        assert [each.code for each in diagnosis.findings][:1] == [code] * bool(code)
        assert (diagnosis.verdict == "healthy") == (code is None)


def test_it_is_marked_as_predicted_wherever_it_is_shown(inputs, tmp_path):
    diagnosis = skipscope.diagnose(plain(30), inputs)
    diagnosis.save(tmp_path / "report.json")
    again = skipscope.load_report(tmp_path / "report.json")
    assert again.measured.predicted and again.findings == diagnosis.findings
    assert again.summary().startswith("FAILING (predicted)")
    assert "predicted by theory" in again.to_html()


def test_a_model_of_sixteen_billion_weights_gets_a_verdict():
    def factory():
        pairs = ((nn.Linear(2**15, 2**15), nn.Sigmoid()) for _ in range(15))
        return nn.Sequential(
            nn.Linear(8, 2**15), *(each for pair in pairs for each in pair), nn.Linear(2**15, 4)
        )

    assert skipscope.diagnose(factory, torch.randn(8, 8)).findings[0].code == "collapse"


def test_what_needs_weights_is_refused(inputs):
    with pytest.raises(InputError, match="pass the model that it returns"):
        skipscope.diagnose(plain(2), inputs, optimizer=torch.optim.SGD([nn.Parameter(torch.ones(1))]))
