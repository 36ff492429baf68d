"""A user's model is run once to infer its shapes, and they are never out of date."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from typer.testing import CliRunner

import skipscope
from skipscope.cli.app import build
from skipscope.models.shape_inference import find_output, infer_shapes

NETS = """
import torch
from torch import nn

class Counted(nn.Sequential):
    def forward(self, x):
        if (x == 1).all():
            print("ones")
        print("forward")
        return super().forward(x)

def counted():
    return Counted(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))

class Broken(nn.Linear):
    def forward(self, x):
        raise KeyError(f"no {x.shape[1]}")

def broken():
    return Broken(5, 2)

class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 4), None

    def forward(self, x):
        self.head = self.head or nn.Linear(4, 3)
        return self.head(self.body(x))

class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 4), nn.Linear(4, 3)

    def forward(self, x):
        return {"features": (features := self.body(x)), "logits": self.head(features)}
"""


@pytest.fixture(autouse=True)
def nets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)


def passes(printed):
    """The passes that infer shapes, and all forward passes."""
    return printed.split().count("ones"), printed.split().count("forward")


def test_load_model_runs_the_model_once(capsys):
    skipscope.load_model("nets.py:counted")
    assert passes(capsys.readouterr().out) == (1, 1)


def test_diagnose_adds_one_pass_to_those_of_the_library(capsys):
    model = skipscope.load_model("nets.py:counted").model
    skipscope.diagnose(model, torch.randn(32, 64), labels=torch.arange(32) % 10)
    expected = passes(capsys.readouterr().out)
    assert expected[0] == 1
    test_pass = int(torch.accelerator.is_available())  # which shows whether the model runs there
    for device, more in (("cpu", 0), ("auto", test_pass)):
        result = CliRunner().invoke(build(), ["diagnose", "nets.py:counted", "--device", device])
        assert passes(result.stderr) == (1, expected[1] + more)


@pytest.mark.filterwarnings("ignore:.*before training")
@pytest.mark.parametrize(("epochs", "most"), [(1, 15), (10, 100)])
def test_train_infers_shapes_once_before_its_first_step(epochs, most, capsys):
    def stop(task, done, total):
        if task.startswith("Epoch"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        skipscope.train("nets.py:counted", "digits", progress=stop, head_only=True, flip=True, epochs=epochs)
    inferring, in_all = passes(capsys.readouterr().out)
    assert inferring == 1
    assert in_all <= most  # only the longer run has a trial


def test_the_analysis_commands_do_not_import_the_trainer():
    script = "import sys, skipscope.cli.app as app, skipscope.loading.batch_for_model\n"
    script += "app.build(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "skipscope.loading.model" in modules
    assert not {"skipscope.training", "skipscope.detection"} & set(modules)


def test_the_first_exception_of_a_guessed_input_is_shown():
    (note,) = skipscope.load_model("nets.py:broken").notes
    assert "(5,)" in note and "KeyError: 'no 5'" in note


def test_a_head_that_the_user_replaced_after_loading_is_seen(blobs):
    loaded = skipscope.load_model("torch.nn:Linear", options={"in_features": 6, "out_features": 9})
    skipscope.models.replace_head(loaded.model, 3)
    assert skipscope.train(loaded, blobs, epochs=1).manifest.outputs == 3


def test_shape_inference_leaves_no_state_behind():
    class Calibrating(nn.Linear):
        scale = None

        def forward(self, x):
            self.scale = self.scale or x.std()
            self.bias.data += 1
            return super().forward(x)

    model = Calibrating(6, 3)
    bias = model.bias.detach().clone()
    assert infer_shapes(model).outputs == 3
    assert model.scale is None and model.bias.equal(bias) and model.training


def test_layers_that_the_first_pass_creates_are_trained_and_loaded(blobs):
    run = skipscope.train("nets.py:Late", blobs, epochs=1, out="run")
    assert not run.model.head.weight.equal(skipscope.load_model("nets.py:Late").model.head.weight)
    assert skipscope.load_model("run").model.head.weight.equal(run.model.head.weight)


def test_shape_inference_and_the_trainer_read_the_same_output(blobs):
    assert skipscope.train("nets.py:Both", blobs, epochs=1).manifest.outputs == 3
    loss, features, logits = torch.zeros(()), torch.zeros(2, 4), torch.zeros(2, 3)
    for result in (logits, (loss, logits), ([features], logits), {"features": features, "logits": logits}):
        assert find_output(result) is logits


def test_a_released_run_that_counted_the_features_as_outputs_still_loads(blobs, tmp_path):
    run = skipscope.train("nets.py:Both", blobs, epochs=1)
    (tmp_path / "run").mkdir()
    released = run.manifest.model_copy(update={"id": None, "outputs": 4})
    (tmp_path / "run" / "run.json").write_text(released.model_dump_json())
    save_file(run.model.state_dict(), "run/weights.safetensors")
    assert skipscope.load_model("nets.py:Both", weights="run").model.head.weight.equal(run.model.head.weight)
