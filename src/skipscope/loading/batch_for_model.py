"""Loads a model for its data, draws a batch that fits it, and puts it on its device."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from skipscope._utils.devices import CPU, Device, accelerator_of, move, resolve_device
from skipscope._utils.files import expand_user
from skipscope._utils.progress import Progress, silent
from skipscope.capture import preserved, record, without_weights
from skipscope.capture.loaders import first_item
from skipscope.capture.state.whole_weights import is_offloaded
from skipscope.data import Data, sample_batch
from skipscope.data.sets import match_classes
from skipscope.data.tokens import is_mostly_numbers, is_text, may_hold_tokens
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL
from skipscope.errors import InputError, ModelError, error_text
from skipscope.loading.dataset import as_data, training_record
from skipscope.loading.detector_batch import sample_for_detector
from skipscope.loading.model import load_model, spec_of
from skipscope.loading.model_and_batch import ModelAndBatch
from skipscope.loading.token_batch import LENGTH, sample_tokens
from skipscope.models.building import Loaded
from skipscope.models.detectors import names_detector
from skipscope.models.shape_inference import Shape, is_detector
from skipscope.runs.manifest import Manifest
from skipscope.trials.training_setup import TrainingSetup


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
    device: Device = "auto",
    progress: Progress = silent,
) -> ModelAndBatch:
    """Load a model as `load_model` does, fitted to `data`, and sample a batch for it.

    Args:
        allocate: If false, large weights are never allocated, and only the theory works.
        data: Without it, the inputs are synthetic. For a detector, a path is a data set in COCO's format.
        training: The model's mode. By default it stays as it was loaded.
        for_trial: The default mode is training, and more of a detector's images are read.
        device: Where the model runs. One that is not allocated, or is offloaded, stays where it is.
    """
    if not allocate and name.lower().startswith("hf:"):
        options = {"pretrained": False, **(options or {})}

    def load(shape: Shape | None, classes: int | None = None) -> Loaded:
        progress("Loading the model", 0, 0)
        build = partial(
            load_model,
            name,
            weights=weights,
            options=options,
            input_shape=shape,
            num_classes=classes,
            seed=seed,
        )
        loaded = build() if allocate else _without_allocating(build)
        if training is not None or for_trial:
            loaded.model.train(training is not False)
        return loaded

    path = expand_user(data) if isinstance(data, str) else None
    coco = data if path and os.path.exists(path) and names_detector(spec_of(name)) else None
    pair = None
    if path and not coco and may_hold_tokens(path) and len(input_shape or (1,)) == 1:
        sample = partial(sample_tokens, weights=weights, size=batch_size, seed=seed, with_labels=allocate)
        pair = _with_tokens(name, load, sample, path, input_shape)
    if pair is None:
        source = None
        if data is not None and not coco:
            source = _read(data, training_record(name, weights), progress)
        has_classes = source and source.classes and (weights or not source.may_be_regression)
        classes = len(source.classes) if source and has_classes else None
        loaded = load(input_shape or (source.shape if source else None), classes)
        pair = _with_examples(name, loaded, coco or source, input_shape, batch_size, seed, for_trial)
    return _on_device(pair, device) if allocate else pair


def _read(data: str | Data, record: Manifest | Loaded | None, progress: Progress) -> Data:
    try:
        return as_data(data, None, progress, record, needs_labels=False)
    except InputError as error:
        if isinstance(data, str) and _is_prose(expand_user(data)):
            error.add_note(
                "It is read as a table, since the model does not start with an embedding of tokens."
            )
        raise


def _is_prose(path: Path) -> bool:
    return is_text(path) and may_hold_tokens(path) and not is_mostly_numbers(path)


def _with_tokens(
    name: str, load: Callable[[Shape], Loaded], sample: Callable[..., Any], path: Path, shape: Shape | None
) -> ModelAndBatch | None:
    """None unless the model takes tokens. Only it can tell whether the file holds those or a table."""
    try:
        loaded = load(shape or (LENGTH,))
    except ModelError:
        if path.suffix.lower() == ".bin" or _is_prose(path):
            raise
        return None  # it may need the data's classes to take its weights
    is_from_table = loaded.preprocessing and loaded.preprocessing.table
    if (
        not loaded.vocabulary
        or is_from_table
        or not (found := sample(loaded, path, length=shape and shape[0]))
    ):
        return None
    loader, notes = found
    inputs, labels = first_item(loader)
    return ModelAndBatch(name, loaded, inputs, labels, tuple(notes), loader, takes_labels=labels is not None)


def _with_examples(
    name: str,
    loaded: Loaded,
    source: str | Data | None,
    input_shape: Shape | None,
    batch_size: int,
    seed: int,
    for_trial: bool,
) -> ModelAndBatch:
    """`source` is a path only for a detector."""
    if is_detector(loaded.model):
        if for_trial and not loaded.model.training:
            raise InputError("A detector has no loss in eval mode. Leave out --eval to try an optimiser.")
        loaded, inputs, loader, notes = sample_for_detector(
            loaded, source, input_shape, batch_size, seed, FIRST_TRIAL if for_trial else 1
        )
        return ModelAndBatch(name, loaded, inputs, None, tuple(notes), loader)
    assert not isinstance(source, str)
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


def _on_device(pair: ModelAndBatch, choice: Device) -> ModelAndBatch:
    """With "auto", a model that does not run on the accelerator stays on the CPU."""
    model, device = pair.loaded.model, resolve_device(choice)
    if is_offloaded(model) or any(weight.is_meta for weight in model.parameters()):
        return pair
    if str(choice).lower() != "auto":
        move(model, device)
    elif device != CPU and not accelerator_of(model):
        try:
            with preserved(move(model, device)):
                record(model, TrainingSetup.of(model, **pair.arguments()).batch, varied=False)
        except ModelError as error:
            move(model, CPU)
            cause = error_text(error.__cause__ or error)
            return replace(
                pair, notes=(*pair.notes, f"The model runs on the CPU. On {device} it raised {cause}.")
            )
    return pair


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
