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
from skipscope.experiments.fitting import loss_and_accuracy
from skipscope.experiments.harness import Harness, Measured
from skipscope.experiments.outcome import Claim, Outcome, exceeds, holds, unclear_unless
from skipscope.experiments.search import Candidate, Run, Search, by_name, has_levelled_off
from skipscope.report.style import FAMILY_COLOURS, MUTED, figure

SOURCE = "Srivastava, Greff and Schmidhuber (2015), the analysis of the gates"
DATA = "mnist"


@dataclass(frozen=True)
class Setup:
    biases: tuple[float, ...]
    depth: int
    examples: int
    short_search: Search
    """For each of the biases."""
    search: Search
    """For the networks that are analysed."""


QUICK = Setup(
    biases=(0, -5),
    depth=20,
    examples=1280,
    short_search=Search(counts=(4, 2), epochs=(0.2, 1), batch_size=48),
    search=Search(counts=(6, 2), epochs=(0.3, 3), batch_size=48),
)
FULL = Setup(
    biases=(1, 0, -1, -2, -3, -5, -10),
    depth=50,
    examples=60_000,
    short_search=Search(counts=(12, 3), epochs=(0.25, 1)),
    search=Search(counts=(32, 16, 8, 3), epochs=(0.5, 1.5, 4, 30)),
)
PAPER = replace(FULL, search=Search(counts=(100, 30, 10), epochs=(10, 50, 400), batch_size=128))
BIAS = -5
"""The negative bias that is compared with none."""


def run(harness: Harness, setup: Setup) -> Outcome:
    train, probe = harness.examples(setup.examples), harness.examples(min(setup.examples, 10_000))

    def build(candidate: Candidate) -> nn.Module:
        options = {"gate_bias": candidate.gate_bias, "activation": candidate.activation}
        return harness.network("highway", setup.depth, width=50, seed=candidate.seed, **options)

    def biases(bias: float) -> dict[str, Any]:
        runs = setup.short_search.finalists(
            harness, f"Training with bias {bias:g}", lambda each: build(replace(each, gate_bias=bias)), train
        )
        return {"loss": [loss_and_accuracy(each.model, probe)[0] for each in runs]}

    def openings(model: nn.Module) -> list[float]:
        rows = skipscope.measure(model, probe[0][:256]).layers
        return [np.nan if row.gate is None else row.gate for row in rows if row.op == "sigmoid"]

    def analysis(run: Run) -> dict[str, Any]:
        lesioned = [loss_and_accuracy(closed(run.model, layer), probe) for layer in range(1, setup.depth)]
        return run.results(probe) | {
            "open_before": openings(build(run.candidate)),
            "open_after": openings(run.model),
            "closed_loss": [loss for loss, _ in lesioned],
            "closed_accuracy": [accuracy for _, accuracy in lesioned],
        }

    def gates() -> dict[str, Any]:
        return by_name([analysis(each) for each in setup.search.finalists(harness, "Training", build, train)])

    losses = harness.sweep("Varying the bias", biases, bias=setup.biases)["loss"].T
    found = harness.sweep("Closing layers", gates)
    level = has_levelled_off(found["curve"])
    return Outcome(
        figure=draw(setup, losses, found),
        claims=claims(setup, losses, found, converged=setup != QUICK and bool(level.all())),
        method=(
            f"Highway networks of {setup.depth} layers and width 50 are trained on {len(train[1]):,} "
            f"examples. {setup.search.describe()} These are analysed, and {level.sum()} of them have "
            f"levelled off. Their gate biases are {', '.join(f'{each:.1f}' for each in found['gate_bias'])}. "
            f"In the left panel, each bias gets its own search of {setup.short_search.counts[0]} settings "
            "for one epoch. A closed layer passes its input on unchanged, and is scored on "
            f"{len(probe[1]):,} training examples. Bands are one standard deviation over the runs that "
            "reach the end."
        ),
    )


@torch.no_grad()
def closed(model: nn.Module, layer: int) -> nn.Module:
    lesioned = copy.deepcopy(model)
    lesioned.get_parameter(f"blocks.{layer}.gate.bias").fill_(-torch.inf)
    return lesioned


def claims(setup: Setup, losses: np.ndarray, found: Measured, *, converged: bool) -> list[Claim]:
    unbiased, negative = (losses[:, setup.biases.index(bias)] for bias in (0, BIAS))
    first, last = round(0.3 * setup.depth), round(0.9 * setup.depth)
    early, middle = slice(0, first - 2), slice(first - 2, last - 1)  # the first gate is layer 2's
    cost = 100 * (found["accuracy"][:, None] - found["closed_accuracy"])
    rise = found["closed_loss"] - found["loss"][:, None]
    opening = found["open_after"].mean()
    of_short_runs = Claim(
        "A negative gate bias lets a deep network train",
        f"A loss of {negative.mean():.2f} with bias {BIAS:g}, against {unbiased.mean():.2f} with none",
        exceeds(np.log(unbiased), np.log(negative)),
    )
    of_long_runs = [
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
    return [unclear_unless(False, of_short_runs), *(unclear_unless(converged, each) for each in of_long_runs)]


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
