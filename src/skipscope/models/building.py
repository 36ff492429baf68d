"""Builds a named model, gives it its weights, and collects what is known about it."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from torch import nn

from skipscope._utils.files import expand_user
from skipscope._utils.global_state import fork_rng, on_callers_device
from skipscope.data.preprocessing import IMAGENET, Preprocessing
from skipscope.errors import MissingPackageError, ModelError, import_library, wrap_user_errors
from skipscope.models.architecture import SCRIPT_ERRORS, Architecture, Restored
from skipscope.models.detector_weights import COCO_LABELS, coco_classes, read_initial_weights
from skipscope.models.detectors import names_detector
from skipscope.models.hub import WeightsMetadata, read_weights_metadata
from skipscope.models.names import resolve, take_hub_options
from skipscope.models.registry import create_model
from skipscope.models.repository import Repository, locate
from skipscope.models.shape_inference import (
    InferredShapes,
    Shape,
    infer_shapes,
    input_shapes_for,
    last_head,
    replaceable_head,
    resize_head,
)
from skipscope.models.weights import StateDict, assign, has_fresh_statistics, read_weights, remap_keys

IMAGENET_CLASSES = 1000

Built = TypeVar("Built")


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """A model, in eval mode if it is pretrained. What is not known about it is None."""

    model: nn.Module = field(repr=False)
    name: str
    factory: Callable[[], nn.Module] = field(repr=False)
    """Builds the same architecture with fresh weights, from torch's global generator."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that were given, and those that fit the model to its data or weights."""
    input_shape: Shape | None = None
    vocabulary: int | None = None
    """The number of token ids, for a model that takes them."""
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = field(default=None, repr=False)
    class_ids: tuple[str, ...] | None = field(default=None, repr=False)
    """The WordNet ids of ImageNet's classes."""
    pretrained: bool = False
    notes: tuple[str, ...] = ()
    inferred: InferredShapes = field(default_factory=InferredShapes, repr=False)
    """Private. It describes the model as it was loaded, so it is made again for one that a user passes in."""
    source: object = field(default=None, repr=False)
    """Private. The user's code that has built it, in which a finding's line is looked for."""


def with_new_head(loaded: Loaded, outputs: int, seed: int = 0) -> Loaded:
    """Replace the head in place. The factory then builds models with such a head too."""
    path = replaceable_head(loaded.model, loaded.inferred)
    with fork_rng(seed):
        resize_head(loaded.model, path, outputs)
    return replace(
        loaded,
        factory=lambda: resize_head(loaded.factory(), path, outputs),
        inferred=replace(loaded.inferred, head=path, outputs=outputs),
    )


