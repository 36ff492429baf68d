"""A small batch on which to analyse a detector."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from skipscope.data import Data, sample_batch
from skipscope.data.coco.annotations import Coco, read_coco
from skipscope.data.coco.scenes import Scene, with_range
from skipscope.data.coco.targets import Target, to_example
from skipscope.data.preprocessing import unstandardised
from skipscope.data.sampling import lazy_loader
from skipscope.errors import InputError
from skipscope.loading.categories import matched_categories
from skipscope.models.building import Loaded
from skipscope.models.shape_inference import DETECTOR_TRANSFORM

MAX_IMAGES, SIDE = 4, 224
"""The default batch is small, because a detector's activations take much memory."""


def sample_for_detector(
    loaded: Loaded, data: str | Data | None, shape: tuple[int, ...] | None, size: int, seed: int, batches: int
) -> tuple[Loaded, Any, DataLoader[Any] | None, list[str]]:
    """The model, set to keep its images small; its arguments in its present mode; a loader; and notes.

    `data` is the path of a data set in COCO's format, images without boxes, or None for synthetic inputs.
    Only the first of these has a loader, of at most so many `batches`.
    """
    if shape and (len(shape) != 3 or shape[0] != 3 or min(shape[1:]) < 32):
        raise InputError(f"A detector takes colour images, not {shape}. Give a shape such as 3x320x320.")
    model, size = loaded.model, min(size, MAX_IMAGES)
    own = max(_transform(model).min_size)
    side = min(shape[1:]) if shape else own if "min_size" in loaded.options else min(own, SIDE)
    shape = shape or (3, side, side)
    sides = side, max(*shape[1:], side * 5 // 3)

    def resized(detector: nn.Module) -> nn.Module:
        _transform(detector).min_size, _transform(detector).max_size = sides[:1], sides[1]
        return detector

    notes = [f"A detector is analysed on at most {MAX_IMAGES} images, here with a short side of {side}."]
    if isinstance(data, str):
        coco = read_coco(data, split="train", limit=size * batches)
        parts = [coco.scenes[start : start + size] for start in range(0, len(coco.scenes), size)]
        read = partial(_annotated, loaded, coco, sides)
        images, targets = read(parts[0])
        loader = lazy_loader(read, [part for part in parts if len(part) == len(images)])
    else:
        loader = None
        known = loaded.preprocessing or unstandardised(shape)
        pixels = unstandardised(shape, pixel_range=known.pixel_range, colour_bits=known.colour_bits)
        sample = sample_batch(data, shape=shape, preprocessing=pixels, size=size, seed=seed)
        images, targets = list(sample.inputs), [_synthetic_target(image) for image in sample.inputs]
        notes += sample.notes
        if model.training:
            notes.append("The losses are for a synthetic box in each image.")
    small = replace(loaded, model=resized(model), factory=lambda: resized(loaded.factory()))
    return small, (images, targets) if model.training else (images,), loader, notes


def _transform(model: nn.Module) -> Any:
    return next(part for part in model.modules() if type(part).__module__ == DETECTOR_TRANSFORM)


def _annotated(
    loaded: Loaded, data: Coco, sides: tuple[int, int], scenes: Sequence[Scene]
) -> tuple[list[Tensor], list[Target]]:
    """A category that the model has no label for gets the first."""
    known = {id: label for label, (id, _) in matched_categories(loaded, data.categories).items()}
    labels = {id: known.get(id, 1) for id in data.categories}
    with_masks = loaded.model.roi_heads.has_mask()  # type: ignore[union-attr, operator]
    pairs = [to_example(scene, labels, sides, with_masks=with_masks) for scene in scaled_for(loaded, scenes)]
    return [image for image, _ in pairs], [target for _, target in pairs]


def _synthetic_target(image: Tensor) -> Target:
    """One object, which fills the middle of the image."""
    height, width = image.shape[1:]
    left, top, right, bottom = width // 4, height // 4, 3 * width // 4, 3 * height // 4
    masks = torch.zeros(1, height, width, dtype=torch.uint8)
    masks[0, top:bottom, left:right] = 1
    boxes = torch.tensor([[left, top, right, bottom]], dtype=image.dtype)
    return {"boxes": boxes, "labels": torch.tensor([1]), "masks": masks}


def scaled_for(loaded: Loaded, scenes: Sequence[Scene]) -> tuple[Scene, ...]:
    """The scenes, with 16-bit images read as the model's run read them."""
    known = loaded.preprocessing
    return with_range(scenes, known.pixel_range, known.colour_bits) if known else tuple(scenes)
