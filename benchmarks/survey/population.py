"""The survey's seeded population of set-ups. A set-up depends on its index alone."""

import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from benchmarks.survey.networks import INITS, Gated, build
from benchmarks.survey.tasks import TASKS

HALVES = {"tuning": range(480), "unseen": range(1000, 1480)}
STEPS = 150, 300, 600

FAMILIES_OF = {
    "digits": ("dense", "convolutional", "gated", "residual", "transformer"),
    "colour": ("dense", "convolutional", "convolutional", "residual", "transformer"),
    "regression": ("dense", "dense", "gated", "residual", "transformer"),
    "text": ("dense", "recurrent", "residual", "transformer", "transformer"),
}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9, foreach=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "adamw": partial(torch.optim.AdamW, weight_decay=0.05, betas=(0.9, 0.95), fused=True),
}
CUSTOMARY_RATES = {"sgd": (0.01, 0.03, 0.1), "adam": (3e-4, 1e-3, 3e-3), "adamw": (1e-3, 3e-3)}
OTHER_RATES = {"sgd": (1e-4, 1e-3, 1.0), "adam": (1e-5, 1e-4, 0.02, 0.1), "adamw": (1e-5, 1e-4, 0.02, 0.1)}


@dataclass(frozen=True)
class Recipe:
    """A task, a network and an optimiser."""

    index: int
    task_name: str
    family: str
    options: dict
    optimizer_name: str
    lr: float
    steps: int
    init: str = "default"
    closed: float = 0.0
    """The size of the bias that closes each gate."""
    slip: str | None = None
    """A mistake in one layer, of the kind that bug reports show."""

    def __str__(self):
        options = {**self.options, "init": self.init, "closed": self.closed, "slip": self.slip}
        run = f"{self.index} {self.task_name} {self.optimizer_name} {self.lr:g} {self.steps} {self.family} "
        return run + " ".join(f"{key}={value}" for key, value in options.items() if value)

    @property
    def task(self):
        return TASKS[self.task_name]()

    @property
    def has_customary_rate(self):
        return self.lr in CUSTOMARY_RATES[self.optimizer_name]

    def optimizer(self, model):
        return OPTIMIZERS[self.optimizer_name](model.parameters(), self.lr)

    def arguments(self, model):
        """Those of `diagnose` and `repair`, after the model."""
        task = self.task
        return {
            "inputs": task.loader(),
            "loss": task.loss,
            "optimizer": self.optimizer(model),
            "steps": self.steps,
        }

    @torch.no_grad()
    def model(self):
        """The same weights every time. It also seeds what follows."""
        task = self.task
        torch.manual_seed(self.index)
        model = build(self.family, self.options, task)
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        for layer in layers if self.init != "default" else ():
            INITS[self.init](layer.weight)
            layer.bias.zero_()
        for layer in model.modules():
            if isinstance(layer, Gated) and self.closed:
                layer.close(self.closed)
        middle = layers[(len(layers) - 1) // 2]
        if self.slip == "negative_bias":
            middle.bias.fill_(-8.0)
        elif self.slip == "zero_layer":
            middle.weight.zero_()
            middle.bias.zero_()
        elif self.slip == "unit_head":
            layers[-1].weight.normal_()
        elif self.slip == "zero_head":
            layers[-1].weight.zero_()
        return model


def draw(index):
    """The recipe at `index`."""
    rng = random.Random(f"set-up {index}")

    def pick(**weights):
        choice = rng.choices(list(weights), list(weights.values()))[0]
        return None if choice == "none" else choice

    task = list(TASKS)[index % len(TASKS)]
    family = FAMILIES_OF[task][index // len(TASKS) % 5]

    def depth(low, high):
        high = high / 2 if task == "text" else high  # a step of text has four times as many rows
        return round(low * (high / low) ** rng.random())

    activation = pick(relu=8, leaky_relu=2, gelu=3, silu=2, elu=1, selu=1, tanh=4, sigmoid=1, softplus=1)
    options, closed = {"activation": activation, "width": rng.choice([48, 64, 96])}, 0.0
    if family == "dense":
        options |= {"depth": depth(2, 70), "norm": pick(none=6, batch=2, layer=2, rms=1)}
        options |= {"dropout": rng.choice([0, 0, 0, 0, 0, 0.1]), "taper": rng.choice([1, 1, 1, 0.5])}
    elif family == "convolutional":
        options |= {"depth": depth(2, 24), "width": rng.choice([12, 16, 16])}
        options |= {"norm": pick(none=5, batch=2, group=1)}
        options |= {"skips": rng.random() < 0.25, "pooled": rng.random() < 0.4}
    elif family == "gated":
        form = pick(transform=3, carry=2, fused=2, glu=1)
        options |= {"depth": depth(3, 30) if form == "glu" else depth(4, 70), "form": form}
        closed = rng.choice([0, 0, 0, -2, 1, 2, 4])
    elif family == "residual":
        options |= {"depth": depth(3, 60), "norm": pick(none=5, batch=2, layer=2)}
        options |= {"form": pick(pre=3, post=2, relu_after=2), "scale": rng.choice([1, 1, 1, 1, 0.2])}
    elif family == "recurrent":
        options = {"depth": depth(1, 16), "width": options["width"], "cell": pick(LSTM=3, GRU=1, RNN=1)}
        options["dropout"] = rng.choice([0, 0, 0.2])
    else:
        form = pick(pre=2, post=4, bare=2, skipless=1)
        options = {"depth": depth(2, 10) if form == "skipless" else depth(2, 24), "form": form}
        options |= {"width": rng.choice([32, 48]), "stock": rng.random() < 0.5}
        options["activation"] = pick(relu=1, gelu=1)
    optimizer = rng.choice(list(OPTIMIZERS))
    return Recipe(
        index,
        task,
        family,
        options,
        optimizer,
        lr=rng.choice((CUSTOMARY_RATES if rng.random() < 0.8 else OTHER_RATES)[optimizer]),
        steps=rng.choices(STEPS, (1, 4, 1))[0],
        init=pick(default=10, he=6, xavier=2, lecun=1, orthogonal=2, small=2, large=2, unit=1),
        closed=closed,
        slip=pick(none=56, negative_bias=1, zero_layer=1, unit_head=1, zero_head=1),
    )


def population(half):
    return [draw(index) for index in HALVES[half]]


SHALLOW = {
    "dense": {"activation": "relu", "width": 64, "norm": None, "dropout": 0, "taper": 1},
    "convolutional": {"activation": "relu", "width": 16, "norm": None, "skips": False, "pooled": False},
    "gated": {"activation": "relu", "width": 64, "form": "transform"},
    "residual": {"activation": "relu", "width": 64, "norm": None, "form": "pre", "scale": 1},
    "transformer": {"activation": "relu", "width": 48, "form": "pre", "stock": False},
    "recurrent": {"width": 64, "cell": "LSTM", "dropout": 0},
}


def references(task, family):
    """A network of the family with two layers or blocks, under Adam. The best shows what can be achieved."""
    options = SHALLOW[family] | {"depth": 2}
    return [Recipe(0, task, family, options, "adam", lr, max(STEPS)) for lr in (1e-3, 3e-3, 1e-2)]
