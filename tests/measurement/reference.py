"""Slow and plain ways to the numbers that `measure` reports."""

import copy
from itertools import combinations

import pytest
import torch
from torch import nn

import skipscope


class Net(nn.Module):
    """A model from a function of the model and its inputs, and the modules that the function uses."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.function = forward
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def angles(features):
    """Kahan's formula, pair by pair."""
    units = [row / row.norm() for row in features.detach().double().flatten(1)]
    return torch.stack([2 * torch.atan2((u - v).norm(), (u + v).norm()) for u, v in combinations(units, 2)])


def rms(tensor):
    return tensor.detach().double().square().mean().sqrt().item()


def square_loss(output, labels=None):
    return output.float().square().mean()


def rows(model, inputs, **options):
    return {row.name: row for row in skipscope.measure(model, inputs, **options).layers}


def numbers(model, inputs, **options):
    layers = skipscope.measure(model, inputs, **({"loss": square_loss} | options)).layers
    return [number for row in layers for number in (row.angle, row.rms, row.grad_rms)]


def by_hooks(model, call, paths):
    """The angle, scale and gradient scale at each module's first call, from hooks and autograd."""
    model, outputs = copy.deepcopy(model), {}

    def hook(path):
        def keep(module, args, output):
            outputs.setdefault(path, output)
            return output.clone()

        return keep

    for path in paths:
        model.get_submodule(path).register_forward_hook(hook(path))
    loss = call(model)
    gradients = torch.autograd.grad(loss, list(outputs.values()))
    return {
        path: (angles(output).mean().item(), rms(output), rms(gradient))
        for (path, output), gradient in zip(outputs.items(), gradients, strict=True)
    }


def assert_agrees(measured, expected, rel=1e-3):
    assert expected
    for path, values in expected.items():
        row = measured[path]
        assert (row.angle, row.rms, row.grad_rms) == pytest.approx(values, rel=rel, abs=1e-20), path


class InFloat32(nn.Sequential):
    """Autocast changes nothing in this model, so any change in its statistics is a fault."""

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x)


def large_input():
    """A model, and inputs with too many numbers to be measured in float64."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 15 * 15, 4))
    return model, torch.randn(16, 3, 32, 32)
