"""Compares architectures by how well their kernels classify from a few labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from math import sqrt
from statistics import fmean, stdev
from typing import Any

import torch
from matplotlib.figure import Figure
from rich.table import Table
from rich.text import Text
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from torch import Tensor

from skipscope._utils.progress import Progress, silent
from skipscope.data import Data, fit_preprocessing, prepare
from skipscope.data.preparing import take
from skipscope.data.preprocessing import Preprocessing
from skipscope.data.sets import require_labels
from skipscope.data.splits import Split
from skipscope.errors import InputError, SkipscopeError
from skipscope.kernels.estimators import KernelClassifier
from skipscope.kernels.tile_plan import MEMORY, require_choice
from skipscope.models.building import Loaded
from skipscope.report import style
from skipscope.report.format import printable

MOST_LABELS = 20_000  # the kernel of this many takes 3.2 GB
_HELD_OUT = 0.3  # of data without a test split: a large part, since few labels are trained on
BASELINES: dict[str, Callable[[], Any]] = {
    "logistic regression": lambda: LogisticRegression(max_iter=2000),
    "RBF SVM": lambda: SVC(C=10),
}


@dataclass(frozen=True, kw_only=True)
class MethodScore:
    """One method at one number of labels. Every method sees the same draws."""

    name: str
    labels_per_class: int
    accuracies: tuple[float, ...]

    @property
    def mean(self) -> float:
        return fmean(self.accuracies)

    @property
    def error(self) -> float | None:
        """The standard error of the mean, if there is more than one draw."""
        return stdev(self.accuracies) / sqrt(len(self.accuracies)) if len(self.accuracies) > 1 else None


@dataclass(frozen=True, kw_only=True)
class FewShot:
    data: str
    kind: str
    test_size: int
    scores: tuple[MethodScore, ...]

    def to_dict(self) -> dict[str, Any]:
        scores = [{**vars(score), "mean": score.mean, "error": score.error} for score in self.scores]
        return {"format": "skipscope-fewshot", "version": 1, **vars(self), "scores": scores}

    @property
    def caption(self) -> str:
        draws = len(self.scores[0].accuracies)
        summary = f"mean ± standard error of {draws} draws" if draws > 1 else "one draw"
        return f"Accuracy (%) on {self.test_size:,} test inputs: {summary}"

    def table(self) -> Table:
        table = Table(box=None, pad_edge=False)
        table.add_column("Labels per class", overflow="fold")
        methods = self._by_method()
        for score in next(iter(methods.values())):
            table.add_column(f"{score.labels_per_class:,}", justify="right")
        for name, scores in methods.items():
            errors = ("" if score.error is None else f" ± {100 * score.error:.1f}" for score in scores)
            cells = (f"{100 * score.mean:.1f}{error}" for score, error in zip(scores, errors, strict=True))
            table.add_row(Text(printable(name)), *cells)
        return table

    def plot(self) -> Figure:
        figure, axes = style.figure()
        lines, methods = [], self._by_method()
        for index, (name, scores) in enumerate(methods.items()):
            counts = [score.labels_per_class for score in scores]
            line_style = {"color": style.COLOURS[index % len(style.COLOURS)], "marker": "o"}
            if name in BASELINES:
                marker, dashes = (("s", "--"), ("^", ":"))[index % 2]
                line_style = {"color": style.MUTED, "marker": marker, "linestyle": dashes}
            # A small shift keeps the error bars from overlapping.
            shifted = [count * 1.012 ** (index - len(methods) / 2) for count in counts]
            means, errors = [100 * each.mean for each in scores], [100 * (each.error or 0) for each in scores]
            lines.append(axes.errorbar(shifted, means, errors, capsize=3, markersize=4, **line_style))
        axes.set(xlabel="Labels per class", ylabel="Accuracy (%)")
        style.log_ticks(axes, counts)
        axes.set_title(style.literal(f"{self.kind.upper()} kernels on {self.data}"))
        axes.legend(lines, map(style.literal, methods), frameon=False)
        return figure

    def _by_method(self) -> dict[str, list[MethodScore]]:
        return {name: list(scores) for name, scores in groupby(self.scores, key=lambda score: score.name)}


def compare_kernels(
    models: Mapping[str, Loaded],
    data: Data,
    *,
    labels_per_class: Sequence[int] = (10,),
    draws: int = 5,
    kind: str = "nngp",
    test_size: int = 1000,
    seed: int = 0,
    memory: int = MEMORY,
    device: str | None = None,
    progress: Progress = silent,
) -> FewShot:
    """Draws labelled sets, and scores each model's kernel and the baselines on one held-out set."""
    require_choice("kind", kind, ("nngp", "ntk"))
    counts = sorted(set(labels_per_class))
    classes = len(require_labels(data, data.train).unique())
    if not counts or min(draws, test_size) < 1 or classes < 2:
        raise InputError(
            "A comparison needs two classes, a draw, a test input and a number of labels. Add them."
        )
    if counts[-1] * classes > MOST_LABELS:
        raise InputError(
            f"{counts[-1]:,} labels for each of {classes:,} classes are more than {MOST_LABELS:,} in all. "
            "Ask for fewer, or use skipscope train."
        )
    data = data.with_validation(_HELD_OUT, seed=seed)
    assert data.test is not None
    subsets = {
        (count, draw): data.few_labels(count, seed=seed + draw).train
        for count, draw in product(counts, range(draws))
    }
    order = torch.randperm(len(data.test), generator=torch.Generator().manual_seed(seed))
    test = data.test.subset(order[:test_size])
    truth = require_labels(data, test).numpy()

    scores = []
    names = [*models, *BASELINES]
    for index, name in enumerate(names):
        loaded = models.get(name)
        tokens = loaded is not None and loaded.vocabulary is not None
        preprocessing = fit_preprocessing(data, loaded.input_shape if loaded else None, tokens=tokens)
        unseen, accuracies = _inputs(test, preprocessing, flat=not loaded), {}
        for done, (key, subset) in enumerate(subsets.items(), index * len(subsets)):
            progress(f"Scoring {name}", done, len(names) * len(subsets))
            method = (
                KernelClassifier(loaded.model, kind=kind, device=device, memory=memory)
                if loaded
                else BASELINES[name]()
            )
            try:
                seen = _inputs(subset, preprocessing, flat=not loaded)
                method.fit(seen, require_labels(data, subset).numpy())
                accuracies[key] = float((method.predict(unseen) == truth).mean())
            except SkipscopeError as error:
                raise type(error)(f"{name}: {error}") from error
        for count in counts:
            found = tuple(accuracies[count, draw] for draw in range(draws))
            scores.append(MethodScore(name=name, labels_per_class=count, accuracies=found))
    return FewShot(data=data.name, kind=kind, test_size=len(test), scores=tuple(scores))


def _inputs(split: Split, preprocessing: Preprocessing, flat: bool) -> Any:
    inputs: Tensor = prepare(take(split.fitted(preprocessing), torch.arange(len(split))), preprocessing)
    return (inputs.flatten(1) if flat else inputs).numpy()
