"""What an experiment works with: its data, and measurements that survive an interruption."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import skipscope
from skipscope._utils.files import write_text
from skipscope._utils.progress import Progress
from skipscope.data import Data, fit_preprocessing, sample_batch
from skipscope.data.preprocessing import Preprocessing
from skipscope.errors import InputError

Examples = tuple[Tensor, Tensor]
Measured = dict[str, np.ndarray]

MOST_FEATURES = 4096
"""Larger images are shrunk to MNIST's size for the dense networks, and wider tables are refused."""


@dataclass(frozen=True)
class Harness:
    data: Data
    folder: Path
    """Holds the finished steps of one experiment, at one size, on one data set."""
    progress: Progress
    device: str = "auto"
    """Where networks are trained."""
    measurements: dict[str, Any] = field(default_factory=dict)
    """By the name of each sweep's step. Those that are given at the start are not made again."""

    def sweep(self, task: str, step: Callable[..., Mapping[str, Any]], **axes: Sequence[Any]) -> Measured:
        """Call `step` with each combination of the axes' values, unless an earlier run already has.

        `step` returns numbers, or lists of them, by name. Each name gets an array over the axes.
        """
        if given := self.measurements.get(step.__name__):
            return {name: np.array(values) for name, values in given.items() if name != "axes"}
        points = list(product(*axes.values()))
        results = []
        for done, point in enumerate(points):
            self.progress(task, done, len(points))
            file = self.folder / f"{'_'.join([step.__name__, *map(str, point)])}.json"
            if not file.exists():
                result = step(**dict(zip(axes, point, strict=True)))
                write_text(file, json.dumps(result, default=lambda array: array.tolist()))
            results.append(_read_step(file))
        shape = [len(values) for values in axes.values()]
        measured = {
            name: np.array([result[name] for result in results]).reshape(*shape, *np.shape(first))
            for name, first in results[0].items()
        }
        self.measurements[step.__name__] = {"axes": {name: list(axes[name]) for name in axes}, **measured}
        return measured

    def examples(self, count: int, *, held_out: bool = False) -> Examples:
        """At most `count` flat, standardised inputs, spread over the classes, and their labels."""
        data = replace(self.split, train=self.split.test) if held_out and self.split.test else self.split
        return self._sample(data, min(count, len(data.train)))

    def few_labels(self, per_class: int, *, seed: int) -> Examples:
        few = self.split.few_labels(per_class, seed=seed)
        return self._sample(few, len(few.train))

    def centred(self, count: int) -> Tensor:
        """Inputs as the paper's analysis assumes them: with a mean of zero, and of equal length."""
        size = min(count, len(self.data.train))
        sample = sample_batch(self.data, preprocessing=self._preprocessing, size=size)
        inputs = sample.inputs.flatten(1).double()
        inputs = inputs - inputs.mean(0)
        return nn.functional.normalize(inputs) * math.sqrt(self.features)

    def network(self, family: str, depth: int, **options: Any) -> nn.Module:
        """A built-in dense network that fits the data."""
        fitted = {"in_features": self.features, "num_classes": len(self.data.classes)}
        return skipscope.create_model(f"{family.replace('plain', 'mlp')}-{depth}", **fitted | options)

    def classifier(self, family: str, depth: int, **options: Any) -> nn.Module:
        """A `network` whose head reads features of a usual scale.

        The paper's ResNet doubles its variance in each block. A constant undoes that, and changes no angle.
        """
        model = self.network(family, depth, **options)
        if family == "residual":
            model.head = nn.Sequential(_Scale(2 ** (-depth / 2)), model.get_submodule("head"))
        return model

    @cached_property
    def split(self) -> Data:
        """The data with a test split, for the experiments that train. The others need no labels."""
        return self.data.with_validation(0.2)

    @property
    def features(self) -> int:
        return math.prod(self._preprocessing.shape)

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        shape = self.data.shape
        if math.prod(shape) > MOST_FEATURES:
            if len(shape) != 3:
                raise InputError(
                    f"An example of {self.data.name} has {math.prod(shape):,} features, and the experiments "
                    f"take images or at most {MOST_FEATURES:,}. Choose other data."
                )
            shape = (1, 28, 28)
        return fit_preprocessing(self.data, shape)

    def _sample(self, data: Data, size: int) -> Examples:
        sample = sample_batch(data, preprocessing=self._preprocessing, size=size)
        assert sample.labels is not None
        return sample.inputs.flatten(1), sample.labels


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, features: Tensor) -> Tensor:
        return self.factor * features


def _read_step(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the finished step {file}: {error}. Delete it to redo it.") from error
