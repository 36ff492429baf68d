"""Curves over depth: measurement in a broad line, and prediction in a thin one over it."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from skipscope.report import style, trial_plots
from skipscope.report.axes import MOST_MARKERS, decade_axis, degree_axis, depth_axis, legend, mark_off_scale
from skipscope.report.curves import ANGLE, QUANTITIES, Network, Quantity, networks, tried
from skipscope.report.format import humanise, in_sentence, shortened
from skipscope.results.records import Layer
from skipscope.results.reports import Repair, Result

BLUE, RED = style.COLOURS[:2]
BAND, BAND_LABEL = "#E69F00", "90% of seeds at this width"
DASHES = {
    "exact": ("predicted", (0, (4, 2))),
    "approximate": ("predicted, approximate", (0, (5, 1.5, 1, 1.5))),
    "resumed": ("predicted, resumed from measurement", (0, (2, 2))),
    "unreliable": ("predicted, unreliable", (0, (1, 3))),
}
MOST_DOTS = 500  # more are drawn small and as a bitmap, to keep the file small

DETAILS = {
    "Angle by class and token": {
        "angle_between": "between classes",
        "angle_within": "within a class",
        "token_angle": "between tokens",
    },
    "Effective rank": {"effective_rank": "effective rank"},
    "Dead units, saturation and gates": {"dead": "dead", "saturated": "saturated", "gate": "gate open"},
}


def overview(result: Result) -> Figure:
    """The three quantities, one above the other, and beside them any trial."""
    drawn = networks(result)
    if tried(result):
        plot, grid = style.figure(3, 2, size=(14, 8.5), height_ratios=[3, 2, 2])
        panels = grid[:, 0]
        for axes, title in zip(grid[:, 1], trial_plots.PANELS, strict=True):
            trial_plots.draw(axes, title, result, colours(result))
    else:
        plot, panels = style.figure(3, size=(8, 8), sharex=True, height_ratios=[3, 2, 2])
    for axes, quantity in zip(panels, QUANTITIES, strict=True):
        draw(axes, quantity, drawn, colours(result))
        axes.label_outer()
    legend(panels[0], columns=6 if tried(result) else 3)
    subject = drawn[0].profile.model if len(drawn) == 1 or isinstance(result, Repair) else ""
    verdicts = " → ".join(humanise(each.verdict) for each in drawn if each.verdict) if subject else ""
    title = ": ".join(filter(None, [style.literal(shortened(subject, 60)), verdicts]))
    plot.suptitle(title, color=style.INK, fontweight="bold")
    return plot


def colours(result: Result) -> list[str]:
    """A colour for each network. Built-in dense networks get their family's, if no two then share one."""
    if isinstance(result, Repair) and result.changes:
        return [RED, BLUE]
    labels = [each.label for each in networks(result)]
    families = [re.sub(r"-\d+$", "", label).replace("mlp", "plain") for label in labels]
    if len(labels) > 1 and len(set(families) & set(style.FAMILY_COLOURS)) == len(labels):
        return [style.FAMILY_COLOURS[family] for family in families]
    return [colour for colour, _ in zip(cycle(style.COLOURS), labels, strict=False)]


def draw(axes: Axes, quantity: Quantity, drawn: Sequence[Network], palette: Sequence[str]) -> None:
    alone = len(drawn) == 1
    for network, colour in zip(drawn, palette, strict=True):
        if not network.profile.predicted:
            _measurement(axes, quantity, network, colour, alone)
        if quantity is ANGLE:
            _finite_width(axes, network, BAND if alone else colour, alone)
        _prediction(axes, quantity, network, style.INK if alone else style.darker(colour))
    if not alone and axes.collections:
        axes.fill_between([], [], color=style.GRID, label=BAND_LABEL)
    _legend_of_dashes(axes, drawn)
    if quantity is ANGLE:
        degree_axis(axes, drawn[0].values(ANGLE)[drawn[0].ends] if alone else None)
    else:
        decade_axis(axes)
    depth_axis(axes, quantity.title, drawn)
    if alone:
        _faults(axes, drawn[0], named=quantity is ANGLE)


def _measurement(axes: Axes, quantity: Quantity, network: Network, colour: str, alone: bool) -> None:
    depths, values = network.depths, network.values(quantity)
    x, y = depths[network.ends], values[network.ends]
    marker = "o" if len(x) <= MOST_MARKERS else ""
    if quantity is ANGLE and network.profile.input_angle is not None:
        x, y = np.r_[0, x], np.r_[math.degrees(network.profile.input_angle), y]
    label = "measured" if alone else style.literal(shortened(network.label, 32))
    axes.plot(x, y, color=colour, linewidth=2.6, alpha=0.75, marker=marker, markersize=5, label=label)
    others = np.setdiff1d(range(len(depths)), network.ends)
    if alone and others.size:
        size, many = 5 if len(others) < MOST_DOTS else 2, len(others) > MOST_DOTS
        dots: dict[str, Any] = {"color": style.FAINT, "markersize": size, "markeredgewidth": 0, "zorder": 1.5}
        axes.plot(depths[others], values[others], ".", label="other rows", rasterized=many, **dots)
    mark_off_scale(axes, x, y, colour)


