"""The angle between inputs against depth: the paper's rates, the exact theory and real networks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import skipscope
from skipscope.experiments import equations
from skipscope.experiments.drawing import band, panel_legend
from skipscope.experiments.equations import FAMILIES
from skipscope.experiments.harness import Harness
from skipscope.experiments.outcome import Claim, Outcome, comparison, exceeds, holds
from skipscope.report.style import FAMILY_COLOURS, FAMILY_LABELS, INK, MUTED, figure

SOURCE = "Furusho and Ikeda (2019), Table 2 and Figure 3"
DATA = "mnist"
EXPONENTIAL = 1.5  # halfway between the acceleration of a power law, 1, and that of an exponential, 2
AGREES = 3  # degrees: more than for one layer, since small errors add up over depth


@dataclass(frozen=True)
class Setup:
    widths: tuple[int, ...]
    depth: int
    theory_depth: int
    seeds: int = 10
    inputs: int = 64


QUICK = Setup(widths=(24, 128), depth=40, theory_depth=160, seeds=4, inputs=32)
FULL = Setup(widths=(32, 128, 512), depth=200, theory_depth=1000)
PAPER = Setup(widths=(32, 128, 784), depth=200, theory_depth=1000)


def run(harness: Harness, setup: Setup) -> Outcome:
    inputs = harness.centred(setup.inputs)  # in float64, since the ResNet doubles its variance in each block

    def theory(family: str) -> dict[str, Any]:
        factory = partial(harness.network, family, setup.theory_depth, width=1024, num_classes=None)
        return {"angle": by_block(skipscope.predict(factory, inputs.float()))}

    def networks(family: str, width: int, seed: int) -> dict[str, Any]:
        model = harness.network(family, setup.depth, width=width, num_classes=None, seed=seed).double()
        return {"angle": by_block(skipscope.measure(model, inputs))}

    exact = harness.sweep("Predicting", theory, family=FAMILIES)["angle"]
    grid: dict[str, Any] = {"family": FAMILIES, "width": setup.widths, "seed": range(setup.seeds)}
    real = harness.sweep("Measuring", networks, **grid)["angle"]
    start = equations.angles_from_gram((inputs @ inputs.T).numpy())
    depths = np.arange(1, setup.theory_depth + 1)
    table_1 = np.array([iterated(family, start, setup.theory_depth) for family in FAMILIES])
    table_2 = np.array([equations.table_2(family, start.mean(), depths) for family in FAMILIES])

    return Outcome(
        figure=draw(setup, *map(np.degrees, (exact, real, table_1, table_2))),
        claims=claims(setup, exact, real, table_1, table_2),
        method=(
            f"The mean angle between {len(inputs)} centred inputs of one length. Real networks have "
            f"{setup.depth} blocks, in {setup.seeds} seeds; their lines are geometric means, and their bands "
            "one standard deviation of the logarithm. The paper's networks are as wide as their input. It "
            "leaves the constant a of Table 2 open, and here it is the fraction of the angle that the first "
            "plain layer keeps."
        ),
    )


def by_block(profile: skipscope.Profile) -> list[float]:
    return list({row.block: row.angle for row in profile.layers if row.block}.values())


def iterated(family: str, angles: np.ndarray, depth: int) -> list[float]:
    means = []
    for layer in range(depth):
        angles = equations.table_1(family, angles, layer)
        means.append(angles.mean())
    return means


def claims(
    setup: Setup, exact: np.ndarray, real: np.ndarray, table_1: np.ndarray, table_2: np.ndarray
) -> list[Claim]:
    far, last = setup.theory_depth, setup.depth - 1
    quarter, half, end = exact[:, [far // 4 - 1, far // 2 - 1, far - 1]].T
    # With each doubling of the depth, an exponential falls twice as far as before, and a power as far.
    acceleration = np.log(half[0] / end[0]) / np.log(quarter[0] / half[0])
    further = np.log(exact[0, last] / real[0, 0, :, last].clip(1e-300)) / setup.depth
    widest = np.degrees(real[:, -1, :, last])
    plain, residual, normalised = widest
    printed = np.degrees(table_1[2, last])

    def bound(index: int, formula: str) -> Claim:
        least = (exact[index] / table_2[index]).min()
        claim = f"{FAMILY_LABELS[FAMILIES[index]]}: at least {formula} of the angle is left"
        return Claim(claim, f"Never under {least:.2f} times the bound", holds(least > 0.99))

    against = f"{{:.1f}}° against {{:.1f}}° at depth {setup.depth}, width {setup.widths[-1]}"

    return [
        Claim(
            "Plain, at infinite width: the angle falls exponentially",
            f"It falls as a power: at depth L = {far:,} it is {end[0] * far / (3 * np.pi):.2f} × 3π/L"
            if acceleration < EXPONENTIAL
            else f"The last doubling of the depth takes {acceleration:.1f} times as much as the one before",
            holds(acceleration >= EXPONENTIAL),
        ),
        Claim(
            f"Plain, at width {setup.widths[0]}: the angle falls exponentially",
            f"Its logarithm falls by a further {further.mean():.3f} a layer; 1/width is "
            f"{1 / setup.widths[0]:.3f}",
            exceeds(further, 0),
        ),
        bound(1, "((1 + a)/2)^L"),
        bound(2, "2/(L + 2)"),
        Claim(
            "Residual with BN: the angle follows Table 1",
            f"{normalised.mean():.1f}° at depth {setup.depth}, where the table gives {printed:.1f}° and the "
            f"exact theory {np.degrees(exact[2, last]):.1f}°",
            holds(abs(normalised.mean() - printed) < AGREES),
        ),
        comparison("Skip connections keep inputs further apart", residual, plain, against),
        comparison("BatchNorm keeps them further apart still", normalised, residual, against),
    ]


def draw(
    setup: Setup, exact: np.ndarray, real: np.ndarray, table_1: np.ndarray, table_2: np.ndarray
) -> Figure:
    plot, panels = figure(1, 3, size=(12, 4.4))
    depths, shades = np.arange(1, setup.theory_depth + 1), np.linspace(0.35, 1, len(setup.widths))
    for index, (axes, family) in enumerate(zip(panels, FAMILIES, strict=True)):
        for runs, width, shade in zip(real[index], setup.widths, shades, strict=True):
            line = {"color": FAMILY_COLOURS[family], "alpha": shade, "label": f"Width {width}"}
            band(axes, depths[: setup.depth], runs, geometric=True, **line)
        axes.plot(depths, exact[index], color=INK, linewidth=1.2, label="Exact theory")
        axes.plot(depths, table_1[index], "--", color=MUTED, linewidth=2, label="The paper's Table 1")
        axes.plot(depths, table_2[index], ":", color=MUTED, linewidth=2, label="The paper's Table 2")
        axes.set(title=FAMILY_LABELS[family], xscale="log", xlabel="Depth (blocks)", ylabel="Mean angle (°)")
        if family == "residual-bn":
            axes.set_ylim(0, 100)
        else:
            axes.set(yscale="log", ylim=(1e-3, 150))
            axes.yaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        corner = "center right" if family == "residual-bn" else "lower left"
        panel_legend(axes, loc=corner, bbox_to_anchor=(0, 0, 1, 0.6))
    return plot
