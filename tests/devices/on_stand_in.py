"""Tests on the stand-in accelerator. `test_processes.py` runs them in a process of their own."""

import copy
import json
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import skipscope
from examples.findings import EXAMPLES
from skipscope.capture import preserved
from skipscope.cli.app import build
from skipscope.measurement import pair_angles
from tests.devices import stand_in
from tests.devices.networks import INPUTS, LABELS, codes, mlp
from tests.devices.stand_in import DEVICE, GENERATOR, without_float64
from tests.measurement.reference import InFloat32, large_input

SEQUENCES = INPUTS[:16].view(16, 4, 4).repeat(1, 1, 4)


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.head = function, nn.Linear(16, 4)
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, x):
        return self.head(self.function(self, x))


def attend(model, x):
    queries, keys, values = model.first(x).chunk(3, -1)
    return ((queries @ keys.mT / 4).masked_fill(model.mask == 0, -torch.inf).softmax(-1) @ values).mean(1)


def cast_before_no_rule(model, x):
    return model.first(x).relu().to(x.device).half().type_as(x).cumsum(-1)


def cnn():
    layers = nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 4)), SEQUENCES.view(16, 4, 4, 4)


def lstm():
    first = nn.LSTM(16, 16, 2, batch_first=True, dropout=0.2)
    return Custom(lambda model, x: model.first(x)[0][:, -1], first=first).eval(), SEQUENCES


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    return nn.Sequential(nn.Embedding(20, 16), block, nn.Linear(16, 4)), torch.randint(20, (16, 4))


NETWORKS = {
    "deep": lambda: (mlp(12), INPUTS),
    "cnn": cnn,
    "transformer": transformer,
    "attention": lambda: (Custom(attend, first=nn.Linear(16, 48), mask=torch.ones(4, 4).tril()), SEQUENCES),
    "type_as": lambda: (Custom(cast_before_no_rule, first=nn.Linear(16, 16)), INPUTS),
    "lstm in eval mode": lstm,
}


@contextmanager
def restricted():
    """The device has no float64, and is the default one."""
    with without_float64(), DEVICE:
        yield


with restricted():  # a module loads on first use, under whatever is then the default device
    for name in skipscope.__all__:
        getattr(skipscope, name)


def moved(model, *tensors):
    return copy.deepcopy(model).to(DEVICE), *(each.to(DEVICE) for each in tensors)


def angles(profile):
    return [row.angle for row in profile.layers]


def adam(model):
    return {"optimizer": torch.optim.Adam(model.parameters(), 3e-3, foreach=False), "steps": 4}


def test_the_stand_in_keeps_the_rules_of_real_devices():
    model, inputs = moved(*lstm())
    with pytest.raises(RuntimeError, match="same device"):
        inputs + SEQUENCES
    with pytest.raises(RuntimeError, match="training mode"):
        model(inputs).sum().backward()
    with without_float64(), pytest.raises(TypeError, match="float64"):
        inputs.double()


@pytest.mark.parametrize("name", NETWORKS)
def test_a_diagnosis_is_that_of_the_cpu(name):
    model, inputs = NETWORKS[name]()
    labels = LABELS[: len(inputs)]
    expected = skipscope.diagnose(model, inputs, labels=labels)
    model, inputs, labels = moved(model, inputs, labels)
    with restricted():
        found = skipscope.diagnose(model, inputs, labels=labels)
    assert (codes(found), found.checked, found.notes) == (codes(expected), expected.checked, expected.notes)
    assert angles(found.measured) == pytest.approx(angles(expected.measured), rel=0.01)
    assert angles(found.predicted) == pytest.approx(angles(expected.predicted), rel=0.01)
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("name", ["cnn", "type_as", "lstm in eval mode"])
@pytest.mark.parametrize("analysis", [skipscope.measure, skipscope.predict])
def test_a_profile_is_that_of_the_cpu(analysis, name):
    model, inputs = NETWORKS[name]()
    expected, (model,) = analysis(model, inputs), moved(model)
    with restricted():
        found = analysis(model, inputs)
    assert angles(found) == pytest.approx(angles(expected), rel=1e-3)
    gradients = [[row.grad_rms for row in each.layers] for each in (found, expected)]
    assert gradients[0] == pytest.approx(gradients[1], rel=1e-3, nan_ok=True)


