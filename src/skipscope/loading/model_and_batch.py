"""A model with a batch that fits it, and the analyses that the commands run on the two."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.data import DataLoader

from skipscope.capture import preserved, record, without_weights
from skipscope.data import Data, sample_batch
from skipscope.data.sets import match_classes
from skipscope.diagnosis import diagnose, repair, seed_risk
from skipscope.diagnosis.training_setup import TrainingSetup
from skipscope.diagnosis.trial import FIRST_TRIAL
from skipscope.errors import InputError
from skipscope.files import expand_user
from skipscope.loading.dataset import as_data, training_record
from skipscope.loading.detector_batch import sample_for_detector
from skipscope.loading.flag_wording import for_command_line, repair_for_command_line
from skipscope.loading.model import load_model, spec_of
from skipscope.measurement.loss import implied_loss
from skipscope.models.building import Loaded
from skipscope.models.detectors import names_detector
from skipscope.models.shape_inference import Shape, is_detector
from skipscope.progress import Progress, silent
from skipscope.report import Diagnosis, Profile, Repair
from skipscope.theory.prediction import MEMORY, predict

Analysis = TypeVar("Analysis", Diagnosis, Profile)


@dataclass(frozen=True)
class ModelAndBatch:
    """Its results carry the name that the user typed, and the notes on the model and the batch."""

    name: str
    loaded: Loaded
    inputs: Any
    labels: Tensor | None
    notes: tuple[str, ...]
    loader: DataLoader[Any] | None = None
    """The batch and then further ones, unless the inputs or their targets are synthetic."""

    def diagnose(
        self, *, seeds: int | None, memory: int | None, progress: Progress, **trial: Any
    ) -> Diagnosis:
        """With `seeds`, the diagnosis also has the risk over that many initialisations.

        `trial` holds the keywords `optimizer`, `steps` and `clip`, or nothing.
        """
        progress("Measuring", 0, 0)
        model, factory = self.loaded.model, self.loaded.factory
        result = diagnose(model, **self._data(trial), **trial, memory=memory or MEMORY, progress=progress)
        if seeds:
            risk = seed_risk(
                lambda: factory().train(model.training),
                self.inputs,
                labels=self.labels,
                seeds=seeds,
                progress=progress,
            )
            result = replace(result, seed_risk=risk)
        return self._named(result)

    def predict(self, *, memory: int | None, progress: Progress) -> Profile:
        progress("Recording a forward pass", 0, 0)
        model = self.loaded.model
        return self._named(
            predict(model, self.inputs, labels=self.labels, memory=memory or MEMORY, progress=progress)
        )

    def repair(self, **keywords: Any) -> Repair:
        result = repair(self.loaded.model, **self._data(keywords), **keywords)
        return repair_for_command_line(result, self._named(result.before), self._named(result.after))

    def _data(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """The one batch or, for a trial of an optimiser, the loader."""
        if "optimizer" not in keywords:
            return {"inputs": self.inputs, "labels": self.labels}
        model, without = (
            self.loaded.model,
            "Leave out --optimizer, --lr and --steps to check the network alone.",
        )
        if self.loader is None:
            kind = "images and their boxes in COCO's format" if is_detector(model) else "labelled examples"
            raise InputError(f"A trial of the optimiser needs real data. Name {kind} with --data. {without}")
        batch = TrainingSetup.of(model, self.loader).batch
        with preserved(model):
            graph = record(model, batch)
        if not (graph.loss_values or implied_loss(graph, batch.labels)):
            cause = (
                "the data has no labels for it"
                if batch.labels is None
                else "the labels are not classes of its output"
            )
            reasons = [note for note in self.notes if note.startswith("Labels are left out")]
            raise InputError(
                " ".join(
                    [
                        f"A trial of the optimiser needs a loss, but the model returns none, and {cause}.",
                        *reasons,
                        "Name data with a class for each input, or pass your own loss to skipscope.diagnose "
                        "in Python.",
                        without,
                    ]
                )
            )
        return {"inputs": self.loader}

    def _named(self, result: Analysis) -> Analysis:
        notes = (*self.notes, *self.loaded.notes, *result.notes)
        if isinstance(result, Profile):
            return replace(result, model=self.name, notes=notes)
        return for_command_line(
            replace(result, measured=replace(result.measured, model=self.name), notes=notes)
        )


def load_with_batch(
    name: str,
    *,
    weights: str | None = None,
    allocate: bool = True,
    options: dict[str, Any] | None = None,
    data: str | Data | None = None,
    batch_size: int = 32,
    input_shape: Shape | None = None,
    seed: int = 0,
    training: bool | None = None,
    for_trial: bool = False,
    progress: Progress = silent,
) -> ModelAndBatch:
    """Load a model as `load_model` does, fitted to `data`, and sample a batch for it.

    Args:
        allocate: If false, large weights are never allocated, and only `predict` works.
        data: Without it, the inputs are synthetic. For a detector, a path is a data set in COCO's format.
        training: The model's mode. By default it stays as it was loaded.
        for_trial: The default mode is training, and more of a detector's images are read.
    """
    is_path = isinstance(data, str) and os.path.exists(expand_user(data))
    coco = data if is_path and names_detector(spec_of(name)) else None
    source = None
    if data is not None and not coco:
        source = as_data(data, None, progress, training_record(name, weights), needs_labels=False)
    progress("Loading the model", 0, 0)
    if not allocate and name.lower().startswith("hf:"):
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
    loaded = load() if allocate else _without_allocating(load)
    if training is not None or for_trial:
        loaded.model.train(training is not False)
    if is_detector(loaded.model):
        if for_trial and not loaded.model.training:
            raise InputError("A detector has no loss in eval mode. Leave out --eval to try an optimiser.")
        loaded, inputs, loader, notes = sample_for_detector(
            loaded, coco or source, input_shape, batch_size, seed, FIRST_TRIAL if for_trial else 1
        )
        return ModelAndBatch(name, loaded, inputs, None, tuple(notes), loader)
    if source and source.table and source.classes and loaded.classes:
        source = _in_order_of(source, loaded.classes)
    # A shape that the user typed is kept, unless the model takes the same numbers in another shape.
    same_size = input_shape and math.prod(input_shape) == math.prod(loaded.input_shape or (0,))
    sample = sample_batch(
        source,
        shape=input_shape if input_shape and not same_size else loaded.input_shape,
        vocabulary=loaded.vocabulary,
        preprocessing=loaded.preprocessing,
        outputs=loaded.inferred.outputs,
        size=batch_size,
        seed=seed,
    )
    return ModelAndBatch(name, loaded, sample.inputs, sample.labels, sample.notes, sample.loader)


def _in_order_of(data: Data, classes: tuple[str, ...]) -> Data:
    """The table with labels that index a trained model's classes, or with none if it has other classes."""
    try:
        return match_classes(data, classes)
    except InputError as error:
        notes = (*data.notes, f"Labels are left out. {error}")
        return replace(data, train=replace(data.train, labels=None), classes=(), notes=notes)  # type: ignore[arg-type]


def _without_allocating(load: Callable[[], Loaded]) -> Loaded:
    loaded = []

    def build() -> nn.Module:
        loaded.append(load())
        return loaded[0].model

    without_weights(build)
    return loaded[0]
