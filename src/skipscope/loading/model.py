"""Any MODEL, run folders included."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skipscope.errors import ModelError
from skipscope.files import expand_user
from skipscope.models import replace_head
from skipscope.models.building import Loaded, load
from skipscope.models.detector_weights import pixel_options
from skipscope.models.detectors import names_detector
from skipscope.models.probing import count_outputs
from skipscope.models.weights import load_weights
from skipscope.runs.allowlist import LIBRARIES, SAFE_OPTIONS, is_numeric, names_code, trusted
from skipscope.runs.integrity import verify_weights
from skipscope.runs.manifest import MANIFEST, WEIGHTS, Manifest, find_manifest, is_run, read_manifest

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
    weights = weights or (spec if is_run(spec) else None)
    loaded = _load(spec, weights, dict(options or {}), input_shape, num_classes, seed)
    return replace(loaded, notes=(*loaded.notes, *verify_weights(weights))) if weights else loaded


def _load(
    spec: str,
    weights: str | os.PathLike[str] | None,
    options: dict[str, Any],
    input_shape: tuple[int, ...] | None,
    num_classes: int | None,
    seed: int,
) -> Loaded:
    if is_run(spec):
        manifest = read_manifest(spec)
        loaded = rebuild(manifest, named_model(manifest, spec), options)
    elif weights and (stored := find_manifest(weights)):
        if names_detector(spec) and stored.outputs:  # a classifier's run, as the backbone
            options = pixel_options(stored.preprocessing) | options
            return load(spec, weights=weights_file(weights), options=options, seed=seed)
        loaded = rebuild(stored, spec, options)
    else:
        try:
            return load(
                spec,
                weights=weights and os.fspath(weights),
                options=options,
                input_shape=input_shape,
                num_classes=num_classes,
                seed=seed,
            )
        except ModelError as error:
            if ":" not in spec and os.path.isdir(spec):  # noqa: PTH112
                raise ModelError(
                    f"The folder {spec} has no {MANIFEST}, so it is not a run. {error}"
                ) from error
            raise
    assert weights
    load_weights(loaded.model, weights_file(weights))
    return loaded


def means_detector(spec: str) -> bool:
    """Whether MODEL is a built-in detector, or a run of one."""
    return names_detector(read_manifest(spec).model if is_run(spec) else spec)


def rebuild(manifest: Manifest, spec: str, options: dict[str, Any]) -> Loaded:
    """The run's network under `spec`, in eval mode, and as yet without the run's weights."""
    stored, notes = _stored_options(manifest, spec, options)
    options = stored | options
    bare = options | {"pretrained": False} if spec.startswith(LIBRARIES) else options
    shape, outputs = manifest.preprocessing.shape, manifest.outputs
    loaded = load(spec, options=bare, input_shape=shape, num_classes=outputs)

    def with_head(model: nn.Module) -> nn.Module:
        materialise(model, shape)
        if outputs and count_outputs(model, shape) not in (None, outputs):
            replace_head(model, outputs, input_shape=shape)
        return model

    return replace(
        loaded,
        model=with_head(loaded.model).eval(),
        options={
            name: value for name, value in loaded.options.items() if name in options or name not in bare
        },
        factory=lambda: with_head(loaded.factory()),
        input_shape=shape,
        preprocessing=manifest.preprocessing,
        classes=manifest.classes,
        class_ids=manifest.class_ids,
        pretrained=True,
        notes=(*loaded.notes, *notes),
    )


def _stored_options(manifest: Manifest, spec: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The run's options that may be passed to the model that the user named, and a note on the others."""
    if absolute(spec) != manifest.model and not (names_code(spec) and names_code(manifest.model or "")):
        return {}, []
    if trusted(manifest.model, manifest.options):
        return manifest.options, []
    safe = {
        name: value
        for name, value in manifest.options.items()
        if (is_numeric(value) if names_code(spec) else name in SAFE_OPTIONS)
    }
    unsafe = {name: value for name, value in manifest.options.items() if name not in safe | given}
    if not unsafe:
        return safe, []
    advice = "Give each one yourself, with -o NAME=VALUE or `options`, if you trust it."
    if names_code(spec):
        raise ModelError(f"The weights come from elsewhere, and would call {spec} with {unsafe}. {advice}")
    return safe, [f"The weights come from elsewhere, so their options {unsafe} were left out. {advice}"]


def named_model(manifest: Manifest, folder: str) -> str:
    if manifest.model is None:
        raise ModelError(
            f"The run {folder} trained a module passed from Python, so it cannot rebuild it. "
            f"Name the model, and pass the run as its weights: MODEL --weights {folder}"
        )
    if not trusted(manifest.model, manifest.options):
        raise ModelError(
            f"The run {folder} was trained elsewhere, and would run the code {manifest.model!r} with the "
            f"options {manifest.options}. If you trust that, name it as MODEL and add --weights {folder}"
        )
    return manifest.model


def weights_file(source: str | os.PathLike[str]) -> str:
    if not is_run(source):
        return os.fspath(source)
    path = expand_user(source) / WEIGHTS
    if not path.exists():
        raise ModelError(f"The run {source} has no {WEIGHTS}. Finish it with `skipscope train --resume`.")
    return str(path)


def absolute(spec: str) -> str:
    """The same MODEL from any working directory."""
    file, colon, factory = spec.rpartition(":")
    return f"{expand_user(file).resolve()}{colon}{factory}" if file.endswith(".py") else spec


def materialise(model: nn.Module, shape: tuple[int, ...]) -> None:
    """Give lazy modules their weights, from the global generator."""
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        training = model.training
        with torch.no_grad():
            model.eval()(torch.zeros(2, *shape))
        model.train(training)