@pytest.mark.parametrize("name", ["cnn", "lstm in eval mode"])
def test_a_trial_is_that_of_the_cpu(name):
    model, inputs = NETWORKS[name]()
    options = {"loss": F.cross_entropy, "predict": False}
    loader = DataLoader(TensorDataset(inputs, LABELS[:16]), 8)
    expected = skipscope.diagnose(model, loader, **options, **adam(model))
    model, *data = moved(model, inputs, LABELS[:16])
    with restricted():
        found = skipscope.diagnose(model, DataLoader(TensorDataset(*data), 8), **options, **adam(model))
    assert found.trial.losses == pytest.approx(expected.trial.losses, rel=1e-3)
    assert codes(found) == codes(expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda *args: skipscope.kernel(*args, kind="ntk"),
        lambda *args: skipscope.empirical_ntk(*args, outputs=1),
    ],
    ids=["kernel", "empirical_ntk"],
)
@pytest.mark.parametrize("limits", [nullcontext, restricted])
def test_a_kernel_is_that_of_the_cpu(call, limits):
    for model, inputs in ((mlp(2), INPUTS), cnn()):
        expected, arguments = call(model, inputs[:4]), moved(model, inputs[:4])
        with limits():
            found = call(*arguments)
        assert found.is_cpu == (limits is restricted)
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-6)


def test_an_estimator_takes_the_device():
    features, labels = INPUTS.numpy(), LABELS.numpy()
    expected = skipscope.KernelClassifier().fit(features[:16], labels[:16]).decision_function(features)
    with restricted():
        fitted = skipscope.KernelClassifier(device="sim").fit(features[:16], labels[:16])
        assert fitted.decision_function(features) == pytest.approx(expected, abs=1e-6)


def test_a_repair_gives_the_weights_that_it_gives_on_the_cpu():
    expected = mlp(12)
    model, inputs = moved(expected, INPUTS)
    skipscope.repair(expected, INPUTS)
    with restricted():
        result = skipscope.repair(model, inputs)
    assert (result.before.verdict, result.after.verdict) == ("failing", "healthy")
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("size", [50, 20_000])
@pytest.mark.parametrize("shared", [0, 1000], ids=["apart", "nearly parallel"])
def test_angles_are_exactly_those_of_the_cpu_even_under_autocast(size, shared):
    features = torch.randn(4, size) + shared
    with without_float64(), torch.autocast("sim", torch.bfloat16):
        assert torch.equal(pair_angles(features.to(DEVICE)), pair_angles(features))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [*NETWORKS.values(), large_input], ids=[*NETWORKS, "large input"])
def test_a_diagnosis_under_autocast_has_the_same_findings(make, dtype):
    model, inputs = moved(*make())
    expected = skipscope.diagnose(model, inputs)
    with torch.autocast("sim", dtype):
        found = skipscope.diagnose(model, inputs)
    assert found.verdict == expected.verdict
    assert [each.code for each in found.findings] == [each.code for each in expected.findings]
    assert found.measured.input_angle == expected.measured.input_angle


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x, y: skipscope.measure(model, x, labels=y),
        lambda model, x, y: skipscope.predict(model, x),
        lambda model, x, y: skipscope.diagnose(model, x, labels=y),
        lambda model, x, y: (skipscope.repair(model, x, labels=y), model[0].weight.tolist()),
        lambda model, x, y: skipscope.find_lr(model, x, labels=y, **adam(model)),
    ],
    ids=["measure", "predict", "diagnose", "repair", "find_lr"],
)
def test_autocast_changes_no_result_of_a_model_that_stays_in_float32(call):
    arguments = InFloat32(nn.Linear(2048, 16), *mlp(6)), torch.randn(32, 2048), LABELS
    expected = call(*moved(*arguments))
    with torch.autocast("sim", torch.bfloat16):
        assert call(*moved(*arguments)) == expected


@pytest.fixture
def working_device():
    yield
    has_failed = stand_in.has_failed()
    stand_in.reset()
    assert not has_failed


def on_device(*items, **options):
    return torch.tensor(*items, device=DEVICE, **options)


