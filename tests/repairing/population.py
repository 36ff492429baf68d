"""Seeded networks of any width, with a task and a way to be trained and stored. Each depends on its index."""

import copy
import math
import random
from dataclasses import dataclass
from functools import cache

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import skipscope
from tests.repairing.networks import Block, digits

ACTIVATIONS = nn.ReLU, nn.ReLU, nn.ReLU, nn.Tanh, nn.GELU, nn.Sigmoid, nn.LeakyReLU, nn.SiLU
INITIALISERS = {
    "he": nn.init.kaiming_normal_,
    "he_uniform": nn.init.kaiming_uniform_,
    "xavier": nn.init.xavier_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "small": lambda weight: nn.init.normal_(weight, std=0.02),
    "truncated": lambda weight: nn.init.trunc_normal_(weight, std=0.05, a=-0.1, b=0.1),
    "unit": nn.init.normal_,
    "uniform": lambda weight: nn.init.uniform_(weight, -0.1, 0.1),
}
BIASES = {
    "default": lambda bias: None,
    "zero": nn.init.zeros_,
    "constant": lambda bias: nn.init.constant_(bias, 0.1),
    "normal": lambda bias: nn.init.normal_(bias, std=0.1),
}
OPTIMIZERS = (
    lambda weights: torch.optim.Adam(weights, 1e-2, fused=True),
    lambda weights: torch.optim.Adam(weights, 1e-3, fused=True),
    lambda weights: torch.optim.AdamW(weights, 1e-4, weight_decay=0.1, fused=True),
    lambda weights: torch.optim.SGD(weights, 0.02, 0.9, weight_decay=1e-4, fused=True),
    lambda weights: torch.optim.SGD(weights, 1e-2, fused=True),
    lambda weights: torch.optim.SGD(weights, 1e-4, fused=True),
)


@cache
def task(name):
    """Inputs of 64 numbers, their targets, the number of outputs, and the loss."""
    inputs, classes = digits()
    if name == "classes":
        return inputs, classes, 10, F.cross_entropy
    targets = inputs[:, 20:21] + inputs[:, 42:43].abs() - 1
    return (
        inputs,
        {"plain": targets, "large": 100 * targets + 200, "small": 0.1 * targets}[name],
        1,
        F.mse_loss,
    )


@dataclass(frozen=True)
class Case:
    index: int
    task: str
    family: str
    width: int
    depth: int
    activation: type
    norm: type | None
    weights: str
    biases: str | None
    optimizer: int
    steps: int
    frozen: str | None
    stored: str | None

    @classmethod
    def at(cls, index, steps=(50, 50, 100, 300, 800, 2000)):
        pick = random.Random(index).choice
        family = pick(["dense"] * 5 + ["residual", "convolutional", "transformer", "recurrent"])
        weights = pick([*["default"] * 6, *INITIALISERS])
        return cls(
            index,
            task=pick(["classes"] * 3 + ["plain", "large", "small"]),
            family=family,
            width=pick([2, 3, 4, 5, 6, 8, 8, 12, 16, 16, 32, 64]),
            depth=pick([1, 2, 2, 3, 4, 6, 10, 20] if family in ("dense", "residual") else [1, 2, 3, 6]),
            activation=pick(ACTIVATIONS),
            norm=pick([None, None, None, None, nn.BatchNorm1d, nn.LayerNorm]),
            weights=weights,
            biases=pick(
                ["default"] * 5 + [None] if weights == "default" else ["zero", "zero", None, *BIASES]
            ),
            optimizer=pick(range(len(OPTIMIZERS))),
            steps=pick(steps),
            frozen=pick([None] * 6 + ["first", "last", "body"]),
            stored=pick([None, None, "copy", "state_dict", "safetensors", "float64", "bfloat16", "float16"]),
        )

    def build(self):
        torch.manual_seed(self.index)
        model = nn.Sequential(*self._body(), self._linear(self.width, task(self.task)[2]))
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and self.weights != "default":
                INITIALISERS[self.weights](layer.weight)
                if layer.bias is not None:
                    BIASES[self.biases or "zero"](layer.bias)
        return model

    def _linear(self, inputs, outputs):
        return nn.Linear(inputs, outputs, bias=self.biases is not None)

    def _body(self):
        width, bias = self.width, self.biases is not None

        def layer(inputs):
            norms = [self.norm(width)] if self.norm else []
            return nn.Sequential(self._linear(inputs, width), *norms, self.activation())

        if self.family == "dense":
            return [layer(64), *(layer(width) for _ in range(self.depth - 1))]
        if self.family == "residual":
            return [layer(64), *(Block(lambda x, f: x + f(x), layer(width)) for _ in range(self.depth))]
        if self.family == "convolutional":
            layers = [nn.Unflatten(1, (4, 4, 4))]
            for inputs in [4, *[width] * (self.depth - 1)]:
                norms = [nn.BatchNorm2d(width)] if self.norm else []
                layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=bias), *norms, self.activation()]
            return [nn.Sequential(*layers[:3]), *layers[3:], Block(lambda x: x.mean((2, 3)))]
        tokens = nn.Sequential(nn.Unflatten(1, (2, 32)), self._linear(32, width))
        if self.family == "recurrent":
            cells = nn.GRU(width, width, self.depth, bias=bias, batch_first=True)
            return [tokens, Block(lambda x, f: f(x)[0][:, -1], cells)]
        options = {"batch_first": True, "norm_first": self.norm is not None, "bias": bias}
        blocks = [nn.TransformerEncoderLayer(width, 1, width, 0.0, **options) for _ in range(self.depth)]
        return [tokens, *blocks, Block(lambda x: x.mean(1))]

    def trained(self):
        """The model as a user would have it after training, and after any copy, file or cast."""
        model = self.build()
        if self.frozen:
            {"first": model[0], "last": model[-1], "body": model[:-1]}[self.frozen].requires_grad_(False)
        self.train(model, OPTIMIZERS[self.optimizer](model.parameters()), self.steps)
        return self.restored(model)

    def train(self, model, optimizer, steps):
        inputs, targets, _, loss = task(self.task)
        for rows in torch.randint(len(inputs), (steps, 32), generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            loss(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()

    def restored(self, model):
        if self.stored in ("state_dict", "safetensors"):
            state, model = model.state_dict(), self.build()
            if self.stored == "safetensors":
                state = safetensors.torch.load(safetensors.torch.save(state))
            model.load_state_dict(state)
        elif self.stored:
            model = copy.deepcopy(model)
            model = model if self.stored == "copy" else model.to(getattr(torch, self.stored))
        return model

    def arguments(self, model, labelled):
        """Those of `repair`, after the model."""
        inputs, targets, _, loss = task(self.task)
        dtype = next(model.parameters()).dtype
        targets = targets.to(dtype) if targets.is_floating_point() else targets
        return {"inputs": inputs[:64].to(dtype)} | (
            {"labels": targets[:64], "loss": loss} if labelled else {}
        )

    @torch.no_grad()
    def loss(self, model):
        """On all the data, in eval mode."""
        inputs, targets, _, loss = task(self.task)
        return loss(copy.deepcopy(model).float().eval()(inputs), targets).item()


def rise_in_loss(case, model, labelled):
    """That which a default repair of a copy causes, as a fraction. It is 0 where training has overflowed."""
    before, repaired = case.loss(model), copy.deepcopy(model)
    if not math.isfinite(before):
        return 0.0
    skipscope.repair(repaired, **case.arguments(repaired, labelled))
    return case.loss(repaired) / before - 1
