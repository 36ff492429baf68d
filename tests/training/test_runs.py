"""Training as users call it, and the run folder as a MODEL."""

import copy
import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import skipscope
from skipscope import InputError, ModelError, Recipe
from skipscope.runs.allowlist import without_secrets
from skipscope.runs.recipe import PRESETS, gather_settings, make_recipe, read_settings
from skipscope.runs.tensor_files import write_tensors

pytestmark = pytest.mark.filterwarnings("ignore:the network is")
SAMPLE = Path(__file__).parents[1] / "samples" / "run-v1"
QUIET = {"tensorboard": False, "snapshots": 0}
FACTORY = """
from torch import nn
def make(width=4):
    return nn.Sequential(nn.LazyLinear(width), nn.Tanh(), nn.Linear(width, 3))
"""


def test_the_sample_of_version_1_loads_and_resumes(tmp_path):
    inputs, labels = torch.eye(2).repeat(8, 1), torch.arange(16) % 2
    loaded = skipscope.load_model(SAMPLE)
    assert loaded.classes == ("0", "1")
    assert loaded.model(inputs).argmax(1).equal(labels)
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    run = skipscope.train(folder, (inputs, labels), out=folder, resume=True, epochs=4)
    assert [row["epoch"] for row in run.history] == [1, 2, 3, 4]


def test_the_sample_with_checksums_loads_and_resumes(tmp_path):
    inputs, labels = torch.eye(2).repeat(8, 1), torch.arange(16) % 2
    folder = shutil.copytree(SAMPLE.with_name("run-v1-checksums"), tmp_path / "run")
    assert skipscope.load_model(folder).model(inputs).argmax(1).equal(labels)
    assert len(skipscope.train(folder, (inputs, labels), out=folder, resume=True, epochs=4).history) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade skipscope"),
        ({"classes": 3}, "damaged at classes"),
        (
            {"preprocessing": {"shape": [3, 10**5, 10**5], "mean": [0], "std": [1]}},
            "damaged at preprocessing",
        ),
        ({"options": {"width": 9}}, "Wrong shape"),
        ({"model": None}, "passed from Python"),
        ({"classes": ["1", "0"]}, "disagree on the run's classes"),
        ({"class_ids": ["n01"]}, "as long as classes"),
    ],
)
def test_a_damaged_run_is_refused(change, message, tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "run") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        skipscope.load_model(path.parent)


def test_a_run_from_elsewhere_cannot_choose_code_to_run(tmp_path):
    path, witness = shutil.copytree(SAMPLE, tmp_path / "run") / "run.json", tmp_path / "ran"
    call = {"model": "os:makedirs", "options": {"name": str(witness)}}
    path.write_text(json.dumps(json.loads(path.read_text()) | call))
    with pytest.raises(ModelError, match="trained elsewhere"):
        skipscope.load_model(path.parent)
    with pytest.raises(ModelError, match="trained elsewhere"):
        skipscope.train(path.parent, (torch.eye(2), [0, 1]), out=path.parent, resume=True)
    assert not witness.exists()


def test_a_run_of_the_users_own_code_loads_from_anywhere(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(FACTORY)
    run = skipscope.train("net.py:make", blobs, options={"width": 7}, out=tmp_path / "run", epochs=1, **QUIET)
    monkeypatch.chdir(run.folder)
    assert skipscope.load_model(".").model(blobs[0]).equal(run.model(blobs[0]))

    monkeypatch.setenv("SKIPSCOPE_CACHE", str(tmp_path / "another user"))
    with pytest.raises(ModelError, match="--weights"):
        skipscope.load_model(".")
    named = skipscope.load_model("../net.py:make", weights=shutil.copy("weights.safetensors", "../copy.st"))
    assert named.model(blobs[0]).equal(run.model(blobs[0]))
    assert named.classes == run.classes


@pytest.mark.parametrize("named", ["file", "module"])
def test_resuming_a_folder_from_elsewhere_does_not_trust_its_code(named, blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(FACTORY)
    Path("theirs").mkdir()
    Path("theirs/net.py").write_text(f"open('ran', 'w').close()\n{FACTORY}")
    skipscope.train("theirs/net.py:make", blobs, out="run", epochs=1, **QUIET)
    Path("ran").unlink()

    monkeypatch.setenv("SKIPSCOPE_CACHE", str(tmp_path / "another user"))
    own = "net.py:make" if named == "file" else nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3))
    assert len(skipscope.train(own, blobs, out="run", resume=True, epochs=2).history) == 2
    with pytest.raises(ModelError, match="trained elsewhere"):
        skipscope.load_model("run")
    assert not Path("ran").exists()

    skipscope.train("theirs/net.py:make", blobs, out="run", resume=True)  # now the user has named it
    assert skipscope.load_model("run").classes == ("0", "1", "2")


