"""An image, and the objects in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from skipscope.data.coco.masks import Polygons, Rle
from skipscope.data.images import eight_bit, opened, scale_deep_colour
from skipscope.data.preprocessing import PixelRange


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Instance:
    """One annotation."""

    id: int | str
    category: int
    box: tuple[float, float, float, float]
    """Left, top, width and height, in pixels."""
    area: float
    crowd: bool
    mask: Polygons | Rle | None = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Scene:
    id: int | str
    path: Path
    width: int
    height: int
    instances: list[Instance] = field(default_factory=list, repr=False)
    pixel_range: PixelRange = field(default=None, repr=False)
    colour_bits: int = field(default=16, repr=False)

    def picture(self) -> Image.Image:
        """In colour, and upright unless the annotations give the size that it has as stored."""
        with opened(self.path) as stored:
            if self.colour_bits == 16:
                scale_deep_colour(stored, self.pixel_range)
            upright = ImageOps.exif_transpose(stored)
            image = upright if upright.size == (self.width, self.height) else stored
            return eight_bit(image, self.pixel_range).convert("RGB")

    def pixels(self) -> Tensor:
        """(3, height, width), from 0 to 1."""
        return torch.from_numpy(np.array(self.picture())).permute(2, 0, 1).contiguous().div(255)

    def corners(self, instance: Instance) -> tuple[float, float, float, float] | None:
        """Left, top, right and bottom of the box's part in the image, or None if that has no size."""
        x, y, width, height = instance.box
        left, top, right, bottom = (
            max(x, 0),
            max(y, 0),
            min(x + width, self.width),
            min(y + height, self.height),
        )
        return (left, top, right, bottom) if min(right - left, bottom - top) > 0.01 else None


def with_range(scenes: Sequence[Scene], pixel_range: PixelRange, colour_bits: int = 16) -> tuple[Scene, ...]:
    """The scenes, with their 16-bit images read by this range if there is one."""
    return tuple(
        replace(scene, pixel_range=pixel_range or scene.pixel_range, colour_bits=colour_bits)
        for scene in scenes
    )


def sizes_of(path: Path) -> tuple[tuple[int, int], tuple[int, int]]:
    """An image's width and height when upright, and as stored."""
    with opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size, image.size
