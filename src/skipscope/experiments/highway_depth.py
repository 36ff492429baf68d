"""Plain networks stop training as they deepen, and highway networks do not."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import nn

import skipscope
from skipscope.experiments.drawing import family_style, panel_legend, shade
from skipscope.experiments.fitting import loss_and_accuracy
from skipscope.experiments.harness import Harness, Measured
from skipscope.experiments.outcome import Claim, Outcome, holds, unclear_unless
from skipscope.experiments.search import Candidate, Search, by_name, has_levelled_off
from skipscope.report.style import figure, log_ticks

SOURCE = "Srivastava, Greff and Schmidhuber (2015), the depth experiment"
DATA = "mnist"
KINDS = ("plain", "highway", "repaired")


@dataclass(frozen=True)
class Setup:
    depths: tuple[int, ...]
    examples: int
    search: Search


QUICK = Setup(depths=(10, 50), examples=1280, search=Search(counts=(6, 2), epochs=(0.3, 2), batch_size=64))
FULL = Setup(
    depths=(10, 20, 50, 100),
    examples=60_000,
    search=Search(counts=(32, 16, 8, 4, 2), epochs=(0.5, 1.5, 4, 10, 40)),
)
PAPER = replace(FULL, search=Search(counts=(100, 30, 10), epochs=(10, 50, 400), batch_size=128))


def run(harness: Harness, setup: Setup) -> Outcome:
    train, test = harness.examples(setup.examples), harness.examples(10_000, held_out=True)

    def best(kind: str, depth: int) -> dict[str, Any]:
        def build(candidate: Candidate) -> nn.Module:
            """The widths give a layer of either family about 5,000 parameters."""
            options = {"activation": candidate.activation, "seed": candidate.seed}
            if kind == "highway":
                return harness.network("highway", depth, width=50, gate_bias=candidate.gate_bias, **options)
            model = harness.network("plain", depth, width=71, bias_var=1e-4, **options)
            if kind == "repaired":
                skipscope.repair(model, train[0][:64], seed=candidate.seed)
            return model

        runs = setup.search.finalists(harness, f"Training {kind}-{depth}", build, train)
        accuracies = [loss_and_accuracy(each.model, test)[1] for each in runs]
        return by_name([each.results(train) for each in runs]) | {"test_accuracy": accuracies}

    found = harness.sweep("Searching", best, kind=KINDS, depth=setup.depths)
    winners = found["loss"].argmin(-1)
    best_runs = {name: each[*np.indices(winners.shape), winners] for name, each in found.items()}
    level = has_levelled_off(best_runs["curve"])
    return Outcome(
        figure=draw(setup, found, best_runs),
        claims=claims(setup, best_runs["loss"], level),
        method=(
            f"Plain networks of width 71 and highway networks of width 50 are trained on {len(train[1]):,} "
            f"examples. Each kind and depth gets the same search. {setup.search.describe()} As in the paper, "
            f"the run with the lowest training loss counts, and {level.sum()} of these {level.size} have "
            "levelled off. A plain network that skipscope calls healthy is left as it is by the repair. The "
            "paper tries 100 settings for 400 epochs each. Bands span the runs that reached the end."
        ),
    )


def claims(setup: Setup, losses: np.ndarray, level: np.ndarray) -> list[Claim]:
    shallow, deep = setup.depths[0], setup.depths[-1]
    plain, highway, repaired = ((kind, -1) for kind in range(3))
    shallow_plain, shallow_highway = (0, 0), (1, 0)

    def ratio(claim: str, first: tuple[int, int], second: tuple[int, int], low: float, high: float) -> Claim:
        a, b = losses[first], losses[second]
        found = Claim(
            claim,
            f"A training loss of {a:.3g} against {b:.3g}: {a / b:,.1f} times",
            holds(low < a / b < high),
        )
        return unclear_unless(level[first] and level[second] and setup != QUICK, found)

    return [
        ratio(
            f"A plain network trains worse at depth {deep} than at {shallow}", plain, shallow_plain, 2, np.inf
        ),
        ratio(
            f"A highway network's loss at depth {deep} is at most twice that at {shallow}",
            highway,
            shallow_highway,
            0,
            2,
        ),
        ratio(
            f"At depth {deep}, the plain loss is over 100 times the highway's", plain, highway, 100, np.inf
        ),
        ratio(
            f"skipscope's own: at depth {deep}, plain trains worse than repaired", plain, repaired, 2, np.inf
        ),
    ]


def draw(setup: Setup, found: Measured, best_runs: Measured) -> Figure:
    plot, (loss, curves, error) = figure(1, 3, size=(13, 4))
    repaired = family_style("plain") | {"label": "Plain, repaired", "linestyle": "--"}
    epochs = np.linspace(0, setup.search.epochs[-1], found["curve"].shape[-1] + 1)[1:]
    for index, line in enumerate([family_style("plain"), family_style("highway"), repaired]):
        loss.plot(setup.depths, best_runs["loss"][index], marker="o", linewidth=2, **line)
        shade(loss, setup.depths, found["loss"][index].min(-1), found["loss"][index].max(-1), line["color"])
        curves.plot(epochs, best_runs["curve"][index, -1], linewidth=2, **line)
        error.plot(
            setup.depths, 100 * (1 - best_runs["test_accuracy"][index]), marker="o", linewidth=2, **line
        )
    entropy = {"ylabel": "Cross-entropy (nats)", "yscale": "log"}
    loss.set(title="Training loss at the end", xlabel="Depth (layers)", **entropy)
    curves.set(title=f"Training loss at depth {setup.depths[-1]}", xlabel="Epoch", **entropy)
    error.set(title="Test error", xlabel="Depth (layers)", ylabel="Error (%)", ylim=(0, None))
    for axes in (loss, error):
        log_ticks(axes, setup.depths)
    panel_legend(error, loc="upper left", handlelength=3.2)
    return plot
