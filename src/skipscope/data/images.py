"""One image file, read upright and with its contrast, at a model's size.

torchvision's transforms are not used, since they enlarge all of a long strip before they crop it, and their
random crops are not those that stored runs resume with.
"""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from skipscope.data.deep_colour import deep_pixels, is_deep_colour
from skipscope.data.preprocessing import PixelRange, Preprocessing
from skipscope.data.processors import process
from skipscope.errors import InputError

MAX_PIXELS = 150_000_000
MAX_RESIZED_RATIO = 16  # of a resized image to its crop; beyond this, only the crop is resized
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"}
)
HEIC_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[ImageFile.ImageFile]:
    """An image whose header is read and whose size is checked. Failures inside name the file."""
    too_large = InputError(f"{path} has more than {MAX_PIXELS:,} pixels, the limit. Scale it down first.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            Image.init()
            with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except InputError:
        raise
    except UnidentifiedImageError as error:
        with Path(path).open("rb") as file:
            heic = file.read(12).endswith(HEIC_SIGNATURES)
        kind = "in HEIC format, whatever its name" if heic else "damaged, or in an unknown format"
        raise InputError(
            f"Cannot read the image {path}: it is {kind}. Convert it to JPEG or PNG, or remove it."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read the image {path}: {cause}. Replace it under the same name, or remove it."
        ) from error


def read_image(
    path: str | os.PathLike[str], preprocessing: Preprocessing, *, augment: bool = False
) -> Tensor:
    """uint8 (C, H, W), resized and cropped; `augment` crops and flips at random instead."""
    shape = image_shape(preprocessing.shape)
    if shape is None:
        raise InputError(f"The model takes inputs of shape {preprocessing.shape}, which no image fills.")
    channels, height, width = shape
    with opened(path) as image:
        if augment or not preprocessing.processor:
            # JPEG decodes far faster at a fraction of its size; keep enough that resizing still smooths.
            image.draft(None, (4 * max(height, width),) * 2)
        if preprocessing.colour_bits == 16:
            scale_deep_colour(image, preprocessing.pixel_range)
        upright = eight_bit(ImageOps.exif_transpose(image), preprocessing.pixel_range)
        upright = upright.convert("L" if channels == 1 else "RGB")
    if not augment:
        return fit_image(upright, height, width, preprocessing)
    cropped = upright.resize((width, height), _filter(preprocessing), box=_random_box(*upright.size))
    return _to_tensor(ImageOps.mirror(cropped) if torch.rand(()) < 0.5 else cropped)


def fit_image(image: Image.Image, height: int, width: int, preprocessing: Preprocessing) -> Tensor:
    """uint8 (C, H, W). A processor's result is resized again only for a model of another size."""
    crop = preprocessing.crop
    if preprocessing.processor:
        image, crop = process(image, preprocessing).convert(image.mode), 1.0
    return _to_tensor(_centre_crop(image, height, width, crop, _filter(preprocessing)))


def _filter(preprocessing: Preprocessing) -> Image.Resampling:
    return Image.Resampling[preprocessing.interpolation.upper()]


def _to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()


def image_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """The grey or colour image that fills an input: itself, or a square one that is then flattened."""
    if len(shape) == 3:
        return (shape[0], shape[1], shape[2]) if shape[0] in (1, 3) else None
    for channels in (1, 3):
        side = math.isqrt(math.prod(shape) // channels)
        if channels * side**2 == math.prod(shape):
            return channels, side, side
    return None


def covering_size(size: tuple[int, int], target: tuple[int, int], crop: float) -> tuple[int, int]:
    """The smallest size of the same aspect that covers `target / crop`, rounded as torchvision does."""
    first, second = (math.floor(side / crop + 1e-6) for side in target)
    if first * size[1] >= second * size[0]:
        return first, int(first * size[1] / size[0])
    return int(second * size[0] / size[1]), second


def _centre_crop(
    image: Image.Image, height: int, width: int, crop: float, resample: Image.Resampling
) -> Image.Image:
    full_width, full_height = covering_size(image.size, (width, height), crop)
    left, top = round((full_width - width) / 2), round((full_height - height) / 2)
    if full_width * full_height > MAX_RESIZED_RATIO * width * height:
        scale = image.width / full_width, image.height / full_height
        box = (left * scale[0], top * scale[1], (left + width) * scale[0], (top + height) * scale[1])
        return image.resize((width, height), resample, box=box)
    return image.resize((full_width, full_height), resample).crop((left, top, left + width, top + height))


def _random_box(width: int, height: int) -> tuple[float, float, float, float]:
    """A region with 35% to 100% of the area, and an aspect within 3:4 to 4:3 where that fits."""
    fraction, stretch, across, down = torch.rand(4).tolist()
    area, aspect = width * height * (0.35 + 0.65 * fraction), (4 / 3) ** (2 * stretch - 1)
    box_width, box_height = min(width, math.sqrt(area * aspect)), min(height, math.sqrt(area / aspect))
    left, top = across * (width - box_width), down * (height - box_height)
    return left, top, min(width, left + box_width), min(height, top + box_height)


def has_high_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def extrema(image: Image.Image) -> tuple[float, float]:
    values = deep_pixels(image) if is_deep_colour(image) else _finite_values(image)
    return float(values.min()), float(values.max())


def covering_range(darkest: float, brightest: float) -> tuple[float, float]:
    """Sensors fill 10, 12 or 14 of the 16 bits, so the range is as many bits as the brightest pixel needs."""
    low = min(darkest, 0.0)
    return low, low + (2 ** math.ceil(math.log2(max(brightest - low, 1) + 1)) - 1)


def _finite_values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)


def _scaled(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    low, high = pixel_range if isinstance(pixel_range, tuple) else covering_range(values.min(), values.max())
    return np.rint((values - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)


def scale_deep_colour(image: Image.Image, pixel_range: PixelRange) -> None:
    """Load a 16-bit colour image with its pixels scaled as grey ones are. Other images stay as they are."""
    if is_deep_colour(image):
        colours = _scaled(deep_pixels(image).astype(np.float32), pixel_range)
        image.paste(Image.fromarray(np.dstack([colours, np.asarray(image)[..., 3:]])))


def eight_bit(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    """Scale 16-bit and float images, which Pillow would clip to white, and lay transparent ones on white."""
    if has_high_depth(image):
        return Image.fromarray(_scaled(_finite_values(image), pixel_range))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