@pytest.mark.parametrize("value", ["text", True, [1, "text"], {"key": 1}], ids=str)
def test_weights_from_elsewhere_choose_only_numbers_for_the_users_code(value, blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording = "(width=4, extra=None):\n    if extra: open('ran', 'w').close()"
    Path("net.py").write_text(FACTORY.replace("(width=4):", recording))
    options = {"width": 5, "extra": value}
    run = skipscope.train("net.py:make", blobs, options=options, out="run", epochs=1, **QUIET)
    downloaded = shutil.copy("run/weights.safetensors", "downloaded.safetensors")
    assert skipscope.load_model("net.py:make", weights=downloaded).options == options
    Path("ran").unlink()

    monkeypatch.setenv("SKIPSCOPE_CACHE", str(tmp_path / "another user"))
    for weights in (downloaded, "run"):
        with pytest.raises(ModelError, match=r"extra.*-o NAME=VALUE"):
            skipscope.load_model("net.py:make", weights=weights)
    with pytest.raises(ModelError, match=r"extra.*-o NAME=VALUE"):
        skipscope.train("net.py:make", blobs, out="run", resume=True)
    assert not Path("ran").exists()
    given = skipscope.load_model("net.py:make", weights=downloaded, options={"extra": value})
    assert given.model(blobs[0]).equal(run.model(blobs[0]))


@pytest.fixture
def forget():
    """Forgets the test's modules, as a new process would."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]

    yield forget
    forget()


@pytest.mark.parametrize("module", ["my_net", "my_package.net"])
def test_trust_in_a_module_does_not_pass_to_another_of_its_name(module, blobs, forget, tmp_path, monkeypatch):
    for folder, code in (("ours", FACTORY), ("theirs", f"open('ran', 'w').close()\n{FACTORY}")):
        file = tmp_path / folder / f"{module.replace('.', '/')}.py"
        file.parent.mkdir(parents=True)
        file.write_text(code)
    monkeypatch.chdir(tmp_path / "ours")
    run = skipscope.train(f"{module}:make", blobs, out=tmp_path / "run", epochs=1, **QUIET)
    assert skipscope.load_model(run.folder).classes == run.classes
    forget()
    assert skipscope.load_model(run.folder).classes == run.classes

    forget()
    monkeypatch.chdir(tmp_path / "theirs")
    with pytest.raises(ModelError, match="trained elsewhere"):
        skipscope.load_model(run.folder)
    assert not Path("ran").exists()


def test_an_installed_module_imports_nothing_from_the_working_directory(blobs, forget, tmp_path, monkeypatch):
    for folder in ("installed", "theirs"):
        (tmp_path / folder).mkdir()
    (tmp_path / "installed/my_net.py").write_text(f"import my_helper\n{FACTORY}")
    (tmp_path / "installed/my_helper.py").touch()
    (tmp_path / "theirs/my_helper.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path / "installed")
    run = skipscope.train("my_net:make", blobs, out=tmp_path / "run", epochs=1, **QUIET)
    forget()
    monkeypatch.chdir(tmp_path / "theirs")
    assert skipscope.load_model(run.folder).classes == run.classes
    assert not Path("ran").exists()


def test_stored_options_reach_only_the_factory_that_they_were_for(blobs, forget, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("moved").mkdir()
    for file in ("my_net.py", "moved/my_net.py", "other.py"):
        Path(file).write_text(f"{FACTORY}\ndef wide():\n    return make(7)")
    skipscope.train("my_net.py:make", blobs, options={"width": 7}, out="run", epochs=1, **QUIET)
    for same in ("moved/my_net.py:make", "my_net:make"):
        assert skipscope.load_model(same, weights="run").options == {"width": 7}
    loaded = skipscope.load_model("my_net.py:wide", weights="run")
    assert not loaded.options and "{'width': 7}" in loaded.notes[0]
    with pytest.raises(ModelError, match="Wrong shape") as refusal:
        skipscope.load_model("other.py:make", weights="run")
    assert "{'width': 7}" in refusal.value.__notes__[0]
    assert skipscope.load_model("other.py:make", weights="run", options={"width": 7}).notes == ()


def test_text_options_follow_a_file_that_has_moved_but_not_a_copy(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("old", "new"):
        Path(folder).mkdir()
        Path(folder, "net.py").write_text(FACTORY.replace("width=4", "width=4, name=None"))
    skipscope.train("old/net.py:make", blobs, options={"name": "a"}, out="run", epochs=1, **QUIET)
    with pytest.raises(ModelError, match="-o NAME=VALUE"):
        skipscope.load_model("new/net.py:make", weights="run")
    shutil.rmtree("old")
    assert skipscope.load_model("new/net.py:make", weights="run").options == {"name": "a"}


@pytest.mark.parametrize("kind", ["extra state", "sparse", "complex128"])
def test_a_model_that_cannot_be_stored_is_refused_before_the_first_write(kind, blobs, tmp_path):
    class WithExtraState(nn.Linear):
        def get_extra_state(self):
            return {"calls": 0}

    model = WithExtraState(6, 3) if kind == "extra state" else nn.Linear(6, 3)
    if kind != "extra state":
        table = torch.eye(2).to_sparse() if kind == "sparse" else torch.ones(2, dtype=torch.complex128)
        model.register_buffer("table", table)
    with pytest.raises(ModelError, match=r"Cannot store (_extra_state|table)"):
        skipscope.train(model, blobs, out=tmp_path / "run", epochs=1, **QUIET)
    with pytest.raises(ModelError, match=r"Cannot store (_extra_state|table)"):
        write_tensors(tmp_path / "run" / "weights.safetensors", model.state_dict())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("head_only", [False, True])
def test_fine_tuning_replaces_the_head_and_keeps_the_rest(head_only, pictures, photos, tmp_path):
    first = skipscope.train(
        "cifar-resnet8", pictures, options={"width": 4}, out=tmp_path / "a", epochs=1, **QUIET
    )
    tuned = skipscope.train(first.folder, photos, out=tmp_path / "b", epochs=1, head_only=head_only, **QUIET)
    before, after = (load_file(run.folder / "weights.safetensors") for run in (first, tuned))
    assert after["fc.weight"].shape == (3, 16)
    assert tuned.preprocessing == first.preprocessing
    torch.testing.assert_close(after["conv1.weight"], before["conv1.weight"], atol=0.002, rtol=0)
    assert all(after[name].equal(before[name]) for name in before if not name.startswith("fc")) == head_only
    assert skipscope.load_model(tuned.folder).classes == ("<b>blue$", "grün", "red")
    assert all(parameter.requires_grad for parameter in tuned.model.parameters())


def test_a_head_is_kept_for_the_classes_that_it_knows(blobs, tmp_path):
    first = skipscope.train("mlp-2", blobs, out=tmp_path, epochs=5, **QUIET)
    again = skipscope.train(first.folder, blobs, epochs=1, lr=1e-9)
    assert again.metrics["loss"] == pytest.approx(first.metrics["loss"], abs=1e-5)


def test_training_leaves_all_but_the_weights_as_it_found_them(pictures, capsys):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)).eval()
    attributes, generators = (
        set(vars(model)),
        (torch.get_rng_state(), random.getstate(), np.random.get_state()),
    )
    with torch.no_grad():
        run = skipscope.train(model, pictures, epochs=5)
    assert run.metrics["top1"] == 1
    assert set(vars(model)) == attributes and not model[1].training
    assert all(p.is_contiguous() and p.grad is None for p in model.parameters())
    assert torch.get_rng_state().equal(generators[0]) and random.getstate() == generators[1]
    assert (np.random.get_state()[1] == generators[2][1]).all()
    assert capsys.readouterr() == ("", "")


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(3, 8), nn.Linear(8, 3)

    def forward(self, ids):
        return {"hidden": None, "logits": self.head(self.table(ids).mean(1))}


@pytest.mark.parametrize("kind", ["tokens", "one logit", "float64", "numpy", "spare outputs", "last token"])
def test_other_kinds_of_model_and_data_learn(kind, blobs):
    inputs, labels = blobs
    model, data = {
        "tokens": (Tokens(), (labels[:, None].repeat(1, 4), labels)),
        "one logit": (nn.Linear(6, 1), (inputs, labels == 0)),
        "float64": (nn.Linear(6, 3).double(), blobs),
        "numpy": (nn.Linear(6, 3), (inputs.double().numpy(), labels.tolist())),
        "spare outputs": (nn.Linear(6, 10), blobs),
        "last token": (nn.Sequential(nn.Linear(6, 3), nn.Unflatten(1, (1, 3))), blobs),
    }[kind]
    run = skipscope.train(model, data, lr=0.1)
    assert skipscope.evaluate(run, data, split="all").top1 > 0.9


@pytest.mark.parametrize(("outputs", "squashing"), [(1, nn.Sigmoid()), (3, nn.Softmax(1))])
def test_a_model_that_returns_probabilities_trains_as_its_logits_do(outputs, squashing, blobs):
    data = blobs[0], blobs[1] % max(2, outputs)
    bare = nn.Linear(6, outputs)
    models = nn.Sequential(copy.deepcopy(bare), squashing), bare
    squashed, plain = (skipscope.evaluate(skipscope.train(each, data, lr=0.03), data) for each in models)
    assert squashed.loss == pytest.approx(plain.loss, rel=1e-3)
    assert squashed.predictions.equal(plain.predictions)


def test_weights_with_one_log_odds_keep_their_head(blobs, tmp_path):
    torch.save(nn.Linear(6, 1).state_dict(), weights := tmp_path / "start.pt")
    options, data = {"in_features": 6, "out_features": 1}, (blobs[0], blobs[1] % 2)
    run = skipscope.train("torch.nn:Linear", data, weights=weights, options=options, epochs=1)
    assert run.model.out_features == 1


def test_a_failing_network_gets_a_warning_and_trains_after_a_repair():
    def deep():
        layers = (layer for _ in range(30) for layer in (nn.Linear(64, 64), nn.ReLU()))
        return nn.Sequential(*layers, nn.Linear(64, 10))

    with pytest.warns(UserWarning, match="failing before training"):
        stuck = skipscope.train(deep(), "digits", epochs=2, snapshots=0)
    repaired = skipscope.train(deep(), "digits", epochs=2, snapshots=0, repair=True)
    assert stuck.metrics["top1"] < 0.3 < 0.7 < repaired.metrics["top1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rate": 1}, "Did you mean 'lr'"),
        ({"epochs": 0}, "epochs cannot be 0"),
        ({"lr": float("nan")}, "lr cannot be nan"),
        ({"preset": "best"}, "Choose one of cifar-fast"),
        ({"config": "missing.toml"}, "Cannot read the config"),
        ({"resume": True}, "give the run's folder"),
        ({"flip": True}, "need images"),
        ({"labels_per_class": 99}, "at most 27"),
        ({"model": nn.Linear(6, 2)}, "last layer with 3 outputs"),
        ({"model": nn.Linear(5, 3)}, "(5,)|cannot take a training step"),
        ({"model": nn.Linear(6, 3).requires_grad_(False)}, "no trainable parameters"),
        ({"model": "residual-bn-2", "batch_size": 1}, "BatchNorm needs two or more"),
        ({"model": 3}, "Expected a model"),
        ({"data": (torch.ones(4, 6), [0, 1])}, "a row of inputs for each label"),
        ({"model": nn.Sequential(nn.Linear(6, 6), nn.Unflatten(1, (3, 2)))}, "each pixel or token"),
        ({"data": (torch.ones(4, 6), torch.ones(4, 6))}, "a loop of your own"),
        ({"data": (DataLoader([0]), DataLoader([0]))}, "the other to evaluate"),
        ({"model": Tokens(), "data": "digits"}, "takes token ids"),
        ({"data": (torch.ones(2, 6), [0.5, 1])}, "class numbers"),
        ({"data": (torch.ones(2, 6), [0, 0])}, "only one class"),
        ({"data": (torch.full((2, 6), torch.nan), [0, 1])}, "NaN"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(arguments, message, blobs, tmp_path):
    out = None if "resume" in arguments else tmp_path / "run"
    with pytest.raises(skipscope.SkipscopeError, match=message):
        skipscope.train(**{"model": "mlp-2", "data": blobs, "out": out} | arguments)
    assert not (tmp_path / "run").exists()


def test_flags_override_the_file_and_the_file_the_preset(tmp_path):
    file = tmp_path / "recipe.toml"
    file.write_bytes(
        b'\xef\xbb\xbf[train]\r\npreset = "cifar-paper"\r\nBatch-Size = 8\r\nepochs = 2\r\nlr = 1\r\n'
    )
    recipe = make_recipe(gather_settings(None, file, {"lr": 0.3, "epochs": None}))
    assert (recipe.optimizer, recipe.batch_size, recipe.epochs, recipe.lr) == ("sgd", 8, 2, 0.3)
    assert make_recipe({"optimizer": "AdamW"}).optimizer == "adamw"
    file.write_text("epochs: 2")
    with pytest.raises(InputError, match="line 1"):
        read_settings(file)


def test_the_stored_config_repeats_the_run(blobs, tmp_path):
    first = skipscope.train("highway-2", blobs, out=tmp_path, epochs=2, seed=5, optimizer="muon", **QUIET)
    assert read_settings(tmp_path / "config.toml")["decay_on"] == "weights"
    second = skipscope.train("highway-2", blobs, config=tmp_path / "config.toml")
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=0, rtol=0)


def test_the_manual_lists_every_setting_and_preset():
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    assert [name for name in (*Recipe.model_fields, *PRESETS) if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_fixes_what_would_otherwise_follow_the_data(preset):
    assert {"lr", "batch_size"} <= gather_settings(preset, None, {}).keys()


@pytest.mark.parametrize("spec", ["hf:some/model", "HF:some/model", "Timm:resnet18"])
def test_a_hub_token_is_never_stored(spec):
    assert without_secrets(spec, {"token": "secret", "num_classes": 3}) == {"num_classes": 3}
