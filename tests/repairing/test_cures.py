"""A repaired network must learn, whatever its diagnosis says."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import skipscope
from tests.repairing import networks
from tests.repairing.networks import SICK, WIDTH, batch, digits, linear, train


@pytest.mark.parametrize("name", SICK)
def test_a_sick_network_trains_after_repair(name):
    model = SICK[name]()
    result = skipscope.repair(model, batch())
    assert result.applied, result.advice
    assert {each.code for each in result.after.findings if each.severity != "note"} <= {"norm_eps"}
    assert train(model) > 0.8


@pytest.mark.parametrize("name", ["relu", "highway", "post_norm"])
def test_the_short_run_fails_without_repair(name):
    assert train(SICK[name]()) < 0.7


@pytest.mark.parametrize(("norm", "rate"), [(nn.BatchNorm1d, 0.05), (nn.LayerNorm, 0.02)])
def test_a_deep_normalised_stack_bears_the_rate_of_a_shallow_one(norm, rate):
    torch.manual_seed(0)
    blocks = [each for _ in range(40) for each in (norm(32), nn.ReLU(), nn.Linear(32, 32))]
    model = nn.Sequential(nn.Linear(64, 32), *blocks, nn.ReLU(), nn.Linear(32, 10))
    assert skipscope.repair(model, batch()).applied
    train(model, 70, torch.optim.SGD(model.parameters(), rate, 0.9, fused=True))
    # At the full rate, the accuracy jumps from step to step, and rounding would decide where it ends.
    assert train(model, 20, torch.optim.SGD(model.parameters(), rate / 5, 0.9, fused=True)) > 0.85


@settings(max_examples=8, phases=[Phase.generate])
@given(
    widths=st.lists(st.integers(16, 41), min_size=30, max_size=40),
    slope=st.sampled_from([0, 0.2]),
    seed=st.integers(0, 2**32),
)
def test_a_rectifier_stack_becomes_an_isometry_at_any_widths(widths, slope, seed):
    model = networks.of_widths(16, *widths, 16, 16)
    for index in range(1, len(model), 2):
        model[index] = nn.LeakyReLU(slope)
    assert skipscope.repair(model, batch(), seed=seed).applied
    first, second = (torch.autograd.functional.jacobian(model[:-2], each) for each in batch()[:2])
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    singular = torch.linalg.svdvals(first)[:8]
    assert singular[-1] / singular[0] > 0.99


@pytest.mark.parametrize(("name", "sign"), [("highway", -1), ("carry_gate", 1), ("lerp", -1)])
def test_gates_are_closed_in_their_own_convention(name, sign):
    model = SICK[name]()
    skipscope.repair(model, batch())
    for block in model[1:-1]:
        assert sign * block.parts[1].bias.mean() > math.log(networks.DEPTH)
        assert block.parts[0].bias.mean().abs() < 0.2


def test_an_oversized_head_is_named_and_only_rescaled():
    model = nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.ReLU(), nn.Linear(512, 10))
    nn.init.normal_(model[3].weight)
    old = model[3].weight.clone()
    images, labels = batch(), digits()[1][: len(batch())]
    assert F.cross_entropy(model(images), labels) > 15

    result = skipscope.repair(model, images, labels=labels)

    assert ("oversized_head", "3") in [(each.code, each.layer) for each in result.before.findings]
    assert [change.parameter for change in result.changes] == ["3.weight", "3.bias"]
    assert F.cosine_similarity(model[3].weight.flatten(), old.flatten(), 0) > 0.9999
    assert F.cross_entropy(model(images), labels).item() == pytest.approx(math.log(10), abs=0.2)


def test_a_dead_relu_on_a_single_output_comes_alive():
    model = nn.Sequential(nn.Linear(64, WIDTH), nn.Tanh(), linear(1), nn.ReLU())
    nn.init.constant_(model[2].bias, -5)
    skipscope.repair(model, batch())
    assert (model(digits()[0]) > 0).float().mean() > 0.9


def test_a_repair_in_eval_mode_holds_in_train_mode():
    model = networks.blocks(lambda x, f, n: n(f(x)).relu(), linear, networks.batch_norm()).eval()
    assert skipscope.repair(model, batch()).applied
    assert not any(module.training for module in model.modules())
    assert train(model) > 0.8


def test_a_language_model_keeps_its_tied_head():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 200, "n_positions": 8, "n_embd": 32, "n_layer": 6, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=2.0))
    tokens = torch.randint(200, (16, 8))
    assert model(tokens, labels=tokens).loss > 20

    assert skipscope.repair(model, tokens).after.verdict == "healthy"

    assert model.lm_head.weight is model.transformer.wte.weight
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(math.log(200), abs=0.3)


def test_shrinking_a_tied_head_does_not_let_the_positions_drown_the_tokens():
    def forward(ids, words, places, layer, norm, head):
        x = words(ids) + places(torch.arange(8))
        return head(norm(x + layer(x).relu()))

    words, places, head = nn.Embedding(100, 64), nn.Embedding(8, 64), nn.Linear(64, 100, bias=False)
    head.weight = words.weight
    model = networks.Block(forward, words, places, nn.Linear(64, 64), nn.LayerNorm(64), head)
    result = skipscope.repair(model, torch.randint(100, (16, 8)))
    assert result.applied
    assert places.weight.std() < 2 * words.weight.std()
    assert result.after.measured.layers[-1].angle > math.radians(40)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_stack_of_recurrent_layers_is_diagnosed_and_cured(kind):
    def read(rows, layers, head):
        return head(layers(rows.view(-1, 4, 16))[0][:, -1])

    model = networks.Block(read, kind(16, 32, 16, batch_first=True), nn.Linear(32, 10))
    assert train(copy.deepcopy(model)) < 0.4
    result = skipscope.repair(model, batch())
    assert "collapse" in [finding.code for finding in result.before.findings]
    assert result.applied
    assert train(model) > 0.6


@pytest.mark.parametrize("depths", [(8,), (1, 3, 4)])
def test_a_repaired_stack_of_recurrent_layers_still_passes_the_latest_input_on(depths):
    def read(sequences, *layers):
        for layer in layers:
            sequences = layer(sequences)[0]
        return sequences

    torch.manual_seed(0)
    model = networks.Block(read, *(nn.LSTM(32, 32, depth, batch_first=True) for depth in depths))
    inputs = torch.randn(32, 12, 32)
    assert skipscope.repair(model, inputs).applied
    changed = torch.cat([inputs[:, :-1], torch.randn(32, 1, 32)], 1)
    before, after = model(inputs)[:, -1], model(changed)[:, -1]
    assert (after - before).norm() > 0.5 * before.norm()


def test_the_last_layer_of_a_stack_without_biases_keeps_a_usual_scale():
    model = skipscope.create_model("mlp-30", in_features=6, width=32, weight_var=0.33, seed=0)
    inputs = torch.randn(64, 6)
    assert skipscope.repair(model, inputs).applied
    assert 0.2 < model.blocks(inputs).std() < 2


@pytest.mark.parametrize("kind", ["usual", "slow", "cumulative", "frozen", "instance", "in_eval_mode"])
def test_a_repaired_stack_with_running_statistics_works_in_eval_mode_at_once(kind):
    def block():
        momentum = {"slow": 0.001, "cumulative": None}.get(kind, 0.1)
        norm = nn.InstanceNorm1d if kind == "instance" else nn.BatchNorm1d
        norm = norm(16, momentum=momentum, affine=True, track_running_stats=True)
        return nn.Conv1d(16, 16, 1), norm.requires_grad_(kind != "frozen"), nn.ReLU()

    model = nn.Sequential(*(each for _ in range(40) for each in block()), nn.Flatten(), nn.Linear(512, 4))
    inputs, unseen = torch.randn(2, 16, 16, 32)
    assert skipscope.repair(model.train(kind != "in_eval_mode"), inputs).applied
    in_eval_mode = model.eval()(unseen)
    assert 0.2 < in_eval_mode.std() < 0.8
    assert F.cosine_similarity(in_eval_mode.flatten(), model.train()(unseen).flatten(), 0) > 0.7


@pytest.mark.parametrize("normalised", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("training", [True, False])
def test_a_spectrally_normalised_stack_works_at_once_and_learns(normalised, training):
    model = networks.plain(F.relu, lambda: normalised(linear()), depth=40).train(training)
    assert skipscope.repair(model, batch()).after.verdict == "healthy"
    assert 0.2 < model.eval()(digits()[0]).std() < 0.8
    if training:
        assert train(model) > 0.8


def siren(depth):
    return networks.plain(lambda x: torch.sin(30 * x), depth=depth)


def test_a_chaotic_siren_learns_at_the_rate_that_its_repair_names():
    model = siren(10)
    (advice,) = skipscope.repair(model, batch()).advice
    rate = float(re.search(r"about (\S+) under Adam", advice)[1])
    assert train(copy.deepcopy(model)) < 0.5
    assert train(model, 150, torch.optim.Adam(model.parameters(), rate)) > 0.8


def test_a_siren_that_is_initialised_as_published_is_left_alone():
    model = siren(9)
    model[0] = networks.Block(lambda x, f: torch.sin(30 * f(x)), model[0])
    nn.init.uniform_(model[0].parts[0].weight, -1 / 64, 1 / 64)
    for weight in list(model.parameters())[2::2]:
        nn.init.uniform_(weight, -math.sqrt(6 / WIDTH) / 30, math.sqrt(6 / WIDTH) / 30)
    result = skipscope.repair(model, batch())
    assert result.before.verdict == "at_risk"
    assert not result.applied and "sines" in result.advice[0]
