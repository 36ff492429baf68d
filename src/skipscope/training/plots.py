"""Learning curves, the separation of classes, and confusion."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from skipscope.report.format import shortened
from skipscope.report.style import COLOURS, INK, figure, literal
from skipscope.results.records import Separation

MAX_PLOTTED_CLASSES = 25
MAX_MARKERS = 40


def curves_plot(history: Sequence[Mapping[str, float]]) -> Figure:
    """The loss, and each accuracy that the task reports, by epoch."""
    plot, (losses, scores) = figure(1, 2)
    held_out = dict.fromkeys(key for row in history for key in row if not key.startswith("train_"))
    metrics = [key for key in held_out if key not in ("epoch", "step", "seconds", "lr", "loss", "top5")]
    lines = [
        (losses, "train_loss", "training"),
        (losses, "loss", "held out"),
        (scores, "train_top1", "training"),
    ]
    lines += [(scores, key, "held out" if key == "top1" else key) for key in metrics]
    for axes, key, label in lines:
        if points := [(row["epoch"], row[key]) for row in history if key in row]:
            axes.plot(*zip(*points, strict=True), ".-" if len(points) <= MAX_MARKERS else "-", label=label)
    measures = "Accuracy" if "train_top1" in history[0] else "Held-out scores"
    for axes, title in ((losses, "Loss"), (scores, measures)):
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if axes.lines:
            axes.legend(frameon=False)
    losses.set_ylim(bottom=0)
    scores.yaxis.set_major_formatter(PercentFormatter(1))
    return plot


def separation_plot(angles: Sequence[Separation]) -> Figure:
    """Left, both angles at the first and last step. Right, their gap at every step."""
    layers = {name: i for i, name in enumerate(dict.fromkeys(row.layer for row in angles))}
    steps = {step: i for i, step in enumerate(sorted({row.step for row in angles}))}
    grid = np.full((2, len(steps), len(layers)), np.nan)
    for row in angles:
        grid[:, steps[row.step], layers[row.layer]] = np.degrees([row.between, row.within])

    plot, (profile, gaps) = figure(1, 2, size=(10, 4.2))
    for step in dict.fromkeys([max(steps), min(steps)]):
        style = {"marker": "."} if step == max(steps) else {"linestyle": "--", "alpha": 0.6}
        for values, kind, colour in zip(grid[:, steps[step]], ("between", "within"), COLOURS, strict=False):
            profile.plot(values, color=colour, label=f"{kind}, step {step:,}", **style)
    profile.set(title="Angles between and within classes", ylabel="Degrees", ylim=(0, None))
    profile.legend(frameon=False, fontsize=9)

    mesh = gaps.pcolormesh(
        range(len(layers)), list(steps), grid[0] - grid[1], cmap="viridis", rasterized=True
    )
    gaps.set(title="Gap: between minus within", ylabel="Step")
    gaps.grid(False)
    plot.colorbar(mesh, label="Degrees")
    for axes in (profile, gaps):
        _name_layers(axes, list(layers))
    return plot


def confusion_plot(labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str]) -> Figure:
    """Counts, shaded by their fraction of each true class. Of many classes, the most mistaken are shown."""
    present = np.union1d(labels, predictions)
    shown, title = present, "Confusion"
    if len(present) > MAX_PLOTTED_CLASSES:
        shown = _most_confused(labels, predictions)
        title = f"The {len(shown)} most confused of {len(classes):,} classes"
    positions = np.full(len(classes), len(shown))
    positions[shown] = range(len(shown))
    counts = np.zeros((len(shown) + 1,) * 2, int)
    np.add.at(counts, (positions[labels], positions[predictions]), 1)
    names = [literal(shortened(classes[index].split(",")[0], 20)) for index in shown]
    columns = names if shown is present else [*names, "(another)"]
    counts = counts[: len(names), : len(columns)]
    fractions = counts / counts.sum(1, keepdims=True).clip(1)

    side = 3.4 + 0.3 * len(names)
    plot, axes = figure(size=(side, side))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if fractions[row, column] > 0.55 else INK
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, columns)) > 3 else {}
    axes.set_xticks(range(len(columns)), columns, **slant)
    axes.set_yticks(range(len(names)), names)
    axes.set(title=title, xlabel="Predicted", ylabel="True")
    axes.grid(False)
    return plot


def _most_confused(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """The classes of the commonest mistakes, each beside the one that it is taken for."""
    pairs, counts = np.unique(np.stack([labels, predictions], 1), axis=0, return_counts=True)
    order = np.lexsort((-counts, pairs[:, 0] == pairs[:, 1]))
    return np.array(list(dict.fromkeys(pairs[order].ravel()))[: MAX_PLOTTED_CLASSES - 1])


def _name_layers(axes: Axes, names: list[str]) -> None:
    ticks = np.unique(np.linspace(0, len(names) - 1, 8).round().astype(int))
    labels = [literal(shortened(names[tick], 22)) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_xlabel("Layer, by module name")
