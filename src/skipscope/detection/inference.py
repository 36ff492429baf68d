"""Runs a detector over images, to score it or to show what it finds."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from skipscope._utils.devices import Device, resolve_device
from skipscope._utils.files import atomic, expand_user, write_text
from skipscope._utils.global_state import on_cpu
from skipscope._utils.progress import Progress, silent
from skipscope.data.coco.annotations import Coco, list_annotations, objects_in, read_coco
from skipscope.data.coco.masks import coco_tools
from skipscope.data.coco.scenes import Scene, sizes_of
from skipscope.data.folders import all_files, is_image, unread_notes
from skipscope.data.image_scan import range_notes, scan_images
from skipscope.detection.detector import Detector, load_detector
from skipscope.detection.drawing import draw_detections
from skipscope.detection.metrics import CocoResult, Scores, require_objects, score_detections
from skipscope.errors import InputError, ModelError, OutputError, first_few
from skipscope.loading.categories import count_labels, matched_categories, own_categories
from skipscope.loading.detector_batch import scaled_for
from skipscope.loading.model import ModelSource
from skipscope.models.building import Loaded
from skipscope.training.devices import on_device
from skipscope.training.result import Run, trained_model

RESULTS = "results.json"


@on_cpu()
def evaluate(
    model: ModelSource | Run,
    data: str | Path | Coco,
    *,
    weights: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    device: Device = "auto",
    progress: Progress = silent,
) -> Scores:
    """Score a detector's boxes, and its masks if both it and the data have them.

    Args:
        model: A name or run folder as for `load_model`, what that or `train` returns, or a torchvision R-CNN.
        data: A COCO JSON file, a data set's folder, or what `read_coco` returns.
        device: As for `skipscope.evaluate`.
    """
    coco_tools()
    resolve_device(device)  # before anything slow
    data = data if isinstance(data, Coco) else read_coco(data, progress=progress)
    require_objects(data)
    loaded = _load_trained(model, weights, options, progress)
    detector = _for_data(loaded, data)
    scenes = scaled_for(loaded, data.scenes)
    results = [result for _, found in _detections(detector, scenes, device, progress) for result in found]
    progress("Scoring", 0, 0)
    scores = score_detections(data, results, masks=detector.draws_masks and data.has_masks)
    unsuited = range_notes(loaded.preprocessing, data.scenes[0].pixel_range)
    return replace(scores, notes=(*data.notes, *unsuited, *loaded.notes, *_scoring_notes(detector, data)))


@on_cpu()
def predict(
    model: ModelSource | Run,
    images: str | Path | Sequence[str | Path] | Coco,
    *,
    out: str | Path | None = None,
    threshold: float = 0.5,
    weights: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    device: Device = "auto",
    progress: Progress = silent,
) -> list[CocoResult]:
    """Detect objects, as a list in COCO's results format with "file_name" and "category_name" added.

    Args:
        images: Image files or folders, which get ids from 1, or what `read_coco` returns.
        out: A folder for the list, as results.json, and for a labelled picture of each image.
        threshold: The lowest score that is drawn. The list has all that the model returns.
        device: As for `skipscope.evaluate`.
    """
    coco_tools()
    resolve_device(device)  # before anything slow
    if not 0 <= threshold <= 1:
        raise InputError(f"A threshold of {threshold} is no score. Choose one from 0 to 1.")
    scenes = images.scenes if isinstance(images, Coco) else _unannotated_scenes(images, progress)
    folder = None if out is None else expand_user(out)
    pictures = _picture_paths(scenes, folder) if folder else {}
    loaded = _load_trained(model, weights, options, progress)
    detector = (
        _for_data(loaded, images)
        if isinstance(images, Coco)
        else Detector(loaded.model, own_categories(loaded))
    )
    names = dict(detector.categories.values())
    results: list[CocoResult] = []
    for scene, found in _detections(detector, scaled_for(loaded, scenes), device, progress):
        named: list[CocoResult] = [
            r | {"file_name": str(scene.path), "category_name": names[r["category_id"]]} for r in found
        ]
        results += named
        if pictures:
            shown = [result for result in named if result["score"] >= threshold]
            with atomic(pictures[scene.id]) as scratch:
                draw_detections(scene.picture(), shown).save(scratch, quality=92)
    if folder:
        write_text(folder / RESULTS, json.dumps(results))
    return results


def _load_trained(
    model: ModelSource | Run,
    weights: str | Path | None,
    options: Mapping[str, Any] | None,
    progress: Progress,
) -> Loaded:
    progress("Loading the model", 0, 0)
    loaded = load_detector(trained_model(model), weights, options)
    if isinstance(model, str | Path) and ":" not in loaded.name and not loaded.pretrained:
        raise ModelError(
            f"The heads of {loaded.name} are untrained, so it would find nothing. Name the folder of "
            "a run of `detect train`, or add a detector's weights: --weights coco, or a file."
        )
    return loaded


def _for_data(loaded: Loaded, data: Coco) -> Detector:
    if categories := matched_categories(loaded, data.categories):
        return Detector(loaded.model, categories)
    own = (
        ", ".join(loaded.classes[:3]) + ", …"
        if loaded.classes
        else f"{count_labels(loaded.model)} unnamed labels"
    )
    theirs = ", ".join(list(data.categories.values())[:3])
    raise InputError(
        f"The model ({own}) knows none of the categories of {data.path.name} ({theirs}, …). "
        "Train it on this data, or rename the categories."
    )


def _detections(
    detector: Detector, scenes: Sequence[Scene], choice: Device, progress: Progress
) -> Iterator[tuple[Scene, list[CocoResult]]]:
    device = resolve_device(choice, detector.model)
    with on_device(detector.model, device):
        detector.model.eval()
        for done, scene in enumerate(scenes):
            progress("Detecting", done, len(scenes))
            yield scene, detector.detect(scene, device)


def _scoring_notes(detector: Detector, data: Coco) -> Iterator[str]:
    objects = list(objects_in(data))
    known = {id for id, _ in detector.categories.values()}
    if unknown := [data.categories[id] for id in sorted({each.category for _, each in objects} - known)]:
        yield f"A category that the model does not know scores 0: {first_few(unknown)}."
    if detector.draws_masks and not data.has_masks:
        yield f"{data.path.name} has no masks, so only boxes are scored."
    elif detector.draws_masks and (bare := [(scene, each) for scene, each in objects if not each.mask]):
        yield f"An object without a mask scores as missed among the masks: {list_annotations(bare)}."


def list_images(images: str | Path | Sequence[str | Path]) -> tuple[list[Path], list[str]]:
    """The files that are named and the images in the folders, with a note on the folders' other files."""
    paths, unread = [], []
    for given in [images] if isinstance(images, str | Path) else images:
        path = expand_user(given)
        files = all_files(path) if os.path.isdir(path) else [path]
        paths += [file for file in files if file == path or is_image(file)]
        unread += [file for file in files if file != path and not is_image(file)]
    return paths, unread_notes(unread)