BAD_VALUES = {
    "embedding": lambda x, bad: F.embedding(on_device([0, 3 + bad]), x),
    "bags": lambda x, bad: F.embedding_bag(on_device([0, 1]), x, on_device([0, 2 + bad])),
    "subscripts": lambda x, bad: x[None][x[:1, 0] == x[:1, 0], :, on_device([-4 - bad])],
    "assignment": lambda x, bad: x.clone().index_put_((on_device([3 + bad]),), x[0]),
    "index_select": lambda x, bad: x.index_select(-1, on_device([0 - bad])),
    "gather": lambda x, bad: x.gather(1, on_device([[3 + bad]])),
    "index_add": lambda x, bad: x.index_add(0, on_device([3 + bad]), x[:1]),
    "take": lambda x, bad: x.take(on_device([15 + bad])),
    "cross-entropy": lambda x, bad: F.cross_entropy(x, on_device([0, -100, 1, 3 + bad])),
    "pixels": lambda x, bad: F.cross_entropy(x[None, :, None], on_device([[[0, 1, 2, -bad]]])),
    "binary": lambda x, bad: F.binary_cross_entropy(x.sigmoid() + bad, x.sigmoid()),
    "multinomial": lambda x, bad: (x.sigmoid() - bad).multinomial(1),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_value_that_would_end_the_devices_work_raises_an_error_instead(name, working_device):
    (model,), x = moved(mlp(1)), INPUTS[:4, :4].to(DEVICE)
    with preserved(model):
        BAD_VALUES[name](x, 0)
        with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|Probabilities"):
            BAD_VALUES[name](x, 1)
    assert not stand_in.has_failed()
    with pytest.raises(RuntimeError, match="device-side assert"):
        BAD_VALUES[name](x, 1)
    stand_in.reset()


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_sound_calls_pass_the_checks_and_a_bad_label_does_not(mode, working_device):
    (model,), x = moved(mlp(1)), INPUTS[:4, :4].to(DEVICE)
    with preserved(model), mode():
        x.clone().bernoulli_(0.5), F.dropout1d(x), x.repeat_interleave(2, 1), x.sigmoid().bernoulli()
        with pytest.raises(IndexError, match="out of bounds"):
            BAD_VALUES["cross-entropy"](x, 1)


def test_a_later_label_that_is_no_class_is_reported(working_device):
    (model,), labels = moved(mlp(1)), torch.cat([LABELS[:-1], torch.tensor([4])])
    found = skipscope.diagnose(model, DataLoader(TensorDataset(INPUTS, labels), 8), loss=F.cross_entropy)
    assert found.findings[0].code == "bad_data" and "has the label 4" in found.findings[0].message


def test_a_trial_whose_steps_take_the_loss_out_of_its_domain_has_diverged(working_device):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)), nn.Linear(16, 1))
    model, inputs, labels = moved(model, INPUTS, (LABELS[:, None] > 1).float())

    def loss(scores, labels):
        return F.binary_cross_entropy(scores.exp() / (1 + scores.exp()), labels)

    optimizer = torch.optim.SGD(model.parameters(), 1e4, foreach=False)
    found = skipscope.diagnose(model, inputs, labels=labels, loss=loss, optimizer=optimizer, predict=False)
    assert (found.verdict, found.findings[0].code) == ("failing", "lr_too_high")


@pytest.mark.parametrize("code", sorted(EXAMPLES.keys() - {"stale_gradients", "diverging", "ranks_differ"}))
def test_each_finding_is_made_on_a_default_device_without_float64(code, working_device, monkeypatch):
    def diagnose(model, inputs, **options):
        new = dict(zip(list(model.parameters()), model.to(DEVICE).parameters(), strict=True))
        for group in getattr(options.get("optimizer"), "param_groups", ()):
            group.update(params=[new.get(each, each) for each in group["params"]], foreach=False)
        with restricted():
            return original(model, inputs, **options)

    original = skipscope.diagnose
    monkeypatch.setattr(skipscope, "diagnose", diagnose)
    torch.manual_seed(0)
    assert code in [each.code for each in EXAMPLES[code]().findings]


def test_the_generator_of_the_device_is_seeded_by_repair_and_left_as_it_was():
    original, biases = mlp(12, dropout=0.05), []
    for seed in (1, 2):
        (model,), state = moved(original), GENERATOR.manual_seed(seed).get_state()
        assert skipscope.repair(model, INPUTS, seed=0).applied
        skipscope.diagnose(model, INPUTS, predict=False)
        assert torch.equal(GENERATOR.get_state(), state)
        biases.append(model[-1].bias.cpu())
    assert torch.equal(*biases)


