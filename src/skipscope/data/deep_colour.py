"""Colour images with 16 bits a channel, of which Pillow keeps only the upper 8.

Its decoders give the lower 8 instead when they are told that the file has the other byte order.
"""

import re
import sys
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION

MAX_UINT16 = 2**16 - 1
GREY_WITH_ALPHA = "LA;16B"
OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class _Tile(NamedTuple):
    """An entry of an image's `tile`, which tells Pillow how to decode a part of the file."""

    codec_name: str
    extents: Any
    offset: int
    args: tuple[Any, ...]
    """The first is the layout of the file's pixels, such as RGB;16B."""


def is_deep_colour(image: Any) -> bool:
    """For an image that has been opened, and not yet loaded."""
    layouts = [str(tile.args[0]) for tile in _tiles(image)] if image.mode in ("RGB", "RGBA") else []
    return _has_deep_planes(image) or any(re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", each) for each in layouts)


def deep_pixels(image: Any) -> np.ndarray:
    """(H, W, 3) of uint16. Loads the image."""
    if _has_deep_planes(image):
        raise ValueError(
            "it stores its 16-bit channels as separate planes, and only interleaved ones are read"
        )
    image.tile = tiles = _tiles(image)
    second: Any
    with Image.open(image.filename, formats=[image.format]) as second:
        second.tile = [tile._replace(args=(_for_lower_bits(tile.args[0]), *tile.args[1:])) for tile in tiles]
        lower = np.asarray(second)[..., [1, 1, 1] if tiles[0].args[0] == GREY_WITH_ALPHA else [0, 1, 2]]
    return np.asarray(image)[..., :3].astype(np.uint16) << 8 | lower


def _for_lower_bits(layout: str) -> str:
    """Grey with alpha has no other order, but its four bytes can be read as four channels."""
    return "RGBA" if layout == GREY_WITH_ALPHA else layout[:-1] + OTHER_ORDER[layout[-1]]


def _tiles(image: Any) -> list[_Tile]:
    tiles = (
        _Tile(codec, extents, offset, args if isinstance(args, tuple) else (args,))
        for codec, extents, offset, args in image.tile
    )
    return [
        tile._replace(codec_name="raw", args=("RGB;16B",))
        if (tile.codec_name, tile.args) == ("ppm", ("RGB", MAX_UINT16))
        else tile
        for tile in tiles
    ]


def _has_deep_planes(image: Any) -> bool:
    tags = getattr(image, "tag_v2", {}) if image.mode in ("RGB", "RGBA") else {}
    return tags.get(PLANAR_CONFIGURATION) == 2 and 16 in tags.get(BITSPERSAMPLE, ())
