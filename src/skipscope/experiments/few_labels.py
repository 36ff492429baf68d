"""Do networks that keep inputs apart learn better from few labels?"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import skipscope
from skipscope.experiments.drawing import band, family_style, panel_legend
from skipscope.experiments.fitting import found_rate, loss_and_accuracy, train_quietly
from skipscope.experiments.harness import Examples, Harness
from skipscope.experiments.outcome import Outcome, comparison, unclear_unless
from skipscope.report.style import figure, log_ticks

SOURCE = "The thesis of Furusho and Ikeda (2019), which reports no accuracy itself"
DATA = "mnist"
FAMILIES = ("plain", "highway", "residual", "residual-bn")
METHODS = ("Trained", "As kernels")
BATCH = 30


@dataclass(frozen=True)
class Setup:
    depths: tuple[int, ...]
    labels_per_class: tuple[int, ...]
    width: int
    steps: int
    draws: int
    test: int


QUICK = Setup(depths=(2, 12), labels_per_class=(3, 10), width=32, steps=12, draws=2, test=120)
FULL = Setup(depths=(3, 30, 100), labels_per_class=(3, 10, 30), width=784, steps=400, draws=4, test=2000)
PAPER = replace(FULL, depths=(3, 10, 30, 100), steps=2000, draws=10, test=10_000)


def run(harness: Harness, setup: Setup) -> Outcome:
    test = harness.examples(setup.test, held_out=True)

    def settings(examples: Examples) -> dict[str, Any]:
        epochs = math.ceil(setup.steps / max(1, len(examples[1]) // BATCH))
        return {"device": harness.device, "batch_size": BATCH, "epochs": epochs}

    def rate(family: str, depth: int) -> dict[str, float]:
        examples = harness.few_labels(10, seed=0)
        model = harness.classifier(family, depth, width=setup.width, seed=0)
        return found_rate(model, examples, **settings(examples))

    rates = harness.sweep("Finding rates", rate, family=FAMILIES, depth=setup.depths)

    def accuracy(family: str, per_class: int, draw: int, depth: int) -> dict[str, Any]:
        inputs, labels = examples = harness.few_labels(per_class, seed=draw)
        model = harness.classifier(family, depth, width=setup.width, seed=draw)
        predictions = skipscope.KernelClassifier(model).fit(inputs, labels).predict(test[0])
        advice = {
            name: each[FAMILIES.index(family), setup.depths.index(depth)] for name, each in rates.items()
        }
        train_quietly(model, examples, seed=draw, **settings(examples), **advice)
        return {
            "trained": loss_and_accuracy(model, test)[1],
            "fitted": loss_and_accuracy(model, examples)[1],
            "kernel": (predictions == test[1].numpy()).mean(),
        }

    found = harness.sweep(
        "Classifying",
        accuracy,
        family=FAMILIES,
        per_class=setup.labels_per_class,
        draw=range(setup.draws),
        depth=setup.depths,
    )
    accuracies = np.array([found["trained"], found["kernel"]])
    labelled = [count * len(harness.data.classes) for count in setup.labels_per_class]
    ten = setup.labels_per_class.index(10)

    fits = (found["fitted"][:, ten] == 1).all(1) & (setup != QUICK)

    plain, highway, residual, normalised = ((family, -1) for family in range(len(FAMILIES)))
    contests = {
        "residual beats plain": (residual, plain),
        "residual with BN beats residual": (normalised, residual),
        "highway beats plain": (highway, plain),
        f"residual with BN beats {setup.depths[0]} plain layers": (normalised, (0, 0)),
    }
    claims = []
    for method, scores in zip(METHODS, accuracies[:, :, ten].swapaxes(2, 3), strict=True):
        for claim, (first, second) in contests.items():
            published = f"{method}, at depth {setup.depths[-1]}: {claim}"
            measured = comparison(published, scores[first], scores[second], "{:.1%} against {:.1%}")
            claims.append(unclear_unless(method == "As kernels" or (fits[first] and fits[second]), measured))
    peaks = ", ".join(f"{lr:g}" for lr in rates["lr"][:, -1])
    fitted = ", ".join(f"{share:.0%}" for share in found["fitted"][:, ten, :, -1].mean(1))
    return Outcome(
        figure=draw(setup, 100 * accuracies, labelled),
        claims=claims,
        method=(
            f"Each of {setup.draws} draws of the labels is scored on {len(test[1]):,} test inputs. The "
            f"claims are for {labelled[ten]} labels. Networks of width {setup.width} take {setup.steps} "
            f"steps of AdamW, with the rate and the warm-up that find_lr advises on {labelled[ten]} labels. "
            f"At depth {setup.depths[-1]}, in the legend's order, the rates are {peaks}, and the networks "
            f"fit {fitted} of those labels. A constant before the ResNet's head undoes the growth of its "
            "scale. The kernels are the same networks' NNGP at infinite width. Bands are one standard "
            "deviation over draws."
        ),
    )


def draw(setup: Setup, accuracies: np.ndarray, labelled: list[int]) -> Figure:
    plot, panels = figure(2, len(labelled), size=(1 + 3.6 * len(labelled), 6.6), sharex=True, sharey="row")
    for row, method in enumerate(METHODS):
        for column, (axes, count) in enumerate(zip(panels[row], labelled, strict=True)):
            for index, family in enumerate(FAMILIES):
                band(axes, setup.depths, accuracies[row, index, column], marker="o", **family_style(family))
            axes.set_title(f"{method}, {count} labels")
            log_ticks(axes, setup.depths)
        panels[row, 0].set_ylabel("Test accuracy (%)")
    for axes in panels[-1]:
        axes.set_xlabel("Depth (blocks)")
    panel_legend(panels[1, 0])
    return plot
