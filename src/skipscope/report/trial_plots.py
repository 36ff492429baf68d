"""A trial's loss beside a constant guess's, each layer's update, and how the angles moved."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from skipscope.report import style
from skipscope.report.axes import (
    MOST_MARKERS,
    decade_axis,
    degree_axis,
    depth_axis,
    mark_off_scale,
    set_title,
    whole_ticks,
)
from skipscope.report.curves import Network, tried
from skipscope.report.format import number, power_of_ten, shortened
from skipscope.report.phrases import trial_label
from skipscope.results.records import Trial
from skipscope.results.reports import Result

Coloured = Sequence[tuple[Network, str]]

LOSS = "Loss in the trial"
UPDATES = "Each layer's update, relative to its weights"
ANGLES = "Angle between inputs, before and after the trial"

_WIDE_RANGE = 5
"""A loss this many times the first one, or the constant guess's, makes the axis logarithmic."""
_HIGHEST = 1e3
"""The axis ends this far over the first loss, so that a run that diverges does not flatten the others."""


def draw(axes: Axes, title: str, result: Result, palette: Sequence[str]) -> None:
    """One of `PANELS`. `palette` has a colour for each of the result's networks."""
    PANELS[title](axes, [(network, palette[index]) for index, network in tried(result).items()])
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="best", fontsize=9, framealpha=0.85, edgecolor="none")


def _losses(axes: Axes, drawn: Coloured) -> None:
    taken = {colour for _, colour in drawn}
    spare = cycle([each for each in style.COLOURS[2:] if each not in taken] or [style.MUTED])
    curves = [
        (_name(each, drawn, trial_label(each.trials[0])), each.trials[0], colour, 2.4)
        for each, colour in drawn
    ]
    for network, _ in drawn:
        curves += [
            (_name(network, drawn, f"tried: {trial_label(each)}"), each, next(spare), 1.5)
            for each in network.trials[1:]
        ]
    draw_losses(axes, curves, LOSS)


def draw_losses(axes: Axes, curves: Sequence[tuple[str, Trial, str, float]], title: str) -> None:
    """Each curve is a label, a trial, a colour and a line width."""
    trials = [trial for _, trial, _, _ in curves]
    top = _loss_axis(axes, trials)
    for label, trial, colour, linewidth in curves:
        _loss_curve(axes, trial, label, colour, top, linewidth=linewidth)

    guesses = sorted({trial.constant_losses for trial in trials}, key=len, reverse=True)
    for index, guess in enumerate(guesses):
        if guess and not any(longer[: len(guess)] == guess for longer in guesses[:index]):
            label = "" if index else "constant guess"
            marker = "_" if len(guess) == 1 else ""
            axes.plot(
                np.arange(len(guess)) + 1,
                guess,
                "--",
                marker=marker,
                color=style.INK,
                linewidth=1.1,
                label=label,
            )
    if axes.get_yscale() == "linear":
        low, high = axes.get_ylim()
        lowest = min((loss for trial in trials for loss in trial.losses if math.isfinite(loss)), default=0)
        bottom = 0 if lowest >= 0 else low
        axes.set_ylim(bottom, high + 0.08 * (high - bottom))
    steps = max(len(trial.losses) for trial in trials)
    axes.set_xlim(0.5, steps + 0.5)
    set_title(axes, title, "Step")
    whole_ticks(axes)


def _loss_axis(axes: Axes, trials: Sequence[Trial]) -> float:
    """Choose the scale, and return the highest loss that has a place on it."""
    starts = [
        abs(each) for t in trials for each in (t.losses[0], *t.constant_losses[:1]) if math.isfinite(each)
    ]
    finite = [each for t in trials for each in (*t.losses, *t.constant_losses) if math.isfinite(each)]
    if starts and min(finite) > 0 and max(finite) > _WIDE_RANGE * min(starts):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda loss, _: power_of_ten(round(math.log10(loss)))))
        axes.yaxis.set_minor_formatter(NullFormatter())
        top = _HIGHEST * max(starts)
        shown = [each for each in finite if each <= top]
        axes.set_ylim(min(min(shown), min(starts) / 10) / 1.5, 3 * min(max(finite), top))
    return _HIGHEST * (max(starts, default=0) or 1)


