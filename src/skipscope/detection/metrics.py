"""Mean average precision from the COCO tools, and the top-5 localisation error."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from skipscope.data.coco.annotations import Coco, objects_in
from skipscope.data.coco.masks import coco_tools, to_rle
from skipscope.errors import InputError

CocoResult = dict[str, Any]
"""One detection in COCO's results format."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Fractions from 0 to 1. `map` is the mean over the overlaps 0.5 to 0.95, and `map50` is at 0.5."""

    box_map: float
    box_map50: float
    mask_map: float | None = None
    mask_map50: float | None = None
    top5_localisation_error: float
    images: int
    by_category: Mapping[str, Mapping[str, float]] = field(repr=False)
    """The same averages for each category that has objects."""
    notes: tuple[str, ...] = ()


def require_objects(data: Coco) -> None:
    if not any(objects_in(data)):
        raise InputError(f"The images of {data.path} have no objects, crowds aside. Give annotated images.")


def score_detections(data: Coco, results: Sequence[CocoResult], *, masks: bool) -> Scores:
    require_objects(data)
    means: dict[str, Any] = {}
    by_category: dict[str, dict[str, float]] = defaultdict(dict)
    names = list(data.categories.values())
    for kind in ("box", "mask") if masks else ("box",):
        precision = _precision(data, results, kind)
        present = np.flatnonzero(precision[0, 0] >= 0)
        for key, values in ((f"{kind}_map", precision), (f"{kind}_map50", precision[:1])):
            means[key] = float(values[..., present].mean())
            for position in present:
                twin = f" ({list(data.categories)[position]})" if names.count(names[position]) > 1 else ""
                by_category[names[position] + twin][key] = float(values[..., position].mean())
    return Scores(
        **means,
        top5_localisation_error=localisation_error(data, results),
        images=len(data.scenes),
        by_category=dict(by_category),
    )


def localisation_error(data: Coco, results: Sequence[CocoResult]) -> float:
    """The fraction of an image's categories that five predictions miss, averaged over images with objects.

    The predictions are the best box of each of the five best categories. One is right if it overlaps any
    object of its category by half. With one category in each image, this is ImageNet's measure.
    """
    predictions: dict[int | str, dict[int, list[float]]] = defaultdict(dict)
    for result in sorted(results, key=lambda result: -result["score"]):
        if len(best := predictions[result["image_id"]]) < 5:
            best.setdefault(result["category_id"], result["bbox"])

    def found(prediction: list[float] | None, boxes: list[Any]) -> bool:
        return prediction is not None and coco_tools().iou([prediction], boxes, [0] * len(boxes)).max() >= 0.5

    errors = []
    for scene in data.scenes:
        truth = defaultdict(list)
        for instance in scene.instances:
            if not instance.crowd:
                truth[instance.category].append(list(instance.box))
        if truth:
            errors.append(
                fmean(not found(predictions[scene.id].get(key), boxes) for key, boxes in truth.items())
            )
    return fmean(errors)


def _precision(data: Coco, results: Sequence[CocoResult], kind: str) -> np.ndarray:
    """[overlaps, recalls, categories] for objects of any size, or −1 where a category has none."""
    ids = sorted((scene.id for scene in data.scenes), key=lambda id: (isinstance(id, str), id))
    positions = {id: position for position, id in enumerate(ids)}
    images = [
        {"id": positions[scene.id], "width": scene.width, "height": scene.height} for scene in data.scenes
    ]
    truth = [
        {
            "image_id": positions[scene.id],
            "category_id": instance.category,
            "bbox": list(instance.box),
            "area": float(np.clip(instance.area, 0, 1e10)),
            "iscrowd": int(instance.crowd),
            "segmentation": to_rle(instance.mask, scene.height, scene.width) if kind == "mask" else None,
        }
        for scene in data.scenes
        for instance in scene.instances
    ]
    found = [r | {"image_id": positions[r["image_id"]], "area": r["bbox"][2] * r["bbox"][3]} for r in results]

    def indexed(annotations: list[dict[str, Any]]) -> Any:
        index = coco_tools("coco").COCO()
        index.dataset = {
            "images": images,
            "categories": [{"id": category} for category in data.categories],
            # The COCO tools take a match with id 0 for no match, and merge annotations that share an id.
            "annotations": [each | {"id": number} for number, each in enumerate(annotations, start=1)],
        }
        index.createIndex()
        return index

    with redirect_stdout(io.StringIO()):
        tool = coco_tools("cocoeval").COCOeval(
            indexed(truth), indexed(found), "bbox" if kind == "box" else "segm"
        )
        tool.params.areaRng, tool.params.maxDets = tool.params.areaRng[:1], [100]
        tool.evaluate()
        tool.accumulate()
    return tool.eval["precision"][..., 0, 0]