def test_the_users_code_keeps_its_default_device():
    model = Custom(lambda model, x: model.first(x).relu() + torch.arange(16) / 16, first=nn.Linear(16, 16))
    model, inputs, labels = moved(model, INPUTS, LABELS)

    def loss(scores, labels):
        return F.cross_entropy(scores, labels, weight=torch.ones(4))

    with DEVICE:
        assert skipscope.diagnose(model, inputs, labels=labels, loss=loss, **adam(model)).trial.losses
        assert skipscope.empirical_ntk(model, inputs[:2], outputs=1).shape == (2, 2)
        assert skipscope.Monitor(model, inputs, labels).angles
        assert skipscope.train(model, (inputs, labels), epochs=1, snapshots=1).history
        assert skipscope.evaluate(model, (inputs, labels)).examples == len(inputs)
        assert torch.empty(1).device == DEVICE
    with pytest.raises(skipscope.ModelError, match="on the device of its inputs, or use the device cpu"):
        skipscope.measure(model, inputs)


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_training_takes_a_data_set_on_the_device_and_leaves_the_model_where_it_was(device):
    model, seen, data = mlp(1), set(), TensorDataset(INPUTS.to(DEVICE), LABELS.to(DEVICE))
    model.register_forward_hook(lambda model, _, scores: seen.add((scores.requires_grad, scores.device.type)))
    with without_float64():
        skipscope.train(model, data, epochs=1, snapshots=1, device=device, notify=lambda note: None)
        assert (True, "cpu" if device == "cpu" else "sim") in seen
        assert skipscope.evaluate(model, data, device=device).examples == len(INPUTS)
    assert model[0].weight.is_cpu


COMMANDS = [
    "diagnose mlp-2 -o width=8 --seeds 2",
    "compare mlp-1 mlp-2 -o width=8 --no-predict",
    "predict mlp-2 -o width=8",
    "repair mlp-2 -o width=8 --out start.safetensors",
    "train mlp-1 -o width=8 --data small.npz --out run --epochs 1 --set snapshots=0 --set tensorboard=false",
    "find-lr mlp-1 -o width=8 --data small.npz --batch-size 8 --steps 4",
    "evaluate mlp-1 -o width=8 --data small.npz",
    "classify mlp-1 -o width=8 photo.png",
    "fewshot mlp-1 --data small.npz --labels-per-class 2 --draws 1",
]


def run(line):
    stand_in.calls.clear()
    return CliRunner().invoke(build(), line.split(), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("small.npz", x=INPUTS.numpy(), y=LABELS.numpy())
    Image.new("L", (28, 28), 100).save("photo.png")
    return tmp_path


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_a_command_uses_the_accelerator_unless_it_is_told_not_to(line, folder):
    for flag, is_used in (("", True), ("--device cpu", False)):
        result = run(f"{line} {flag}".replace("--out run", f"--out run-{is_used}"))
        assert result.exit_code == 0, result.stderr
        assert bool(stand_in.calls) == is_used


@pytest.mark.parametrize(
    ("change", "cause"),
    [("double()", "float64"), ("register_forward_hook(lambda _, __, y: y + torch.ones(4))", "same device")],
)
def test_a_model_that_fails_on_the_accelerator_stays_on_the_cpu_unless_that_was_named(change, cause, folder):
    source = (
        f"import torch\ndef net():\n    model = torch.nn.Linear(16, 4)\n    model.{change}\n    return model"
    )
    (folder / "net.py").write_text(source)
    with without_float64():
        notes = json.loads(run("diagnose net.py:net --json --no-predict").stdout)["notes"]
        refused = run("diagnose net.py:net --device sim")
    assert any(note.startswith("The model runs on the CPU") and cause in note for note in notes)
    assert refused.exit_code == 2
    assert all(words in refused.stderr for words in (cause, "cpu."))


def test_a_device_that_is_not_there_is_refused_with_those_that_are(folder):
    assert (
        "no device 'sim:1' here. Choose one of auto, cpu, sim:0."
        in run("diagnose mlp-2 --device sim:1").stderr
    )
