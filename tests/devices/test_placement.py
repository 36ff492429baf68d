"""Choosing a device, autocast and offloaded weights, none of which needs an accelerator."""

import copy
import importlib.util
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import skipscope
from skipscope._utils.devices import resolve_device
from skipscope.cli.app import build
from skipscope.training import trainer
from skipscope.training.distributed import join_processes
from tests.devices.networks import INPUTS, LABELS, codes, mlp


@pytest.fixture
def two_gpus(monkeypatch):
    """Only what PyTorch says of them. It gives the indices that were made current."""
    current = [0]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current[-1])
    monkeypatch.setattr(torch.accelerator, "set_device_index", current.append)
    return current


class OnSecondGpu(nn.Module):
    def parameters(self, recurse=True):
        yield SimpleNamespace(device=torch.device("cuda:1"), is_cpu=False, is_meta=False)


@pytest.mark.parametrize(
    ("choice", "expected"), [("auto", "cuda"), ("CUDA:1", "cuda:1"), ("cuda", "cuda"), ("cpu", "cpu")]
)
def test_a_name_gives_its_device(choice, expected, two_gpus):
    assert resolve_device(choice, mlp(1)) == torch.device(expected)


@pytest.mark.parametrize("choice", ["cuda:2", "mps", "gpu", "cuda:x", "cuda:", "meta", ""])
def test_an_absent_device_is_refused_with_those_that_are_present(choice, two_gpus):
    with pytest.raises(skipscope.InputError, match=r"Choose one of auto, cpu, cuda:0, cuda:1\."):
        resolve_device(choice)


@pytest.mark.parametrize(
    ("model", "device", "rank", "expected"),
    [
        (OnSecondGpu(), "auto", "0", 1),
        (OnSecondGpu(), "cuda:0", "1", 0),
        ("mlp-2", torch.device("cuda", 1), "0", 1),
        ("mlp-2", "auto", "1", 1),
    ],
)
def test_training_chooses_among_gpus(model, device, rank, expected, two_gpus, monkeypatch):
    def stop_once_joined(device):
        with join_processes(device) as processes:
            raise StopIteration(processes.device, two_gpus[-1])

    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.setattr(trainer, "join_processes", stop_once_joined)
    with pytest.raises(StopIteration) as stopped:
        skipscope.train(model, "digits", device=device)
    assert (*stopped.value.args, two_gpus[-1]) == (torch.device("cuda", expected), expected, 0)


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"{command} mlp-2"
            for command in ("diagnose", "compare", "predict", "repair --dry-run", "fewshot")
        ),
        "train mlp-2 --data digits --out run",
        "evaluate mlp-2 --data digits",
        "classify mlp-2 photo.png",
        "reproduce few-labels --quick --out run",
        "detect train faster-rcnn-resnet18 --data coco --out run",
        "detect evaluate faster-rcnn-resnet18 --data coco",
        "detect predict faster-rcnn-resnet18 photo.png --out run",
    ],
)
def test_each_command_refuses_an_absent_device_before_it_reads_or_writes(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(build(), [*line.split(), "--device", "cuda:99"])
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "There is no device 'cuda:99' here" in result.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_repair_under_autocast_repairs(dtype):
    model = mlp(20)
    with torch.autocast("cpu", dtype):
        collapsed = model(INPUTS)  # autocast keeps its copies of these weights
        result = skipscope.repair(model, INPUTS, labels=LABELS)
        repaired = model(INPUTS)
    assert (result.before.verdict, result.after.verdict, result.advice) == ("failing", "healthy", ())
    assert repaired.float().std(0).mean() > 0.05 > 10 * collapsed.float().std(0).mean()
    assert skipscope.diagnose(model, INPUTS, predict=False).verdict == "healthy"


@pytest.mark.parametrize(("depth", "steps"), [(2, None), (12, None), (2, 12)])
def test_a_diagnosis_under_autocast_has_the_same_findings(depth, steps):
    model = mlp(depth)
    optimizer = steps and torch.optim.Adam(model.parameters(), 1e-2)
    options = {"labels": LABELS, "optimizer": optimizer, "steps": steps}
    expected = skipscope.diagnose(model, INPUTS, **options)
    with torch.autocast("cpu", torch.bfloat16):
        found = skipscope.diagnose(model, INPUTS, **options)
    assert (found.verdict, found.checked) == (expected.verdict, expected.checked)
    assert [each.code for each in found.findings] == [each.code for each in expected.findings]
    assert found.predicted.layers[1].angle == pytest.approx(expected.predicted.layers[1].angle, rel=0.01)
    if steps:
        assert found.trial.losses == pytest.approx(expected.trial.losses, rel=0.02)


def tied_with_a_norm():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 16))
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize("make", [lambda: mlp(12), tied_with_a_norm])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_an_offloaded_model_gets_the_plain_models_diagnosis_and_stays_offloaded(make, place, tmp_path):
    accelerate, plain = pytest.importorskip("accelerate"), make()
    model = copy.deepcopy(plain)
    if place == "cpu":
        accelerate.cpu_offload(model, "cpu")
    else:
        accelerate.disk_offload(model, tmp_path, "cpu", offload_buffers=True)
    found, expected = (skipscope.diagnose(each, INPUTS) for each in (model, plain))
    assert (codes(found), found.measured.layers) == (codes(expected), expected.measured.layers)
    assert skipscope.predict(model, INPUTS).layers == skipscope.predict(plain, INPUTS).layers
    with pytest.raises(skipscope.ModelError, match="Repair the plain model first, and offload it afterwards"):
        skipscope.repair(model, INPUTS)
    assert all(each.is_meta for each in model.parameters())
    assert torch.equal(model(INPUTS), plain(INPUTS))


def test_a_model_whose_weights_are_swapped_out_of_sight_is_not_called_healthy():
    def swap(layer, _):
        layer.weight, layer.bias = (
            nn.Parameter(each.detach().clone()) for each in (layer.weight, layer.bias)
        )

    model = mlp(12)
    for layer in model[::2]:
        layer.register_forward_pre_hook(swap)
    assert skipscope.diagnose(model, INPUTS, predict=False).verdict == "failing"


def test_the_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    from numba.core import caching

    from skipscope.kernels.fused import native

    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    spec = importlib.util.spec_from_file_location("native_without_cache", native.__file__)
    spec.loader.exec_module(again := importlib.util.module_from_spec(spec))
    assert again.run.stats.cache_path is None
