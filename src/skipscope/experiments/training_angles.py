"""Training on 100 labels draws a class together and pushes classes apart."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import skipscope
from skipscope.experiments import equations
from skipscope.experiments.drawing import panel_legend
from skipscope.experiments.fitting import found_rate, loss_and_accuracy, train_quietly
from skipscope.experiments.harness import Harness, Measured
from skipscope.experiments.outcome import Claim, Outcome, comparison, exceeds, holds, unclear_unless
from skipscope.report.style import FAMILY_COLOURS, FAMILY_LABELS, INK, MUTED, figure

SOURCE = "Furusho and Ikeda (2019), equation 7 and Figures 4 to 6"
DATA = "mnist"
SMALL, LARGE = 20, 80
"""The two angles, in degrees, for which equation 7 is drawn."""
NEAR = 30  # degrees: the outer third of θ's range
THETA = np.radians(np.arange(181))


@dataclass(frozen=True)
class Setup:
    depth: int
    width: int
    epochs: int
    seeds: int


QUICK = Setup(depth=6, width=64, epochs=15, seeds=3)
FULL = PAPER = Setup(depth=100, width=784, epochs=100, seeds=10)


def run(harness: Harness, setup: Setup) -> Outcome:
    networks = {"one-layer": ("plain", 1)} | {family: (family, setup.depth) for family in equations.FAMILIES}
    test = harness.examples(2000, held_out=True)
    settings = {"optimizer": "sgd", "clip": 1, "batch_size": 25, "epochs": setup.epochs}

    def rate(network: str) -> dict[str, float]:
        model = harness.classifier(*networks[network], width=setup.width, seed=0)
        return found_rate(model, harness.few_labels(10, seed=0), device=harness.device, **settings)

    advised = harness.sweep("Finding rates", rate, network=list(networks))

    def trained(network: str, seed: int, lr: float) -> dict[str, Any]:
        inputs, labels = examples = harness.few_labels(10, seed=seed)
        model = harness.classifier(*networks[network], width=setup.width, seed=seed)
        warmup = advised["warmup"][list(networks).index(network)]

        def features() -> skipscope.Layer:
            return skipscope.measure(model.train(), inputs, labels=labels).layers[-2]

        before = features()
        train_quietly(model, examples, device=harness.device, seed=seed, lr=lr, warmup=warmup, **settings)
        after = features()
        return {
            "within": [before.angle_within, after.angle_within],
            "between": [before.angle_between, after.angle_between],
            "train_accuracy": loss_and_accuracy(model, examples)[1],
            "test_accuracy": loss_and_accuracy(model, test)[1],
        }

    def fitting_rate(network: str) -> dict[str, float]:
        """A collapsed network can stay on a plateau for longer than `find_lr` looks."""
        first = advised["lr"][list(networks).index(network)]
        lower = (first / divisor for divisor in (1, 3, 10))
        return {"lr": next((lr for lr in lower if trained(network, 0, lr)["train_accuracy"] == 1), first)}

    rates = harness.sweep("Trying rates", fitting_rate, network=list(networks))["lr"]

    def training(network: str, seed: int) -> dict[str, Any]:
        return trained(network, seed, rates[list(networks).index(network)])

    found = harness.sweep("Training", training, network=list(networks), seed=range(setup.seeds))
    within, between = np.degrees(found["within"]), np.degrees(found["between"])
    _, plain, residual, normalised = (between - within)[:, :, 1]
    small, large = (equations.equation_7(THETA, np.radians(angle)) for angle in (SMALL, LARGE))
    peak = int((small - large).argmax())

    def moves(angles: np.ndarray) -> str:
        return "From {:.1f}° to {:.1f}°".format(*angles.mean(0))

    separates = partial(comparison, measured="Between exceeds within by {:.1f}°, against {:.1f}°")

    fitted = ", ".join(f"{accuracy:.0%}" for accuracy in found["train_accuracy"].mean(1))
    peaks, advice = (", ".join(f"{lr:.2g}" for lr in each) for each in (rates, advised["lr"]))
    fits = (found["train_accuracy"] == 1).all(1) & (setup != QUICK)
    of_training = [
        (fits[0], Claim("One layer: angles within a class shrink", moves(within[0]), exceeds(*within[0].T))),
        (
            fits[0],
            Claim("One layer: angles between classes grow", moves(between[0]), exceeds(*between[0].T[::-1])),
        ),
        (
            fits[1:3].all(),
            separates(
                "A deep ResNet separates the classes better than a deep plain network", residual, plain
            ),
        ),
        (fits[2:].all(), separates("With BatchNorm it separates them better still", normalised, residual)),
    ]
    return Outcome(
        figure=draw(setup, found, small, large),
        claims=[
            Claim(
                "Equation 7, cos θ · cos(θ − angle), separates small angles from large ones most where θ is "
                "near 0° or 180°",
                f"For {SMALL}° and {LARGE}°, at θ = {peak}°",
                holds(min(peak, 180 - peak) <= NEAR),
            ),
            *(unclear_unless(*each) for each in of_training),
        ],
        method=(
            f"Networks of width {setup.width} are trained on 10 labels a class for {setup.epochs} epochs, by "
            "SGD with momentum and a gradient clipped to norm 1. In the figure's order, find_lr advises the "
            f"rates {advice}. A rate is lowered if the first seed does not fit its labels, which gives "
            f"{peaks}. The networks then fit {fitted}. The deep ones have {setup.depth} blocks, and a "
            "constant before the ResNet's head undoes the growth of its scale. The paper gives neither depth "
            "nor schedule. Angles are between the features that the head reads, on the labelled inputs. Bars "
            f"are one standard deviation over {setup.seeds} seeds."
        ),
    )


def draw(setup: Setup, found: Measured, small: np.ndarray, large: np.ndarray) -> Figure:
    plot, (curve, *panels) = figure(1, 5, size=(13, 4), width_ratios=[2, 1, 1, 1, 1])
    curve.plot(np.degrees(THETA), small, "--", color=INK, linewidth=2, label=f"Inputs {SMALL}° apart")
    curve.plot(np.degrees(THETA), large, color=MUTED, linewidth=2, label=f"Inputs {LARGE}° apart")
    curve.set(title="Equation 7", xlabel="θ (°)", ylabel="cos θ · cos(θ − angle)", xticks=range(0, 181, 45))
    panel_legend(curve, loc="upper center")
    for index, (axes, family) in enumerate(zip(panels, ("plain", *equations.FAMILIES), strict=True)):
        for kind, dashes in (("between", "-"), ("within", "--")):
            angles = np.degrees(found[kind][index])
            marks = {"color": FAMILY_COLOURS[family], "linewidth": 2, "capsize": 4}
            axes.errorbar([0, 1], angles.mean(0), angles.std(0, ddof=1), fmt=f"o{dashes}", **marks)
        title = f"{FAMILY_LABELS[family]}\ndepth {setup.depth if index else 1}"
        axes.set(title=title, xlabel="Training", xlim=(-0.3, 1.3), ylim=(0, 95))
        axes.set_xticks([0, 1], ["Before", "After"])
    panels[0].set_ylabel("Mean angle (°)")
    keys = {"label": "Between classes"}, {"linestyle": "--", "label": "Within a class"}
    panel_legend(panels[0], *keys, loc="lower left")
    return plot
