"""The range test and the short runs behind the advice on the learning rate."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from skipscope.report import style
from skipscope.report.axes import mark_off_scale, set_title
from skipscope.report.format import shortened
from skipscope.report.phrases import best_trial, final, rate_advice, trial_label
from skipscope.report.trial_plots import draw_losses
from skipscope.results.reports import LearningRate

BLUE = style.COLOURS[0]
_HEADROOM = 1.5
"""The range test's axis ends at so many times the first loss, so that its fall stays visible."""


def overview(result: LearningRate) -> Figure:
    plot, (left, right) = style.figure(1, 2, size=(12, 5))
    others = iter(style.COLOURS[1:] * len(result.trials))
    colours = [BLUE if each is best_trial(result) else next(others) for each in result.trials]
    _by_rate(left, result, colours)
    curves = [
        (trial_label(each), each, colour, 2.4 if colour == BLUE else 1.3)
        for each, colour in zip(result.trials, colours, strict=True)
    ]
    if curves:
        draw_losses(right, curves, "Loss in the short runs")
    for axes in (left, right):
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, fontsize=9, frameon=False)
    title = ": ".join(filter(None, [style.literal(shortened(result.model, 60)), rate_advice(result)]))
    plot.suptitle(title, color=style.INK, fontweight="bold")
    return plot


def _by_rate(axes: Axes, result: LearningRate, colours: list[str]) -> None:
    set_title(axes, "Loss against the learning rate", "Learning rate")
    if not result.range_test:
        return
    rates, losses = np.array(result.range_test).T
    top = losses[0] + (_HEADROOM - 1) * abs(losses[0])
    axes.plot(
        rates,
        np.where(losses <= top, losses, np.nan),
        "o-",
        color=style.MUTED,
        markersize=3,
        linewidth=1.2,
        label="range test, a step at each rate",
    )
    mark_off_scale(axes, rates, np.where(losses <= top, 0, np.inf), style.MUTED)
    for trial, colour in zip(result.trials, colours, strict=True):
        rate, loss = next(filter(None, trial.lr)), final(trial.losses)
        if loss <= top:
            axes.plot(rate, loss, "D", color=colour, markersize=8)
        else:
            mark_off_scale(axes, np.array([rate]), np.array([np.inf]), colour)
    axes.plot([], [], "D", color=style.INK, markersize=6, label="end of a short run")
    if result.lr and result.low and result.high:
        axes.axvspan(result.low, result.high, color=BLUE, alpha=0.12, linewidth=0, label="range that works")
        axes.axvline(result.lr, color=BLUE, linewidth=1.4, label=f"advised, {result.lr:g}")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:g}".replace("e-0", "e-")))
    axes.xaxis.set_minor_formatter(NullFormatter())
