"""The likeliest classes of image files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from skipscope._utils.devices import Device, resolve_device
from skipscope._utils.progress import Progress, silent
from skipscope.data import prepare
from skipscope.data.image_scan import range_notes, scan_images
from skipscope.data.images import read_image
from skipscope.data.preprocessing import IMAGENET, Preprocessing, unstandardised
from skipscope.errors import ModelError, wrap_user_errors
from skipscope.models.building import Loaded
from skipscope.training.devices import on_device
from skipscope.training.evaluation import model_notes
from skipscope.training.logits import LogitReader
from skipscope.training.model_and_data import require_classifier

BATCH_SIZE = 32


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    label: str
    index: int
    probability: float


def classify_images(
    loaded: Loaded,
    images: Sequence[Path],
    *,
    top: int = 5,
    device: Device = "auto",
    progress: Progress = silent,
) -> tuple[list[list[Candidate]], list[str]]:
    """For each image, the `top` classes from the likeliest down; and notes on the model and the images."""
    preprocessing, notes = choose_preprocessing(loaded, images, progress)
    names = loaded.classes or ()
    device, logits, results = resolve_device(device, loaded.model), LogitReader(len(names)), []
    with on_device(loaded.model, device), torch.no_grad():
        for start in range(0, len(images), BATCH_SIZE):
            pixels = torch.stack(
                [read_image(path, preprocessing) for path in images[start : start + BATCH_SIZE]]
            )
            with wrap_user_errors("The model cannot run on these images"):
                scores = logits(loaded.model.eval(), prepare(pixels, preprocessing).to(device))
            best = scores.softmax(1).topk(min(top, scores.shape[1]))
            for indices, probabilities in zip(best.indices.tolist(), best.values.tolist(), strict=True):
                results.append(
                    [
                        Candidate(label=names[i] if i < len(names) else f"output {i}", index=i, probability=p)
                        for i, p in zip(indices, probabilities, strict=True)
                    ]
                )
            progress("Classifying", len(results), len(images))
    return results, [*model_notes(loaded), *notes]


def choose_preprocessing(
    loaded: Loaded, images: Sequence[Path], progress: Progress = silent
) -> tuple[Preprocessing, list[str]]:
    """How to prepare these images for the model, with notes on what is assumed or left out."""
    require_classifier(loaded)
    chosen, found = loaded.preprocessing or _assumed_preprocessing(loaded), scan_images(images, progress)
    notes = [*found.notes, *range_notes(chosen, found.pixel_range)]
    if loaded.preprocessing is None:
        notes.append(
            f"The model does not say how to prepare images. Assumed: mean {chosen.mean}, std {chosen.std}."
        )
    return replace(chosen, pixel_range=chosen.pixel_range or found.pixel_range), notes


def _assumed_preprocessing(loaded: Loaded) -> Preprocessing:
    """ImageNet's statistics for colour images, and pixels from 0 to 1 for any other input."""
    shape = loaded.input_shape
    if shape is None or loaded.vocabulary:
        raise ModelError(f"{loaded.name} does not take images of any usual size. Name an image classifier.")
    if len(shape) == 3 and shape[0] == 3:
        return Preprocessing(shape=shape, mean=IMAGENET.mean, std=IMAGENET.std)
    return unstandardised(shape)
