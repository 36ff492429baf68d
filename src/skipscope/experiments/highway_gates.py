"""A highway network trains if its gates start nearly closed, and then leans on few of its layers."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import skipscope
from skipscope.experiments.drawing import band, panel_legend
from skipscope.experiments.fitting import loss_and_accuracy, train_quietly
from skipscope.experiments.harness import Harness, Measured
from skipscope.experiments.outcome import Claim, Outcome, exceeds, holds
from skipscope.report.style import FAMILY_COLOURS, MUTED, figure

SOURCE = "Srivastava, Greff and Schmidhuber (2015), the analysis of the gates"
DATA = "mnist"
BIAS = -5.0
"""The gate bias of the network that is analysed: the least negative with which 50 layers train at once."""


@dataclass(frozen=True)
class Setup:
    biases: tuple[float, ...]
    depth: int
    sweep_examples: int
    examples: int
    epochs: int
    seeds: int
    batch_size: int = 128


QUICK = Setup(
    biases=(2, 0, -5), depth=20, sweep_examples=960, examples=1280, epochs=3, seeds=2, batch_size=48
)
FULL = Setup(
    biases=(1, 0, -1, -2, -3, -5, -10), depth=50, sweep_examples=10_000, examples=60_000, epochs=2, seeds=3
)
PAPER = replace(FULL, biases=tuple(range(1, -11, -1)), sweep_examples=60_000, epochs=400)


def run(harness: Harness, setup: Setup) -> Outcome:
    few, train, probe = (harness.examples(count) for count in (setup.sweep_examples, setup.examples, 2000))
    settings = {"optimizer": "sgd", "lr": 0.05, "clip": 1, "weight_decay": 0, "batch_size": setup.batch_size}

    def biases(seed: int, bias: float) -> dict[str, Any]:
        model = harness.network("highway", setup.depth, width=50, gate_bias=bias, seed=seed)
        train_quietly(model, few, device=harness.device, epochs=1, seed=seed, **settings)
        return {"loss": loss_and_accuracy(model, few)[0]}

    def openings(model: nn.Module) -> list[float]:
        rows = skipscope.measure(model, probe[0][:256]).layers
        return [np.nan if row.gate is None else row.gate for row in rows if row.op == "sigmoid"]

    def gates(seed: int) -> dict[str, Any]:
        model = harness.network("highway", setup.depth, width=50, gate_bias=BIAS, seed=seed)
        before = openings(model)
        train_quietly(model, train, device=harness.device, epochs=setup.epochs, seed=seed, **settings)
        losses, accuracies = zip(
            *(loss_and_accuracy(closed(model, i), probe) for i in range(1, setup.depth)), strict=True
        )
        loss, accuracy = loss_and_accuracy(model, probe)
        return {
            "open_before": before,
            "open_after": openings(model),
            "loss": loss,
            "accuracy": accuracy,
            "closed_loss": losses,
            "closed_accuracy": accuracies,
        }

    losses = harness.sweep("Varying the bias", biases, seed=range(setup.seeds), bias=setup.biases)["loss"]
    found = harness.sweep("Closing layers", gates, seed=range(setup.seeds))
    return Outcome(
        figure=draw(setup, losses, found),
        claims=claims(setup, losses, found),
        method=(
            f"Highway networks of {setup.depth} layers and width 50, trained by SGD with momentum and a "
            f"gradient clipped to norm 1, in {setup.seeds} seeds. Each bias gets one pass over "
            f"{len(few[1]):,} examples. The network with bias {BIAS:g} gets {setup.epochs} epochs on "
            f"{len(train[1]):,}, where the paper's, the best of a search, gets hundreds. A closed layer "
            f"passes its input on unchanged, and is scored on {len(probe[1]):,} training examples. Bands "
            "are one standard deviation over seeds."
        ),
    )


@torch.no_grad()
def closed(model: nn.Module, layer: int) -> nn.Module:
    lesioned = copy.deepcopy(model)
    lesioned.get_parameter(f"blocks.{layer}.gate.bias").fill_(-torch.inf)
    return lesioned


def claims(setup: Setup, losses: np.ndarray, found: Measured) -> list[Claim]:
    unbiased, negative = (losses[:, setup.biases.index(bias)] for bias in (0, BIAS))
    first, last = round(0.3 * setup.depth), round(0.9 * setup.depth)
    early, middle = slice(0, first - 2), slice(first - 2, last - 1)  # the first gate is layer 2's
    cost = 100 * (found["accuracy"][:, None] - found["closed_accuracy"])
    rise = found["closed_loss"] - found["loss"][:, None]
    opening = found["open_after"].mean()
    return [
        Claim(
            "A negative gate bias lets a deep network train",
            f"A loss of {negative.mean():.2f} with bias {BIAS:g}, against {unbiased.mean():.2f} with none",
            exceeds(np.log(unbiased), np.log(negative)),
        ),
        Claim(
            "The trained gates mostly carry their input",
            f"They are {opening:.1%} open on average, from {found['open_before'].mean():.1%}",
            holds(opening < 0.5),
        ),
        Claim(
            f"Closing one of layers {first} to {last} hardly matters (under a point of accuracy)",
            f"The worst costs {cost[:, middle].max():.2f} points",
            holds(cost[:, middle].max() < 1),
        ),
        Claim(
            "Closing an earlier layer matters more",
            f"The loss rises by {rise[:, early].mean():.4f} on average, against {rise[:, middle].mean():.4f}",
            exceeds(rise[:, early].mean(1), rise[:, middle].mean(1)),
        ),
    ]


def draw(setup: Setup, losses: np.ndarray, found: Measured) -> Figure:
    plot, (bias, activity, lesion) = figure(1, 3, size=(12, 4))
    layers, colour = np.arange(2, setup.depth + 1), FAMILY_COLOURS["highway"]
    band(bias, setup.biases, losses, geometric=True, color=colour, marker="o")
    bias.set(title="A short run at each gate bias", xlabel="Initial gate bias", ylabel="Training loss (nats)")
    band(activity, layers, 100 * found["open_before"], color=MUTED, linestyle="--", label="Before training")
    band(activity, layers, 100 * found["open_after"], color=colour, label="After training")
    activity.set(title="Gate activity", xlabel="Layer", ylabel="Mean opening of the gate (%)")
    band(lesion, layers, found["closed_loss"], color=colour, label="With this layer closed")
    lesion.axhline(found["loss"].mean(), color=MUTED, linestyle="--", label="With none closed")
    lesion.set(title="Closing one layer", xlabel="Layer", ylabel="Training loss (nats)")
    for axes in (bias, activity, lesion):
        axes.set_ylim(bottom=0)
        axes.locator_params("x", integer=True)
    panel_legend(activity)
    panel_legend(lesion)
    return plot
