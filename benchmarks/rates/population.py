"""A seeded population of tasks, networks and optimisers. Each depends on its index alone."""

import random
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn

import skipscope
from benchmarks.survey import tasks
from benchmarks.survey.networks import INITS, Gated, build

_STEEP = (1089, 1195, 1221, 1261, 1305, 1371)
"""The next six that give SGD raw inputs or a summed loss, and so may need the lowest rates."""
_STEEPEST = (2013, 2035, 2053, 2097)
"""Shallow networks under SGD, which are given both at once."""
HALVES = {"tuning": range(66), "unseen": (*range(1000, 1044), *_STEEP, *_STEEPEST)}
STEPS = 400

OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, fused=True),
    "sgd": partial(torch.optim.SGD, foreach=True),
    "adamw": partial(torch.optim.AdamW, weight_decay=0.05, fused=True),
    "momentum": partial(torch.optim.SGD, momentum=0.9, foreach=True),
    "rmsprop": partial(torch.optim.RMSprop, foreach=True),
    "adagrad": partial(torch.optim.Adagrad, foreach=True),
}
CUSTOMARY = {"adam": 1e-3, "adamw": 1e-3, "rmsprop": 1e-3, "sgd": 0.01, "momentum": 0.01, "adagrad": 0.01}
USERS, ITEMS = 120, 80


def ratings():
    """Noisy entries of a matrix of rank 4."""
    generator = torch.Generator().manual_seed(0)
    count = tasks.EXAMPLES + tasks.HELD_OUT
    users, items = (torch.randn(size, 4, generator=generator) for size in (USERS, ITEMS))
    pairs = torch.stack([torch.randint(size, (count,), generator=generator) for size in (USERS, ITEMS)], 1)
    scores = (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(1, keepdim=True) / 2
    return tasks.Task(
        "ratings", pairs, scores + 0.3 * torch.randn(count, 1, generator=generator), 1, F.mse_loss
    )


def pixels():
    """Digits at half their size, to be reconstructed."""
    small = F.avg_pool2d(TASKS["digits"]().inputs, 2).flatten(1)
    return tasks.Task("pixels", small, small, small.shape[1], F.mse_loss)


def raw():
    """Digits that nobody has standardised."""
    digits = TASKS["digits"]()
    return replace(digits, name="raw", inputs=(digits.inputs * 0.3081 + 0.1307) * 255)


def summed():
    """The regression, with a loss that is summed over the batch."""
    return replace(TASKS["regression"](), name="summed", loss=lambda *pair: 64 * F.mse_loss(*pair))


def raw_summed():
    return replace(raw(), name="raw_summed", loss=partial(F.cross_entropy, reduction="sum"))


TASKS = tasks.TASKS | {read.__name__: cache(read) for read in (ratings, pixels, raw, summed, raw_summed)}


class Factors(nn.Module):
    def __init__(self, width, std):
        super().__init__()
        self.users, self.items = (nn.Parameter(std * torch.randn(size, width)) for size in (USERS, ITEMS))

    def forward(self, pairs):
        return (F.embedding(pairs[:, 0], self.users) * F.embedding(pairs[:, 1], self.items)).sum(
            1, keepdim=True
        )


def bigram(width, std):
    letters = len(tasks.LETTERS)
    table = nn.Embedding.from_pretrained(std * torch.randn(letters, width or letters), freeze=False)
    return nn.Sequential(table, nn.Linear(width, letters)) if width else table


@dataclass(frozen=True)
class Problem:
    index: int
    task_name: str
    family: str
    options: dict
    optimizer_name: str
    init: str = "default"

    def __str__(self):
        options = " ".join(f"{key}={value}" for key, value in self.options.items() if value)
        return f"{self.index} {self.task_name} {self.optimizer_name} {self.family} {self.init} {options}"

    @property
    def task(self):
        return TASKS[self.task_name]()

    def optimizer(self, model, lr=None):
        return OPTIMIZERS[self.optimizer_name](model.parameters(), lr or CUSTOMARY[self.optimizer_name])

    @torch.no_grad()
    def model(self):
        """The same weights every time. It also seeds what follows."""
        task = self.task
        torch.manual_seed(self.index)
        if self.family == "embedding":
            return (Factors if task.name == "ratings" else bigram)(**self.options)
        model = build(self.family, self.options, task)
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and self.init in INITS:
                INITS[self.init](layer.weight)
                layer.bias.zero_()
            elif isinstance(layer, Gated):
                layer.close(3)
        if self.init == "repaired":
            skipscope.repair(model, task.batches[0][0])
        return model


def draw(index):
    rng = random.Random(f"rate {index}")
    pick = rng.choice
    kind = ["shallow", "deep", "convolutional", "attention", "recurrent", "embedding", "residual"]
    kind = [*kind, "shallow", "deep", "convolutional", "attention"][index % 11]
    task, family, init = pick(["digits", "digits", "regression", "colour", "text"]), kind, "default"
    options = {"activation": pick(["relu", "relu", "gelu", "tanh"]), "width": pick([32, 64, 128])}
    if kind == "shallow":
        task, family = pick([task, task, "pixels", "raw", "summed"]), "dense"
        options |= {"depth": pick([0, 1, 2, 3, 5]), "norm": pick([None, None, "batch", "layer"])}
        options |= {"dropout": pick([0, 0, 0.2]), "taper": 1, "width": pick([64, 128, 256])}
        if index in _STEEPEST:
            task, options["norm"] = "raw_summed", None
    elif kind == "deep":
        task, family = pick(["digits", "digits", "regression"]), pick(["dense", "dense", "gated"])
        options |= {"width": 64, "depth": pick([20, 50]), "form": "transform"}
        if family == "dense":
            init, depth = pick([("he", 16), ("orthogonal", 40), ("repaired", 50), ("repaired", 120)])
            activation = "tanh" if init == "orthogonal" else "relu"
            options = {
                "activation": activation,
                "width": 64,
                "depth": depth,
                "norm": None,
                "dropout": 0,
                "taper": 1,
            }
    elif kind == "convolutional":
        task, depth = pick(["digits", "colour"]), pick([1, 2, 4, 8])
        options |= {"depth": depth, "width": pick([8, 12]), "norm": pick([None, "batch", "group"])}
        options |= {"skips": pick([False, True]), "pooled": pick([False, True])}
        init = "he" if depth > 2 else "default"
    elif kind == "attention":
        task, family = pick(["text", "text", "digits", "regression"]), "transformer"
        options = {"activation": "gelu", "width": pick([32, 48]), "form": pick(["pre", "pre", "post"])}
        options |= {"depth": pick([1, 2, 4, 6]), "stock": pick([False, True])}
        init = pick(["default", "default", "small"])
    elif kind == "recurrent":
        task = "text"
        options = {
            "depth": pick([1, 1, 2]),
            "width": pick([48, 96]),
            "cell": pick(["LSTM", "GRU", "RNN"]),
            "dropout": 0,
        }
    elif kind == "embedding":
        task = pick(["ratings", "ratings", "text"])
        options = {"width": pick([8, 16] if task == "ratings" else [0, 16]), "std": pick([0.1, 0.3, 1])}
    else:
        options |= {"depth": pick([4, 12, 24]), "width": 48, "norm": pick([None, "batch", "layer"])}
        options |= {"form": pick(["pre", "post"]), "scale": 1}
    return Problem(index, task, family, options, list(OPTIMIZERS)[index % len(OPTIMIZERS)], init)


def population(half):
    return [draw(index) for index in HALVES[half]]
