"""A plain install has no torchvision, since each of its releases would replace the user's PyTorch."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from skipscope import ModelError
from skipscope.errors import import_library

ROOT = Path(__file__).parents[1]
WITHOUT_EXTRAS = """
import sys
for name in ("torchvision", "timm", "transformers", "huggingface_hub", "pycocotools", "tensorboard", "numba"):
    sys.modules[name] = None

import importlib, pkgutil, warnings
from pathlib import Path
import numpy as np, torch
from PIL import Image
from typer.testing import CliRunner
import skipscope
from skipscope.cli.app import build

for module in pkgutil.walk_packages(skipscope.__path__, "skipscope."):
    if not module.name.endswith(("__main__", "rcnn", "tensorboard_events")) and ".fused." not in module.name:
        importlib.import_module(module.name)

def run(line, status=0):
    result = CliRunner().invoke(build(), line.split())
    assert result.exit_code == status, (line, result.output)
    return " ".join(result.output.split())

for number in range(8):
    (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.randint(256, size=(16, 16, 3), dtype=np.uint8)).save(folder / f"{number}.png")
run("diagnose cifar-resnet8 --data photos --no-predict")
skipscope.train("mlp-2", "photos", epochs=1, snapshots=0)

model = skipscope.create_model("mlp-2", in_features=4, num_classes=2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with skipscope.watch() as watcher:
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.randn(8, 4)), torch.arange(8) % 2).backward()
        optimizer.step()
assert watcher.report.models[0].steps == 3

with warnings.catch_warnings(record=True, action="always") as caught:
    assert skipscope.kernel(model, torch.randn(600, 4)).shape == (600, 600)
assert "pip install numba" in str(caught[0].message)

listed = run("models")
assert "resnet50" in listed and "These need torchvision: " in listed
for name in ("vgg19", "torchvision:resnet18", "timm:resnet18", "faster-rcnn-resnet18"):
    assert "pip install torchvision torch==" in run(f"diagnose {name}", 2)
assert "pip install huggingface_hub" in run("diagnose resnet18 --weights hf:timm/resnet18.a1_in1k", 2)

model = skipscope.create_model("resnet18")
model.bn1.running_var.mul_(2)
torch.save(model.state_dict(), "resnet18.pth")
assert "pip install torchvision" in skipscope.load_model("resnet18", weights="resnet18.pth").notes[-1]
"""


def test_no_required_package_is_capped_or_ties_itself_to_one_pytorch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = list(map(Requirement, project["dependencies"]))
    assert not {"torchvision", "timm", "numba"} & {each.name for each in required}
    assert {bound.operator for each in required for bound in each.specifier} == {">="}


def test_all_but_the_extras_models_works_without_them(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("version", "command"),
    [
        ("2.7.1", r"torch==2.7.1 \(naming"),
        ("2.6.0+cu124", "torch==2.6.0 --index-url https://download.pytorch.org/whl/cu124 "),
    ],
)
def test_the_advice_keeps_the_users_pytorch(monkeypatch, version, command):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    with pytest.raises(ModelError, match=f"not installed. Run: pip install torchvision {command}"):
        import_library("torchvision")


def test_a_torchvision_for_another_pytorch_is_named(monkeypatch, tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchvision", raising=False)
    with pytest.raises(ModelError, match=r"nms does not exist.*Uninstall it, and then run: pip install"):
        import_library("timm")