def build_model(
    spec: str,
    *,
    weights: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    input_shape: Shape | None = None,
    num_classes: int | None = None,
    seed: int = 0,
) -> Loaded:
    """Build the model that `spec` names.

    Args:
        spec: A built-in name, file.py:factory, package.module:factory, or torchvision:, timm: or hf:NAME.
        weights: A safetensors or PyTorch file, or hf:REPO.
        options: Keywords for the factory. With pretrained=False, a name that stands for weights drops them.
            For timm: and hf:, revision chooses the version of every file that is fetched.
        input_shape: The shape of one example of the data. With `num_classes`, it sizes the model's
            first and last layers, unless options or weights do, or the factory is the user's own.
    """
    if names_detector(spec):
        return _load_detector(spec, weights, dict(options or {}), seed)
    given = dict(options or {})
    hub_options = take_hub_options(spec, given)
    with fork_rng(seed):  # importing the user's code may initialise weights
        architecture = resolve(spec, hub_options)
    origin, notes = _choose_weights(spec, architecture, weights, given.get("pretrained"), hub_options)
    if architecture.weights or architecture.sizes:  # a user's factory may have this option too
        given.pop("pretrained", None)
    restore = architecture.restore if origin and not weights else None
    state = read_weights(origin) if origin and not restore else None
    metadata = read_weights_metadata(origin) if origin else WeightsMetadata()
    if origin and architecture.weights and not metadata.preprocessing:
        metadata = _with_default_preprocessing(metadata, architecture, named=not weights)

    def build(make: Callable[..., Built], keywords: Mapping[str, Any]) -> Built:
        with wrap_user_errors(f"Cannot build {spec}", catches=SCRIPT_ERRORS), on_callers_device():
            return make(**keywords)

    sizes = {} if restore else _sizes_of_data(input_shape, num_classes)
    if state and architecture.sizes:
        with fork_rng(seed):
            unsized = build(architecture.build, given)
        sizes = _sizes_of_weights(unsized, state, None if metadata.preprocessing else num_classes)
    resolved = {option: sizes[size] for size, option in architecture.sizes.items() if size in sizes} | given
    with fork_rng(seed):
        restored = build(restore, resolved) if restore else Restored(build(architecture.build, resolved))
    model = restored.model
    if state:
        with fork_rng(seed):
            state = build(partial(architecture.select, state), resolved) if architecture.select else state
            state = remap_keys(model, state)

    if not restored.keeps_classes:
        metadata = replace(metadata, classes=None)
    assumed = bool(state) and not metadata.preprocessing and sizes.get("num_classes") == IMAGENET_CLASSES
    if assumed and architecture.imagenet:
        metadata = _with_imagenet_preprocessing(metadata, architecture.imagenet, expand_user(weights or ""))
    shapes = _likely_shapes(architecture, resolved, input_shape)
    inferred = infer_shapes(
        model, [metadata.preprocessing.shape, *shapes] if metadata.preprocessing else shapes
    )
    loaded = Loaded(
        model=model,
        name=spec,
        factory=partial(build, architecture.build, resolved),
        options={**resolved, **(options or {})},
        input_shape=inferred.shape,
        vocabulary=inferred.vocabulary,
        notes=(*notes, *restored.notes, *metadata.notes, *inferred.notes),
        inferred=inferred,
        source=architecture.source,
    )
    imagenet = inferred.ran and inferred.outputs == IMAGENET_CLASSES and restored.keeps_classes
    if state and num_classes and not architecture.sizes and _has_tuned_head(state, inferred, num_classes):
        loaded, imagenet = with_new_head(loaded, num_classes), False
    if state is not None:
        with fork_rng(seed):
            assign(model, state, weights)
    if not origin or has_fresh_statistics(dict(model.named_buffers())):
        return loaded
    return _as_pretrained(loaded, metadata, imagenet=imagenet, assumed=assumed)


def _choose_weights(
    spec: str,
    architecture: Architecture,
    weights: str | os.PathLike[str] | None,
    pretrained: Any,
    hub_options: Mapping[str, Any],
) -> tuple[Repository | Path | None, list[str]]:
    """Where the weights come from, if anywhere, with notes. `pretrained` is None unless the user set it."""
    if pretrained and architecture.sizes and not (architecture.weights or architecture.untrained_note):
        raise ModelError(f"{spec} names no weights. Add --weights FILE or --weights hf:REPO.")
    if not weights and pretrained is not None and not pretrained:
        return None, []
    origin = locate(weights, hub_options) if weights else architecture.weights
    notes = [architecture.untrained_note] if architecture.untrained_note and not weights else []
    if "revision" in hub_options and not (isinstance(origin, Repository) and not origin.is_local):
        notes.append("The revision does not choose the weights, since they do not come from Hugging Face.")
    return origin, notes


def _load_detector(
    spec: str, weights: str | os.PathLike[str] | None, given: dict[str, Any], seed: int
) -> Loaded:
    """The weights may also be "coco", or a classifier's, which fill only the backbone."""
    initial = read_initial_weights(spec, weights) if weights else None
    options = (initial.options if initial else {}) | given
    model = create_model(spec, seed=seed, **options)
    loaded = Loaded(model=model, name=spec, factory=lambda: create_model(spec, **options), options=options)
    if initial:
        initial.load_into(model)
    if not (initial and initial.whole):
        return loaded
    loaded = replace(loaded, model=model.eval(), pretrained=True)
    if options["num_classes"] != COCO_LABELS:
        return loaded
    ids = tuple(map(str, range(1, COCO_LABELS)))
    note = f"The {COCO_LABELS} labels are taken to be COCO's category ids."
    return replace(loaded, classes=coco_classes(), class_ids=ids, notes=(note,))


def _with_default_preprocessing(
    metadata: WeightsMetadata, architecture: Architecture, *, named: bool
) -> WeightsMetadata:
    """For weights that come without preprocessing. `named` ones are those that MODEL stands for."""
    if architecture.preprocessing:  # timm's
        return WeightsMetadata(architecture.preprocessing, metadata.classes) if named else metadata
    own = read_weights_metadata(architecture.weights) if architecture.weights and not named else None
    if not (own and own.preprocessing):
        return metadata
    note = f"The weights come without preprocessing, so that of {architecture.weights} is used."
    return WeightsMetadata(own.preprocessing, metadata.classes, (note, *own.notes))


