"""Photos, video and volumes, and targets for detection and segmentation."""

import json
import os
from functools import cache
from pathlib import Path

import torch

from benchmarks.stock.inputs.common import BATCH, maker, standardised

_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


@cache
def _photos(count, size):
    from benchmarks import architectures

    return architectures.photos(count, size)


@maker
def photos(size=64, count=BATCH):
    """Standardised with ImageNet's statistics."""
    return _photos(count, size).clone()


@maker
def pixels(size=64, count=BATCH, low=0.0):
    """Photos with values from `low` to 1."""
    return low + (1 - low) * (_photos(count, size) * _STD + _MEAN).clamp(0, 1)


@maker
def gray(size=64, count=BATCH):
    """Photos with one channel, from 0 to 1."""
    return pixels(size, count)().mean(1, keepdim=True)


@maker
def shifted(images):
    return images().roll((1, 2), (-2, -1))


def pan(images, frames, size):
    return torch.stack([images[..., step : step + size, step : step + size] for step in range(frames)], 2)


@maker
def clips(size=32, frames=4, count=BATCH, time_axis=2):
    """A camera that moves over each photo: (count, 3, frames, size, size), or with time on axis 1."""
    return pan(_photos(count, size + frames), frames, size).movedim(2, time_axis).contiguous()


@maker
def volumes(size=16, count=BATCH):
    """Standardised cubes with one channel."""
    return standardised(clips(size, size, count)().mean(1, keepdim=True), (1, 2, 3, 4))


@maker
def frame_pairs(size, count):
    """Two frames from −1 to 1, four pixels apart."""
    images = pixels(size + 4, count, low=-1.0)()
    return {"image1": images[..., :size, :size].clone(), "image2": images[..., 4:, 4:].clone()}


@cache
def _coco(size):
    """Square photos from 0 to 1, each with its corner boxes from 0 to 1 and its classes."""
    from PIL import Image
    from torchvision.transforms.functional import to_tensor

    root = Path(os.environ["SKIPSCOPE_DATA"]) / "coco-tiny"
    index = json.loads((root / "annotations" / "instances_train2017.json").read_text())
    samples = []
    for image in index["images"]:
        objects = [a for a in index["annotations"] if a["image_id"] == image["id"] and not a["iscrowd"]]
        if objects and len(samples) < BATCH:
            boxes = torch.tensor([a["bbox"] for a in objects])
            boxes /= torch.tensor([image["width"], image["height"]] * 2)
            boxes[:, 2:] += boxes[:, :2]
            photo = Image.open(root / "train2017" / image["file_name"]).convert("RGB").resize((size, size))
            samples.append((to_tensor(photo), boxes, torch.tensor([a["category_id"] for a in objects])))
    return samples


@maker
def detection(size=64):
    """COCO's images and targets, as torchvision's detectors take them."""
    targets = [{"boxes": boxes * size, "labels": labels.clone()} for _, boxes, labels in _coco(size)]
    return [image.clone() for image, _, _ in _coco(size)], targets


@maker
def set_prediction(size=64):
    """COCO's images and targets, as the detectors of transformers take them."""
    images = torch.stack([image for image, _, _ in _coco(size)])
    targets = [
        {
            "boxes": torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1),
            "class_labels": labels.clone(),
        }
        for _, boxes, labels in _coco(size)
    ]
    return {"pixel_values": (images - _MEAN) / _STD, "labels": targets}


@maker
def pixel_classes(size=64, number=5):
    """A class for each pixel of `photos`, by its brightness."""
    return (gray(size)()[:, 0] * number).long().clamp(max=number - 1)