def _loss_curve(axes: Axes, trial: Trial, label: str, colour: str, top: float, *, linewidth: float) -> None:
    losses, steps = np.array(trial.losses), np.arange(len(trial.losses)) + 1
    finite = np.isfinite(losses)
    off_scale = finite & (abs(losses) > top)
    if not finite[-1]:
        label += f": {number(losses[-1])} at step {len(losses)}"
        axes.plot(steps[-1], 0.96, "X", color=colour, markersize=8, transform=axes.get_xaxis_transform())
    elif off_scale.any():
        label += f": up to {number(max(losses[finite], key=abs))}"
    leaves_top = axes.get_yscale() == "log"  # whose limits are fixed, so that a line can run past them
    shown = np.where(finite & (leaves_top | ~off_scale), losses, np.nan)
    axes.plot(steps, shown, "o-", color=colour, linewidth=linewidth, markersize=1.6 * linewidth, label=label)
    mark_off_scale(axes, steps[off_scale], np.copysign(np.inf, losses[off_scale]), colour)


def _updates(axes: Axes, drawn: Coloured) -> None:
    for network, colour in drawn:
        with np.errstate(divide="ignore"):
            heights = np.log10(list(network.updates.values()))
        heights[np.isnan(heights)] = np.inf
        layers, label = np.arange(len(heights)), _name(network, drawn) or None
        size = 5 if len(layers) <= MOST_MARKERS else 2
        axes.plot(layers, heights, "o-", color=colour, linewidth=1.2, markersize=size, label=label)
        mark_off_scale(axes, layers, heights, colour)
    decade_axis(axes)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda power, _: _power_as_share(round(power))))
    names = {tuple(network.updates) for network, _ in drawn}
    set_title(axes, UPDATES, "Layer, by module name" if len(names) == 1 else "Layer")
    if not any(names):
        diverged = any(not math.isfinite(network.trials[0].losses[-1]) for network, _ in drawn)
        text = (
            "Not measured, because the loss stopped being finite." if diverged else "No weights were updated."
        )
        axes.text(0.5, 0.5, text, color=style.MUTED, ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    axes.set_xlim(-0.5, max(1, *map(len, names)) - 0.5)
    whole_ticks(axes, next(iter(names)) if len(names) == 1 else ())


def _power_as_share(power: int) -> str:
    return f"{power_of_ten(power + 2)}%" if power <= 0 else f"{power_of_ten(power)}×"


def _angles(axes: Axes, drawn: Coloured) -> None:
    alone, shown = len(drawn) == 1, []
    for network, colour in drawn:
        x, (before, after) = (
            network.depths[network.trial_ends],
            np.degrees(network.trial_angles[network.trial_ends]).T,
        )
        marker = "o" if len(x) <= MOST_MARKERS else ""
        axes.plot(
            x,
            before,
            ":",
            color=style.MUTED if alone else colour,
            marker=marker,
            markersize=3,
            label="before" if alone else None,
        )
        label = _name(network, drawn) or "after"
        if np.isnan(after).any():
            label += ", until it overflows" if np.isfinite(after).any() else ": not finite"
        axes.plot(x, after, color=colour, linewidth=2.2, alpha=0.85, marker=marker, markersize=4, label=label)
        shown += [*before, *after]
    if not alone:
        axes.plot([], [], ":", color=style.MUTED, label="at the first step")
    degree_axis(axes, np.array(shown) if alone else None)
    same_rows = len({tuple(network.positions) for network, _ in drawn}) == 1
    depth_axis(axes, ANGLES, [network for network, _ in (drawn[:1] if same_rows else drawn)])


def _name(network: Network, drawn: Coloured, what: str = "") -> str:
    """A curve's label, led by its network's where there are several."""
    name = style.literal(shortened(network.label, 32)) if len(drawn) > 1 else ""
    return ", ".join(filter(None, [name, shortened(what, 48)]))


PANELS: dict[str, Callable[[Axes, Coloured], None]] = {LOSS: _losses, UPDATES: _updates, ANGLES: _angles}