def _along(network: Network, value: Callable[[Layer], float | None]) -> np.ndarray:
    """A predicted value at the end of each stage, or NaN."""
    rows = [network.predicted[i] for i in network.ends]
    return np.array([None if row is None else value(row) for row in rows], dtype=float)


def _prediction(axes: Axes, quantity: Quantity, network: Network, colour: str) -> None:
    x, y = network.depths[network.ends], _along(network, quantity.of)
    for reliability, (_, dashes) in DASHES.items():
        holds = np.array(
            [network.reliability_of(quantity, i) == reliability for i in network.ends], dtype=bool
        )
        if holds.any():
            joined = np.where(holds | np.r_[holds[1:], False], y, np.nan)
            marker = "." if len(x) <= MOST_MARKERS else ""
            axes.plot(x, joined, color=colour, linewidth=1.2, linestyle=dashes, marker=marker, zorder=3)


def _legend_of_dashes(axes: Axes, drawn: Sequence[Network]) -> None:
    present = {network.reliability[i] for network in drawn for i in network.ends}
    for reliability, (label, dashes) in DASHES.items():
        if reliability in present:
            axes.plot([], [], color=style.INK, linewidth=1.2, linestyle=dashes, label=label)


def _finite_width(axes: Axes, network: Network, colour: str, alone: bool) -> None:
    reliable = [i < network.end_of_theory for i in network.ends]
    x = np.where(reliable, network.depths[network.ends], np.nan)
    low = np.degrees(_along(network, lambda row: row.angle_low))
    high = np.degrees(_along(network, lambda row: row.angle_high))
    if not np.isfinite(x + low + high).any():
        return
    label = BAND_LABEL if alone else None
    axes.fill_between(x, low, high, color=colour, alpha=0.25 if alone else 0.12, linewidth=0, label=label)
    if alone:
        axes.plot(x, np.degrees(_along(network, lambda row: row.finite_angle)), color=colour, linewidth=1)


def _faults(axes: Axes, network: Network, *, named: bool) -> None:
    end = len(network.ends)
    if network.first_overflow is not None:
        start = network.depths[network.first_overflow]
        axes.axvspan(start, end, color=RED, alpha=0.1, linewidth=0)
    if network.first_fault is not None:
        finding = network.located_faults[0]
        label = style.literal(f"{humanise(finding.code)} at {shortened(in_sentence(finding.layer), 28)}")
        axes.axvline(
            network.depths[network.first_fault], color=RED, linewidth=1, label=label if named else None
        )


def panel(result: Result, quantity: Quantity) -> Figure:
    """One quantity, for the page: the angle at full width and with the legend, the others at half width."""
    plot, axes = style.figure(size=(11, 4) if quantity is ANGLE else (5.5, 3))
    draw(axes, quantity, networks(result), colours(result))
    if quantity is ANGLE:
        legend(axes, columns=5)
    return plot


def trial_panel(result: Result, title: str) -> Figure:
    """One of the trial's panels, for the page: the loss at full width, the others at half width."""
    plot, axes = style.figure(size=(11, 3.4) if title == trial_plots.LOSS else (5.5, 3))
    trial_plots.draw(axes, title, result, colours(result))
    return plot


def detail(network: Network, title: str) -> Figure | None:
    """One of `DETAILS`, or None where the rows hold nothing of it but zeros."""
    series = {}
    for field, label in DETAILS[title].items():
        values = np.array([getattr(layer, field) for layer in network.profile], dtype=float)
        if np.nansum(values) > 0:
            series[label] = np.degrees(values) if "angle" in field else values
    if not series:
        return None
    plot, axes = style.figure(size=(5.5, 3))
    fractions = "dead" in DETAILS[title]
    for label, values in series.items():
        if fractions:  # these belong to activations, which are mostly off the trunk
            axes.plot(network.depths, values, ".", markersize=5, label=label, rasterized=len(values) > 1000)
        else:
            axes.plot(network.depths[network.ends], values[network.ends], ".-", markersize=3, label=label)
    if fractions:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{fraction:.0%}"))
    elif "token_angle" in DETAILS[title]:
        degree_axis(axes)
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    depth_axis(axes, title, [network])
    if len(DETAILS[title]) > 1:
        legend(axes)
    return plot