def _unannotated_scenes(images: str | Path | Sequence[str | Path], progress: Progress) -> tuple[Scene, ...]:
    paths, notes = list_images(images)
    if not paths:
        advice = "Name image files, or a folder that has some."
        raise InputError(" ".join(["There are no images to look at.", *notes, advice]))
    sizes = {path: sizes_of(path)[0] for path in paths}
    pixel_range = scan_images(paths, progress).pixel_range
    return tuple(
        Scene(id=number, path=path, width=width, height=height, pixel_range=pixel_range)
        for number, (path, (width, height)) in enumerate(sizes.items(), start=1)
    )


def _picture_paths(scenes: Sequence[Scene], folder: Path) -> dict[int | str, Path]:
    """Each picture is named after its image, with a number in front where names repeat."""
    if folder.resolve() in {parent.resolve() for parent in {scene.path.parent for scene in scenes}}:
        raise OutputError(
            f"The pictures could replace the images in {folder}. Choose another folder for --out."
        )
    repeats = max(Counter(scene.path.stem.casefold() for scene in scenes).values()) > 1
    return {
        scene.id: folder / (f"{number}-{scene.path.stem}.jpg" if repeats else f"{scene.path.stem}.jpg")
        for number, scene in enumerate(scenes, start=1)
    }
