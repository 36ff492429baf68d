"""A run whose run.json describes a larger network than its weights is refused before the memory is taken."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import skipscope

NET = """
import torch
from torch import nn

def make(width=8, depth=1, scratch=0):
    unused = torch.empty(scratch)
    torch.randn(width, width)
    hidden = [nn.Linear(width, width) for _ in range(depth)]
    return nn.Sequential(nn.Linear(6, width), *hidden, nn.Linear(width, 3))
"""
QUICK = {"tensorboard": False, "snapshots": 0, "epochs": 1}


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("skipscope.loading.allocation_limit.SPARE_BYTES", 2**16)
    monkeypatch.setattr("skipscope.loading.allocation_limit.SPARE_TENSORS", 100)
    Path("net.py").write_text(NET)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("net.py:make", {"options": {"width": 4000}}),
        ("net.py:make", {"options": {"depth": 10**9}}),
        ("net.py:make", {"outputs": 10**7}),
        ("mlp-2", {"options": {"width": 40_000}}),
    ],
)
def test_a_larger_network_is_refused(blobs, model, change):
    skipscope.train(model, blobs, out="run", **QUICK)
    save_file(load_file("run/weights.safetensors"), "run/bare.safetensors")
    Path("run/bare.safetensors").replace("run/weights.safetensors")
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | change))
    refusal = pytest.raises(skipscope.ModelError, match="do not fit the model")
    with torch.profiler.profile(profile_memory=True) as profile, refusal:
        skipscope.load_model(model, weights="run")
    assert max(event.cpu_memory_usage for event in profile.events()) < 2**20


def test_a_factory_may_take_more_memory_than_its_weights(blobs):
    run = skipscope.train("net.py:make", blobs, out="run", options={"scratch": 10**6}, **QUICK)
    assert torch.equal(skipscope.load_model("run").model(blobs[0]), run.model(blobs[0]))
    assert len(skipscope.train("net.py:make", blobs, out="run", resume=True, epochs=2).history) == 2
