"""Plain networks stop training as they deepen, and highway networks do not."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import skipscope
from skipscope.experiments.drawing import band, family_style, panel_legend
from skipscope.experiments.fitting import loss_and_accuracy, train_quietly
from skipscope.experiments.harness import Examples, Harness, Measured
from skipscope.experiments.outcome import Claim, Outcome, exceeds, holds, unclear_unless
from skipscope.report.style import figure, log_ticks

SOURCE = "Srivastava, Greff and Schmidhuber (2015), the depth experiment"
DATA = "mnist"
KINDS = ("plain", "highway", "repaired")
WIDTHS = {"plain": 71, "highway": 50}
"""These give a layer of either family about 5,000 parameters."""


@dataclass(frozen=True)
class Setup:
    depths: tuple[int, ...]
    rates: tuple[float, ...]
    activations: tuple[str, ...]
    search_examples: int
    search_epochs: int
    examples: int
    epochs: int
    seeds: int
    batch_size: int = 128


QUICK = Setup(
    depths=(10, 50),
    rates=(0.003, 0.05),
    activations=("relu",),
    search_examples=640,
    search_epochs=1,
    examples=1280,
    epochs=2,
    seeds=2,
    batch_size=64,
)
FULL = Setup(
    depths=(10, 20, 50, 100),
    rates=(0.001, 0.006, 0.03),
    activations=("relu", "tanh"),
    search_examples=6400,
    search_epochs=1,
    examples=10_000,
    epochs=6,
    seeds=3,
)
PAPER_RATES = tuple(float(f"{rate:.1e}") for rate in np.geomspace(1e-4, 0.3, 20))
PAPER = replace(
    FULL, rates=PAPER_RATES, search_examples=60_000, search_epochs=20, examples=60_000, epochs=400
)


def run(harness: Harness, setup: Setup) -> Outcome:
    few, train = harness.examples(setup.search_examples), harness.examples(setup.examples)
    test = harness.examples(10_000, held_out=True)

    def attempt(
        kind: str, depth: int, activation: str, rate: float, seed: int, examples: Examples, epochs: int
    ) -> dict[str, float]:
        family = "highway" if kind == "highway" else "plain"
        model = harness.network(family, depth, width=WIDTHS[family], activation=activation, seed=seed)
        changed = kind == "repaired" and skipscope.repair(model, examples[0][:64], seed=seed).applied
        settings = {"batch_size": setup.batch_size, "epochs": epochs, "seed": seed}
        train_quietly(
            model, examples, device=harness.device, optimizer="sgd", lr=rate, weight_decay=0, **settings
        )
        (loss, _), (_, accuracy) = loss_and_accuracy(model, examples), loss_and_accuracy(model, test)
        return {"loss": loss, "test_accuracy": accuracy, "repaired": changed}

    def search(kind: str, depth: int, activation: str, rate: float) -> dict[str, Any]:
        return {"loss": attempt(kind, depth, activation, rate, 0, few, setup.search_epochs)["loss"]}

    grid: dict[str, Any] = {"activation": setup.activations, "rate": setup.rates}
    searched = harness.sweep("Searching", search, kind=KINDS, depth=setup.depths, **grid)["loss"]

    def best(kind: str, seed: int, depth: int) -> dict[str, Any]:
        losses = searched[KINDS.index(kind), setup.depths.index(depth)]
        row, column = np.unravel_index(losses.argmin(), losses.shape)
        activation, rate = setup.activations[row], setup.rates[column]
        found = attempt(kind, depth, activation, rate, seed, train, setup.epochs)
        return {**found, "activation": activation, "rate": rate}

    found = harness.sweep("Training", best, kind=KINDS, seed=range(setup.seeds), depth=setup.depths)
    return Outcome(
        figure=draw(setup, found),
        claims=[unclear_unless(setup == PAPER, each) for each in claims(setup, np.log(found["loss"]))],
        method=(
            "Plain networks have width 71 and highway networks 50. Each kind and depth gets the same "
            f"search, of {len(setup.rates)} rates for SGD with momentum and of "
            f"{' and '.join(setup.activations)}, by the training loss after {setup.search_epochs} × "
            f"{len(few[1]):,} examples. The best setting then trains for {setup.epochs} epochs on "
            f"{len(train[1]):,} examples, in {setup.seeds} seeds. The gate bias follows the depth, "
            "unsearched. A run that diverges counts as guessing. A plain network that skipscope calls "
            "healthy is left as it is by the repair. The paper searches far more settings, and trains for "
            "hundreds of epochs. Losses are geometric means, and bands one standard deviation over seeds."
        ),
    )


def claims(setup: Setup, log_losses: np.ndarray) -> list[Claim]:
    shallow, deep = setup.depths[0], setup.depths[-1]
    plain, highway, repaired = log_losses[:, :, -1]
    shallow_plain, shallow_highway, _ = log_losses[:, :, 0]

    def against(first: np.ndarray, second: np.ndarray) -> str:
        a, b = np.exp([first.mean(), second.mean()])
        return f"A training loss of {a:.3g} against {b:.3g}: {a / b:.3g} times"

    def plain_is_worse(claim: str, other: np.ndarray, factor: float = 1) -> Claim:
        return Claim(claim, against(plain, other), exceeds(plain, other + np.log(factor)))

    return [
        plain_is_worse(f"A plain network trains worse at depth {deep} than at {shallow}", shallow_plain),
        Claim(
            f"A highway network trains about as well at depth {deep} as at {shallow} (within a factor of 2)",
            against(highway, shallow_highway),
            holds((highway - shallow_highway).mean() < np.log(2)),
        ),
        plain_is_worse(f"At depth {deep}, plain trains worse than highway", highway),
        plain_is_worse("Its loss is over 100 times higher", highway, factor=100),
        plain_is_worse(f"skipscope's own: at depth {deep}, plain trains worse than repaired plain", repaired),
    ]


def draw(setup: Setup, found: Measured) -> Figure:
    plot, (left, right) = figure(1, 2, size=(10, 4))
    repaired = family_style("plain") | {"label": "Plain, repaired", "linestyle": "--"}
    for index, line in enumerate([family_style("plain"), family_style("highway"), repaired]):
        for axes, values in ((left, found["loss"]), (right, 100 * (1 - found["test_accuracy"]))):
            band(axes, setup.depths, values[index], geometric=True, marker="o", **line)
    left.set(title="Training loss", ylabel="Cross-entropy (nats)", ymargin=0.2)
    right.set(title="Test error", ylabel="Error (%)")
    for axes in (left, right):
        axes.set(xlabel="Depth (layers)", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_yticks([], minor=True)
        log_ticks(axes, setup.depths)
    panel_legend(left, loc="lower left", handlelength=3.2)
    return plot
