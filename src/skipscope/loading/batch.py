"""From the command line's words to a model and a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from skipscope.errors import InputError
from skipscope.progress import Progress, silent
from skipscope.report.results import Diagnosis, Profile

if TYPE_CHECKING:
    from torch import Tensor, nn

    from skipscope.data import Data
    from skipscope.models.building import Loaded

Analysis = TypeVar("Analysis", Diagnosis, Profile)


@dataclass(frozen=True)
class Subject:
    """A model, and the batch to analyse it on."""

    name: str
    loaded: "Loaded"
    inputs: Any
    labels: "Tensor | None"
    notes: tuple[str, ...]

    @classmethod
    def load(
        cls,
        name: str,
        *,
        weights: str | None = None,
        allocate: bool = True,
        options: dict[str, Any] | None = None,
        data: "str | Data | None" = None,
        batch_size: int = 32,
        input_shape: tuple[int, ...] | None = None,
        seed: int = 0,
        training: bool | None = None,
        progress: Progress = silent,
    ) -> "Subject":
        import torch

        from skipscope.data import sample_batch
        from skipscope.loading.dataset import as_data, training_record
        from skipscope.loading.model import load_model, means_detector
        from skipscope.models.probing import count_outputs, is_detector

        torch.manual_seed(seed)
        coco = data if isinstance(data, str) and Path(data).exists() and means_detector(name) else None
        source = None
        if data is not None and not coco:
            source = as_data(data, None, progress, training_record(name, weights), needs_labels=False)
        progress("Loading the model", 0, 0)
        if not allocate and name.startswith("hf:"):
            options = {"pretrained": False, **(options or {})}
        load = partial(
            load_model,
            name,
            weights=weights,
            options=options,
            input_shape=input_shape or (source.shape if source else None),
            num_classes=len(source.classes) if source and source.classes else None,
            seed=seed,
        )
        loaded = load() if allocate else _unallocated(load)
        if training is not None:
            loaded.model.train(training)
        if is_detector(loaded.model):
            from skipscope.loading import detectors

            loaded, inputs, notes = detectors.sample(
                loaded, coco or source, shape=input_shape, size=batch_size, seed=seed
            )
            return cls(name, loaded, inputs, None, (*notes, *loaded.notes))
        if source and source.table and source.classes and loaded.classes:
            source = _in_order_of(source, loaded.classes)
        # A shape that the user typed is kept, unless the model takes the same numbers in another layout.
        same_size = input_shape and math.prod(input_shape) == math.prod(loaded.input_shape or (0,))
        sample = sample_batch(
            source,
            shape=input_shape if input_shape and not same_size else loaded.input_shape,
            vocabulary=loaded.vocabulary,
            preprocessing=loaded.preprocessing,
            outputs=count_outputs(loaded.model, loaded.input_shape),
            size=batch_size,
            seed=seed,
        )
        return cls(name, loaded, sample.inputs, sample.labels, (*sample.notes, *loaded.notes))

    @property
    def model(self) -> "nn.Module":
        return self.loaded.model

    def fresh(self) -> "nn.Module":
        """The same network in the same mode, with its weights drawn again."""
        return self.loaded.factory().train(self.model.training)

    def label(self, result: Analysis) -> Analysis:
        """The result under the name that the user typed, with the notes on its model and batch first."""
        notes = (*self.notes, *result.notes)
        if isinstance(result, Profile):
            return replace(result, model=self.name, notes=notes)
        return replace(result, measured=replace(result.measured, model=self.name), notes=notes)

    def diagnose(self, *, seeds: int | None, memory: int | None, progress: Progress) -> Diagnosis:
        from skipscope.diagnosis import diagnose, seed_risk

        progress("Measuring", 0, 0)
        diagnosis = diagnose(
            self.model, self.inputs, labels=self.labels, progress=progress, **_budget(memory)
        )
        if seeds:
            risk = seed_risk(self.fresh, self.inputs, labels=self.labels, seeds=seeds, progress=progress)
            diagnosis = replace(diagnosis, seed_risk=risk)
        return self.label(diagnosis)

    def predict(self, *, memory: int | None, progress: Progress) -> Profile:
        from skipscope.theory import predict

        progress("Recording a pass", 0, 0)
        return self.label(
            predict(self.model, self.inputs, labels=self.labels, progress=progress, **_budget(memory))
        )


def _in_order_of(data: "Data", classes: tuple[str, ...]) -> "Data":
    """The table with labels that index a trained model's classes, or with none if it has other classes."""
    from skipscope.data.sets import match_classes

    try:
        return match_classes(data, classes)
    except InputError as error:
        notes = (*data.notes, f"Labels are left out. {error}")
        return replace(data, train=replace(data.train, labels=None), classes=(), notes=notes)  # type: ignore[arg-type]


def _unallocated(load: Callable[[], "Loaded"]) -> "Loaded":
    from skipscope.capture import without_weights

    loaded = []

    def build() -> "nn.Module":
        loaded.append(load())
        return loaded[0].model

    without_weights(build)
    return loaded[0]


def _budget(memory: int | None) -> dict[str, Any]:
    """The keyword for a memory budget, or none, so that the library's default holds."""
    return {} if memory is None else {"memory": memory}
