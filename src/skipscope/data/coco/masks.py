"""Masks in COCO's encodings: polygons, and run lengths as a list or a string."""

import warnings
from importlib import import_module
from typing import Any

import numpy as np

from skipscope.errors import InputError

Polygons = list[np.ndarray]
Rle = dict[str, Any]


def coco_tools(module: str = "mask") -> Any:
    try:
        return import_module(f"pycocotools.{module}")
    except ImportError as error:
        raise InputError(
            "Detection needs the package pycocotools. Run: pip install pycocotools (the detection extra)."
        ) from error


def validated(segmentation: Any, height: int, width: int) -> Polygons | Rle | None:
    """A segmentation that pycocotools, which trusts its input, can be given. None if it is empty.

    Raises:
        ValueError: With the fault.
    """
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return _validated_runs(segmentation, height, width)
    nested = isinstance(segmentation, list) and isinstance(segmentation[0], list)
    try:
        polygons = [
            np.array(points, float).reshape(-1, 2) for points in (segmentation if nested else [segmentation])
        ]
    except (TypeError, ValueError):
        raise ValueError("its polygons are not lists of x, y pairs") from None
    if not all((abs(points) <= 4 * max(height, width)).all() for points in polygons):
        raise ValueError("a polygon lies far outside the image")
    return [points.ravel() for points in polygons if len(points) >= 3] or None


def to_rle(mask: Polygons | Rle | None, height: int, width: int) -> Rle:
    tools = coco_tools()
    if isinstance(mask, list):
        return tools.merge(tools.frPyObjects([points.tolist() for points in mask], height, width))
    return tools.frPyObjects(mask or {"size": [height, width], "counts": [height * width]}, height, width)


def decode(rle: Rle) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its use of NumPy 1's copy
        return coco_tools().decode(rle)


def encode(pixels: np.ndarray) -> Rle:
    """Run lengths as a string, which JSON can hold."""
    rle = coco_tools().encode(np.asfortranarray(pixels, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def _validated_runs(rle: Rle, height: int, width: int) -> Rle:
    if rle.get("size") not in ([height, width], [str(height), str(width)]):
        raise ValueError(f"its mask has the size {rle.get('size')}, and its image {[height, width]}")
    counts = rle.get("counts")
    runs = _unpack(counts) if isinstance(counts, str) else counts
    whole = isinstance(runs, list) and all(isinstance(run, int) and run >= 0 for run in runs)
    if not whole or sum(runs or ()) != height * width:
        raise ValueError("the run lengths of its mask do not add up to the image")
    return {"size": [height, width], "counts": np.array(runs, np.uint32)}


def _unpack(text: str) -> list[int]:
    """Each run is a signed number in groups of five bits; from the fourth on, less the run before last."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        group = ord(character) - 48
        value, shift = value | (group & 31) << shift, shift + 5
        if not group & 32 or shift > 35:
            value -= (1 << shift) if group & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