def _with_imagenet_preprocessing(
    metadata: WeightsMetadata, published: Callable[[Path], Preprocessing], file: Path
) -> WeightsMetadata:
    try:
        return replace(metadata, preprocessing=published(file))
    except MissingPackageError:
        note = f"ImageNet's usual crop is used, since only torchvision knows that of {file.name}."
        return replace(metadata, preprocessing=IMAGENET, notes=(*metadata.notes, note))


def _as_pretrained(loaded: Loaded, metadata: WeightsMetadata, *, imagenet: bool, assumed: bool) -> Loaded:
    loaded = replace(loaded, model=loaded.model.eval(), classes=metadata.classes, pretrained=True)
    if metadata.preprocessing is None:
        return loaded
    shape = loaded.input_shape or metadata.preprocessing.shape
    preprocessing = replace(metadata.preprocessing, shape=shape)
    if len(shape) == 3 and shape[0] == 1:  # timm can adapt colour weights to grey images
        preprocessing = replace(
            preprocessing, mean=(fmean(preprocessing.mean),), std=(fmean(preprocessing.std),)
        )
    loaded = replace(loaded, preprocessing=preprocessing)
    if not imagenet or (metadata.classes and not metadata.classes[0].startswith("tench")):
        return loaded
    notes, names, ids = list(loaded.notes), metadata.classes, None
    if assumed:
        notes.append(
            f"The {IMAGENET_CLASSES:,} outputs are taken to be ImageNet's classes, "
            "with its usual preprocessing."
        )
    try:
        names = names or tuple(
            import_library("torchvision").models.ResNet18_Weights.DEFAULT.meta["categories"]
        )
        ids = tuple(import_library("timm").data.ImageNetInfo().label_names())
    except MissingPackageError as error:
        if not names:
            notes.append(f"The classes are only numbered, since their names are not known. {error}")
    return replace(loaded, classes=names, class_ids=ids, notes=tuple(notes))


def _has_tuned_head(state: StateDict, inferred: InferredShapes, num_classes: int) -> bool:
    """Weights saved after fine-tuning have a head for the data, of which a user's factory knows nothing."""
    saved = state.get(f"{inferred.head}.weight")
    return (
        inferred.outputs not in (None, num_classes)
        and saved is not None
        and saved.shape[:1] == (num_classes,)
    )


def _sizes_of_data(shape: Shape | None, num_classes: int | None) -> dict[str, int]:
    sizes = {"num_classes": num_classes} if num_classes else {}
    if shape:
        sizes |= {"in_features": math.prod(shape), "in_channels": shape[0] if len(shape) == 3 else 1}
    return sizes


def _sizes_of_weights(unsized: nn.Module, state: StateDict, num_classes: int | None) -> dict[str, int]:
    """The sizes of the first and last layers in `state`. A head must suit the data, if there is any."""
    state = remap_keys(unsized, state)
    sizes: dict[str, int] = {}
    first = next((path for path, m in unsized.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)), None)
    if (weight := state.get(f"{first}.weight")) is not None and weight.ndim > 1:
        sizes |= {"in_features": weight.shape[1], "in_channels": weight.shape[1]}
    head = state.get(f"{last_head(unsized)}.weight")
    if (
        head is not None
        and head.ndim > 1
        and (len(head) == IMAGENET_CLASSES or num_classes in (None, len(head)))
    ):
        sizes["num_classes"] = len(head)
    elif num_classes:
        sizes["num_classes"] = num_classes
    return sizes


def _likely_shapes(architecture: Architecture, options: Mapping[str, Any], data: Shape | None) -> list[Shape]:
    """The shapes to try as the input: the data's own where it is of a sensible size, then the usual one."""
    usual = architecture.shape
    if usual is None:
        return input_shapes_for(data)
    if len(usual) == 1:
        return [(int(options.get("in_features", usual[0])),)]
    channels = int(options.get(architecture.sizes.get("in_channels", ""), usual[0]))
    shapes = [(channels, *usual[1:])]
    if data and len(data) > 1 and max(data[-2:]) <= 4 * usual[1]:
        too_small = min(data[-2:]) < usual[1] / 8  # the later stages would see a single pixel
        shapes.insert(0, (channels, 32, 32) if too_small else (channels, *data[-2:]))
    return shapes
