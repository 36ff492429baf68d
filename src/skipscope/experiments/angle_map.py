"""One layer shrinks the angle between two inputs, and a skip connection softens that."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import skipscope
from skipscope.experiments import equations
from skipscope.experiments.drawing import band, family_style, panel_legend
from skipscope.experiments.harness import Harness
from skipscope.experiments.outcome import Claim, Outcome, exceeds, holds
from skipscope.report.style import FAMILY_COLOURS, FAMILY_LABELS, INK, MUTED, figure

SOURCE = "Furusho and Ikeda (2019), Table 1 and Figures 1 and 2"
DATA = "mnist"
FAMILIES = (*equations.FAMILIES, "highway")
GATE_BIAS = -2.0
AGREES = 1  # degrees: well under the differences between the families' maps


@dataclass(frozen=True)
class Setup:
    inputs: int
    width: int
    seeds: int = 10
    stride: int = 1
    """Of all pairs of inputs, one in so many is measured."""


QUICK = Setup(inputs=32, width=512)
FULL = PAPER = Setup(inputs=100, width=784, stride=10)


def run(harness: Harness, setup: Setup) -> Outcome:
    repeats = math.ceil(setup.width / harness.features)  # repeating the features keeps every angle
    inputs = harness.centred(setup.inputs).repeat(1, repeats)
    width = inputs.shape[1]

    def layer(family: str, seed: int = 0) -> nn.Module:
        options = {"in_features": width, "width": width, "num_classes": None, "seed": seed}
        if family == "highway":  # the first block of a highway network is plain
            network = harness.network(family, 2, gate_bias=GATE_BIAS, **options)
            return network.get_submodule("blocks.1").double()
        return harness.network(family, 1, **options).double()

    def predicted(family: str, vectors: Tensor) -> np.ndarray:
        return equations.angles_from_gram(skipscope.kernel(layer(family), vectors).numpy())

    def theory(family: str) -> dict[str, Any]:
        return {"before": before, "after": predicted(family, inputs)[:: setup.stride]}

    def networks(family: str, seed: int) -> dict[str, Any]:
        return {"after": angles(layer(family, seed)(inputs))[:: setup.stride]}

    before = angles(inputs)[:: setup.stride]
    exact = harness.sweep("Predicting", theory, family=FAMILIES)["after"]
    real = harness.sweep("Measuring", networks, family=FAMILIES, seed=range(setup.seeds))["after"]

    def matches(claim: str, index: int, expected: np.ndarray) -> Claim:
        error = np.degrees(abs(real[index].mean(0) - expected)).mean()
        return Claim(claim, f"Off by {error:.2f}° for the average pair", holds(error < AGREES))

    falls = np.degrees(before - real).mean(2)

    def softer(claim: str, gentle: int, harsh: int) -> Claim:
        measured = f"The angle falls by {falls[gentle].mean():.1f}°, against {falls[harsh].mean():.1f}°"
        return Claim(claim, measured, exceeds(falls[harsh], falls[gentle]))

    table_1 = [equations.table_1(family, before) for family in equations.FAMILIES]
    grid = np.linspace(0, np.pi, 91)
    maps = [equations.table_1(family, grid) for family in equations.FAMILIES]
    maps.append(predicted("highway", circle(grid, width))[: len(grid)])
    return Outcome(
        figure=draw(grid, maps, before, exact, real),
        claims=[
            *(
                matches(
                    f"Table 1 gives the first layer's map: {FAMILY_LABELS[family]}", index, table_1[index]
                )
                for index, family in enumerate(equations.FAMILIES)
            ),
            matches("skipscope's theory gives a highway layer's map", 3, exact[3]),
            softer("A skip connection keeps more of the angle than a plain layer", 1, 0),
            softer("BatchNorm keeps more still", 2, 1),
            softer("A highway layer with a negative gate bias keeps more than a plain one", 3, 0),
        ],
        method=(
            f"One layer of width {width} is measured in {setup.seeds} seeds, on {len(before):,} pairs of "
            f"{len(inputs)} inputs, which are centred and scaled to one length. The highway gate's bias is "
            f"{GATE_BIAS:g}. A formula holds if it is within {AGREES}° of the mean over seeds. Bands are one "
            "standard deviation over seeds."
        ),
    )


def angles(features: Tensor) -> np.ndarray:
    return equations.angles_from_gram((features @ features.T).detach().numpy())


def circle(grid: np.ndarray, width: int) -> Tensor:
    """One input, and then others at the angles of `grid` from it, all of mean 0 and variance 1."""
    phases = torch.arange(width).double() * 2 * math.pi / width
    return math.sqrt(2) * torch.cos(phases - torch.tensor([0, *grid])[:, None])


def draw(
    grid: np.ndarray, maps: list[np.ndarray], before: np.ndarray, exact: np.ndarray, real: np.ndarray
) -> Figure:
    plot, (left, right) = figure(1, 2, size=(10, 4.2))
    groups = np.array_split(before.argsort(), 16)

    def grouped(values: np.ndarray) -> np.ndarray:
        return np.degrees(np.stack([values[..., group].mean(-1) for group in groups], -1))

    for index, family in enumerate(FAMILIES):
        left.plot(np.degrees(grid), np.degrees(maps[index]), linewidth=2, **family_style(family))
        band(right, grouped(before), grouped(real[index] - before), color=FAMILY_COLOURS[family], marker="o")
        right.plot(grouped(before), grouped(exact[index] - before), "--", color=INK, linewidth=1)
    left.plot([0, 180], [0, 180], ":", color=MUTED, label="No change")
    left.set(title="The map at infinite width", xlabel="Angle before (°)", ylabel="Angle after (°)")
    left.set(xticks=range(0, 181, 30), yticks=range(0, 181, 30))
    right.set(
        title="Real layers, on pairs of real inputs", xlabel="Angle before (°)", ylabel="Change of angle (°)"
    )
    panel_legend(left)
    panel_legend(
        right, {"marker": "o", "label": "Measured"}, {"linestyle": "--", "linewidth": 1, "label": "Theory"}
    )
    return plot
