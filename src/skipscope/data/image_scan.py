"""What a whole set of image files holds: the range of its 16-bit pixels, and pages that are not read."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from skipscope._utils.progress import Progress, silent
from skipscope.data.deep_colour import MAX_UINT16, is_deep_colour
from skipscope.data.images import covering_range, extrema, has_high_depth, opened
from skipscope.data.preprocessing import PixelRange, Preprocessing
from skipscope.errors import InputError

PLAIN_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".bmp")
"""These have 8 bits and one picture, so they need not be opened."""
DARK_FRACTION = 1 / 32
"""Images that fill less of a range keep fewer than 8 of their 256 grey levels."""


@dataclass(frozen=True, slots=True)
class ImageScan:
    pixel_range: tuple[float, float] | None = None
    """The range that covers all the 16-bit and float images, if there are any."""
    notes: tuple[str, ...] = ()


def scan_images(paths: Sequence[Path], progress: Progress = silent) -> ImageScan:
    """Read the headers, and the pixels of 16-bit and float images."""
    paths = [path for path in paths if path.suffix.lower() not in PLAIN_SUFFIXES]
    low, high, multipage = math.inf, -math.inf, []
    modes, peaks = Counter[str](), dict[bool, float]()
    for done, path in enumerate(paths, start=1):
        with suppress(InputError), opened(path) as image:  # a damaged image is named when it is used
            if getattr(image, "is_animated", False):
                multipage.append(path)
            if has_high_depth(image) or is_deep_colour(image):
                modes[image.mode] += 1
                is_full = low <= high and _shared_range(low, high) == (0, MAX_UINT16)
                is_float = image.mode == "F"
                if is_float or image.mode == "I" or not (is_full and False in peaks):  # or no pixel matters
                    darkest, brightest = extrema(image)
                    low, high = min(low, darkest), max(high, brightest)
                    peaks[is_float] = max(peaks.get(is_float, 0), brightest)
        progress("Checking the images", done, len(paths))

    if len(peaks) > 1 and min(peaks.values()) < DARK_FRACTION * max(peaks.values()):
        raise InputError(
            f"The float images reach {peaks[True]:,.10g} and the integer ones {peaks[False]:,.10g}, so on "
            "one scale some would be black. Save all in the same units."
        )
    notes = []
    if multipage:
        notes.append(
            f"Only the first page or frame is read of files that have several: {len(multipage):,}, "
            f"such as {multipage[0]}."
        )
    pixel_range = _shared_range(low, high) if modes else None
    if pixel_range:
        notes.append(
            f"16-bit or float images: {modes.total():,}. They share one scale, from {_span(pixel_range)}, "
            "unless a run has stored its own."
        )
    return ImageScan(pixel_range, tuple(notes))


def _shared_range(darkest: float, brightest: float) -> tuple[float, float]:
    """Values that would fill little of their covering range, such as 290 to 294, are stretched instead."""
    low, high = covering_range(darkest, brightest)
    return (darkest, brightest) if 0 < brightest - darkest < DARK_FRACTION * (high - low) else (low, high)


def with_pixel_range(preprocessing: Preprocessing, found: PixelRange) -> Preprocessing:
    """For a new run on images in the range `found`. A range that the weights know is only widened."""
    known = preprocessing.pixel_range
    if isinstance(known, tuple):
        found = (min(known[0], found[0]), max(known[1], found[1])) if isinstance(found, tuple) else known
    return replace(preprocessing, pixel_range=found, colour_bits=16)


def range_notes(preprocessing: Preprocessing | None, found: PixelRange) -> tuple[str, ...]:
    """Says so if images in the range `found` do not suit the range of a run."""
    known = preprocessing.pixel_range if preprocessing else None
    if not (isinstance(known, tuple) and isinstance(found, tuple)):
        return ()
    trained = f"The run was trained on pixels from {_span(known)}"
    if found[0] < known[0] or found[1] > known[1]:
        return (f"{trained}. Values outside that are clipped.",)
    if found[1] - found[0] < DARK_FRACTION * (known[1] - known[0]):
        return (f"{trained}, so these images look almost black to it.",)
    return ()


def _span(pixel_range: tuple[float, float]) -> str:
    return "{:,.10g} to {:,.10g}".format(*pixel_range)
