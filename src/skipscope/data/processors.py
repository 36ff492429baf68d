"""timm's transforms and transformers' image processors, rebuilt from a stored `Preprocessing`.

They only resize and crop here, so that images stay uint8 until a whole batch is standardised. The config may
come from someone else's run, so it can name only a processor of transformers' own, and pass it only numbers.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from skipscope.data.preprocessing import Preprocessing
from skipscope.errors import InputError, ModelError, import_library, wrap_user_errors

TYPE_KEY = "image_processor_type"
FLIP_KEY = "do_flip_channel_order"
COLOUR_STEPS = ("do_rescale", "do_normalize", "include_top", FLIP_KEY)
MAX_SETTING = 8192
"""The largest number in a config, which bounds the size of a resized image."""
MAX_ASPECT = 1000
"""The libraries enlarge a whole image before they crop it, so a longer strip would take gigabytes."""

Resize = Callable[[Image.Image], Image.Image]


def process(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The image as the model's library resizes and crops it."""
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise InputError(
            f"An image of {image.width}×{image.height} is over {MAX_ASPECT:,} times as long as it is wide, "
            "the limit for this model. Crop it first."
        )
    advice = "Restore its config, or upgrade timm and transformers."
    with wrap_user_errors("The model's image processor failed", advice):
        return _resizer(preprocessing)(image)


def flips_channels(preprocessing: Preprocessing) -> bool:
    """Whether the model takes blue first."""
    return bool(preprocessing.processor and preprocessing.processor.get(FLIP_KEY))


def storable_config(processor: Any) -> dict[str, Any]:
    """The part of an image processor's config that is kept with a run."""
    config = json.loads(processor.to_json_string())
    return {key: value for key, value in config.items() if key == TYPE_KEY or _is_numeric(value)}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, int | float) and abs(value) <= MAX_SETTING)


@lru_cache(maxsize=8)
def _resizer(preprocessing: Preprocessing) -> Resize:
    config = dict(preprocessing.processor or {})
    if TYPE_KEY in config:
        return _transformers_resizer(config.pop(TYPE_KEY), config)
    transform = import_library("timm").data.create_transform(
        preprocessing.shape,
        interpolation=preprocessing.interpolation,
        mean=preprocessing.mean,  # the colour of a border
        crop_pct=preprocessing.crop,
        crop_mode=config["crop_mode"],
        normalize=False,
    )
    return lambda image: _to_image(transform(image))


def _transformers_resizer(name: str, settings: dict[str, Any]) -> Resize:
    transformers = import_library("transformers")
    processor_class = (
        getattr(transformers, name, None) if re.fullmatch(r"\w+ImageProcessor(Fast|Pil)?", name) else None
    )
    if not (
        isinstance(processor_class, type) and issubclass(processor_class, transformers.BaseImageProcessor)
    ):
        raise ModelError(
            f"transformers has no image processor {name!r}, and no other code is run. Upgrade transformers."
        )
    if not _is_numeric(settings):
        raise ModelError(
            f"The stored config of {name} may hold only numbers up to {MAX_SETTING:,}. Restore the run."
        )
    processor = processor_class(**settings | {step: False for step in COLOUR_STEPS if step in settings})
    return lambda image: _to_image(processor(image, return_tensors="pt")["pixel_values"][0])


def _to_image(channels_first: Any) -> Image.Image:
    pixels = np.rint(np.asarray(channels_first, np.float32)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
