"""From MODEL, in any of its forms, to a `Loaded` whose shapes have been inferred once."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from skipscope._utils.files import expand_user
from skipscope.errors import InputError, ModelError
from skipscope.loading.allocation_limit import build_within_limit
from skipscope.models.building import Loaded, build_model, with_new_head
from skipscope.models.detector_weights import pixel_options
from skipscope.models.detectors import names_detector
from skipscope.models.names import names_library
from skipscope.models.shape_inference import Shape, infer_shapes, input_shapes_for, is_lazy, materialise
from skipscope.models.weights import StateDict, assign, read_weights
from skipscope.runs.allowlist import allowed_options, trusted
from skipscope.runs.integrity import verify_weights
from skipscope.runs.manifest import MANIFEST, WEIGHTS, Manifest, find_manifest, is_run, read_manifest
from skipscope.runs.tensor_files import CHECKSUM, read_metadata

ModelSource = str | Path | Loaded | nn.Module


def load_model(
    spec: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    input_shape: tuple[int, ...] | None = None,
    num_classes: int | None = None,
    seed: int = 0,
) -> Loaded:
    """Build a model, with the preprocessing and class names that belong to its weights.

    Args:
        spec: A built-in name, `file.py:factory`, `package.module:factory`, `torchvision:NAME`,
            `timm:NAME`, `hf:NAME` or a run folder.
        weights: A file, `hf:REPO` or a run folder.
        options: Keyword arguments for the model's factory.
        input_shape: The shape of one example, to which a model without weights is fitted.
        num_classes: The number of classes, to which a model without weights is fitted.
        seed: Seeds the initial weights.
    """
    spec = os.fspath(spec)
    name, given = str(spec_of(spec)), dict(options or {})
    weights = weights or (spec if is_run(spec) else None)
    manifest = read_manifest(spec) if is_run(spec) else find_manifest(weights)
    path = _weights_path(weights) if weights else None
    is_backbone = manifest and manifest.outputs and names_detector(name)  # a classifier's run, in a detector
    if manifest and path and not is_backbone:
        state = read_weights(path)
        loaded = rebuild(manifest, name, given, state, path)
        try:
            assign(loaded.model, state, path, has_checksum=CHECKSUM in read_metadata(path))
        except ModelError as error:
            for note in loaded.notes:  # options that were left out may be the cause
                error.add_note(note)
            raise
    else:
        given = pixel_options(manifest.preprocessing) | given if manifest else given
        try:
            loaded = build_model(
                name, weights=path, options=given, input_shape=input_shape, num_classes=num_classes, seed=seed
            )
        except ModelError as error:
            if ":" in name or not os.path.isdir(name):
                raise
            raise ModelError(f"The folder {name} has no {MANIFEST}, so it is not a run. {error}") from error
    return replace(loaded, notes=(*loaded.notes, *verify_weights(weights))) if weights else loaded


def as_loaded(
    model: ModelSource,
    weights: str | Path | None,
    options: Mapping[str, Any] | None,
    *,
    input_shape: Shape | None = None,
    num_classes: int | None = None,
    seed: int = 0,
) -> Loaded:
    """`load_model`, for a model that may already be built. A plain module gets the empty name."""
    if isinstance(model, str | Path):
        return load_model(
            model,
            weights=weights,
            options=options,
            input_shape=input_shape,
            num_classes=num_classes,
            seed=seed,
        )
    if weights or options:
        raise InputError("`weights` and `options` are for a model given by name. Pass them to load_model.")
    if isinstance(model, Loaded):  # its head may have been replaced since it was loaded
        own = model.preprocessing.shape if model.preprocessing else model.input_shape
        return replace(
            model, inferred=infer_shapes(model.model, filter(None, [own, *input_shapes_for(input_shape)]))
        )
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a model's name or a torch.nn.Module, got {type(model).__name__}.")
    inferred = infer_shapes(model, input_shapes_for(input_shape))
    return Loaded(
        model=model,
        name="",
        factory=lambda: model,
        input_shape=inferred.shape,
        vocabulary=inferred.vocabulary,
        inferred=inferred,
    )


def spec_of(model: ModelSource) -> str | None:
    """The name from which the model is built. A run that names untrusted code is refused."""
    if not isinstance(model, str | Path):
        return model.name if isinstance(model, Loaded) else None
    if not is_run(model):
        return str(model)
    manifest = read_manifest(model)
    if manifest.model is None:
        raise ModelError(
            f"The run {model} trained a module passed from Python, so it cannot rebuild it. "
            f"Name the model, and pass the run as its weights: MODEL --weights {model}"
        )
    if not trusted(manifest.model, manifest.options):
        raise ModelError(
            f"The run {model} was trained elsewhere, and would run the code {manifest.model!r} with the "
            f"options {manifest.options}. If you trust that, name it as MODEL and add --weights {model}"
        )
    return manifest.model


def materialised(loaded: Loaded, shape: Shape) -> Loaded:
    """The model with weights for its lazy modules, without which its shapes cannot be inferred."""
    if not is_lazy(loaded.model):
        return loaded
    return replace(
        loaded,
        factory=lambda: materialise(loaded.factory(), shape),
        inferred=infer_shapes(materialise(loaded.model, shape), [shape]),
    )


def rebuild(
    manifest: Manifest, spec: str, options: dict[str, Any], state: StateDict, source: object
) -> Loaded:
    """The run's network under `spec`, in eval mode, and as yet without the run's weights, `state`."""
    return build_within_limit(partial(_rebuild, manifest, spec, options), state, source)


def _rebuild(manifest: Manifest, spec: str, options: dict[str, Any]) -> Loaded:
    stored, notes = allowed_options(manifest, spec, options)
    options = stored | options
    bare = options | {"pretrained": False} if names_library(spec) else options
    shape, outputs = manifest.preprocessing.shape, manifest.outputs
    loaded = materialised(build_model(spec, options=bare, input_shape=shape, num_classes=outputs), shape)
    # A run of release 0.1.0 stores the size of the first tensor that its model returns, logits or not.
    unchanged = not manifest.id and loaded.inferred.first_shape == (outputs,)
    if outputs and loaded.inferred.outputs not in (None, outputs) and not unchanged:
        loaded = with_new_head(loaded, outputs)
    return replace(
        loaded,
        model=loaded.model.eval(),
        options={
            name: value for name, value in loaded.options.items() if name in options or name not in bare
        },
        input_shape=shape,
        preprocessing=manifest.preprocessing,
        classes=manifest.classes,
        class_ids=manifest.class_ids,
        pretrained=True,
        notes=(*loaded.notes, *notes),
    )


def _weights_path(source: str | os.PathLike[str]) -> str:
    if not is_run(source):
        return os.fspath(source)
    path = expand_user(source) / WEIGHTS
    if not path.exists():
        raise ModelError(f"The run {source} has no {WEIGHTS}. Finish it with `skipscope train --resume`.")
    return str(path)
