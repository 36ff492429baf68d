"""What a repair must leave alone."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import skipscope
from skipscope.cli.app import build
from tests.repairing import networks
from tests.repairing.networks import SICK, WIDTH, Block, batch, digits, linear, train


def state(model):
    return copy.deepcopy(model.state_dict())


def differing(model, old):
    assert list(model.state_dict()) == list(old)
    return [key for key, tensor in model.state_dict().items() if not torch.equal(tensor, old[key])]


def hopeless():
    return nn.Sequential(nn.Linear(64, 1), nn.LayerNorm(1), nn.Linear(1, WIDTH), nn.ReLU(), linear(10))


@pytest.mark.parametrize("name", ["absurd_eps", "weight_norm", "shared_layer"])
def test_exactly_the_listed_tensors_change(name):
    model = SICK[name]()
    old, parameters, random, inputs = state(model), list(model.parameters()), torch.get_rng_state(), batch()
    result = skipscope.repair(model, inputs)
    named = model.state_dict(keep_vars=True)
    assert {named[each.parameter] for each in result.changes} == {named[key] for key in differing(model, old)}
    assert all(change.action and change.reason for change in result.changes)
    assert all(a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(random, torch.get_rng_state())


def test_the_seed_alone_decides_the_weights():
    def repaired(seed):
        model = networks.stack(lambda: nn.Sequential(linear(), nn.ReLU(), nn.Dropout(0.02)))
        skipscope.repair(model, batch(), seed=seed)
        return model

    first = state(repaired(1))
    assert not differing(repaired(1), first)
    assert differing(repaired(2), first)


def test_a_dry_run_reports_what_a_real_one_does():
    model = SICK["relu"]()
    old = state(model)
    dry = skipscope.repair(model, batch(), dry_run=True)
    assert not dry.applied and not differing(model, old)
    real = skipscope.repair(model, batch())
    assert real.applied and dry.changes == real.changes and dry.after.verdict == real.after.verdict


def test_a_healthy_network_is_left_alone_even_if_a_repair_made_it():
    model = SICK["highway"]()
    skipscope.repair(model, batch())
    old = state(model)
    result = skipscope.repair(model, batch(), seed=1)
    assert not result.applied and not result.changes and not differing(model, old)


def test_a_bottleneck_gets_advice_and_keeps_its_weights():
    model = hopeless()
    old = state(model)
    result = skipscope.repair(model, batch())
    assert not result.applied and not result.changes and not differing(model, old)
    assert result.after.verdict == "failing"
    (bottleneck,) = (each for each in result.before.findings if each.code == "bottleneck")
    assert bottleneck.remedy in result.advice[0]


@pytest.mark.parametrize("failing_call", [1, 2])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_halfway_restores_the_weights(failing_call, error):
    calls = []

    def fragile(x):
        if differing(model, old):
            calls.append(x)
        if len(calls) == failing_call:
            raise error
        return x

    model = SICK["relu"]().append(Block(fragile))
    old = state(model)
    with pytest.raises((skipscope.ModelError, KeyboardInterrupt)):
        skipscope.repair(model, batch())
    assert not differing(model, old)


def test_frozen_weights_stay_and_the_rest_is_set_round_them():
    model = SICK["relu"]()
    model[5].requires_grad_(False)
    old = state(model)
    assert skipscope.repair(model, batch()).applied
    assert set(old) - set(differing(model, old)) == {"5.parts.0.weight", "5.parts.0.bias"}
    assert train(model) > 0.8


@pytest.fixture
def trained():
    model = networks.of_widths(64, 64)
    train(model, steps=400)
    return model


def test_a_trained_backbone_is_kept_under_a_sick_top(trained):
    model = nn.Sequential(trained[:-1], SICK["relu"]())
    old = state(model)
    assert skipscope.repair(model, batch()).applied
    assert all(key.startswith("1.") for key in differing(model, old))


def test_trained_weights_are_replaced_only_on_request(trained):
    nn.init.constant_(trained[2].bias, -100)
    old = state(trained)
    result = skipscope.repair(trained, batch())
    assert not differing(trained, old) and "overwrite_trained" in " ".join(result.advice)
    assert skipscope.repair(trained, batch(), overwrite_trained=True).after.verdict == "healthy"


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(), nn.MultiMarginLoss()])
def test_lightly_trained_weights_are_known_by_the_labels_under_any_loss(loss):
    inputs, model = batch(), nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    nn.init.normal_(model[2].weight, std=10)
    labels = model(inputs).argmax(1)  # as if training had left no mark on the weights
    old = state(model)
    result = skipscope.repair(model, inputs, labels=labels, loss=loss)
    assert result.before.verdict != "healthy" and not differing(model, old)
    assert "beats a constant guess" in result.advice[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions(dtype):
    model = SICK["fused_gate"]().to(dtype)
    assert skipscope.repair(model, batch().to(dtype)).after.verdict == "healthy"
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_a_loader_under_inference_mode():
    model = SICK["tanh"]()
    loader = DataLoader(TensorDataset(*digits()), batch_size=4, shuffle=True)
    with torch.inference_mode():
        assert skipscope.repair(model, loader).applied
    assert train(model) > 0.8


@pytest.mark.parametrize("seed", [-1, 0.5, None])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(skipscope.InputError, match="seed"):
        skipscope.repair(SICK["relu"](), batch(), seed=seed)


def run(*words):
    return CliRunner().invoke(build(), [str(word) for word in words])


SICK_NAME = ("mlp-60", "-o", "width=32", "-o", "weight_var=0.3", "-o", "bias_var=0.01")


def test_the_command_writes_weights_that_diagnose_as_healthy(tmp_path):
    out = tmp_path / "new" / "weights.safetensors"
    report = json.loads(run("repair", *SICK_NAME, "--out", out, "--json").stdout)
    assert (report["before"]["verdict"], report["after"]["verdict"]) == ("failing", "healthy")
    assert {change["parameter"] for change in report["changes"]} <= set(safetensors.torch.load_file(out))
    assert json.loads(run("diagnose", *SICK_NAME, "--weights", out, "--json").stdout)["verdict"] == "healthy"


def test_the_command_writes_nothing_on_a_dry_run_or_a_failure(tmp_path):
    out = tmp_path / "weights.safetensors"
    assert "planned" in run("repair", *SICK_NAME, "--out", out, "--dry-run").stdout
    failed = run("repair", f"{__name__}:hopeless", "--input-shape", 64, "--out", out, "--check")
    assert failed.exit_code == 1 and "not written" in failed.stderr
    assert not out.exists()


@pytest.mark.parametrize("words", [(), ("--out", "weights.pt")])
def test_the_command_needs_a_safetensors_file(words):
    result = run("repair", "mlp-3", *words)
    assert result.exit_code == 2 and "--out" in result.stderr
