"""Sets a detector and its data up for the training loop."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from skipscope._utils.files import expand_user
from skipscope._utils.progress import Progress, silent
from skipscope.data.coco.annotations import Coco, list_annotations, objects_in, read_coco
from skipscope.data.coco.masks import coco_tools
from skipscope.data.coco.paths import files_of
from skipscope.data.image_scan import with_pixel_range
from skipscope.data.preprocessing import Preprocessing, unstandardised
from skipscope.detection.detector import Detector, load_detector
from skipscope.detection.metrics import require_objects
from skipscope.detection.task import DetectionTask
from skipscope.errors import InputError, ModelError
from skipscope.loading.categories import matched_categories
from skipscope.loading.detector_batch import scaled_for
from skipscope.loading.model import ModelSource
from skipscope.models.building import Loaded
from skipscope.models.detectors import names_detector, replace_predictors
from skipscope.runs.recipe import Recipe, gather_settings, make_recipe
from skipscope.training.preparation import Job
from skipscope.training.result import Run
from skipscope.training.resuming import Resumed
from skipscope.training.trainer import Notify, run_training

DEFAULTS = {"epochs": 12, "batch_size": 2, "weight_decay": 0.05, "clip": 10.0, "flip": True}
LEARNING_RATES = {"adamw": 2e-4, "adam": 2e-4, "sgd": 5e-3, "muon": 1e-3}
FOR_CLASSIFIERS = (
    *("label_smoothing", "shift", "random_crop", "start_scale", "label", "labels_per_class"),
    *("validation", "repair", "head_only", "fit_head", "freeze_norms", "snapshots"),
)


def train(
    model: ModelSource,
    data: str | Path,
    *,
    out: str | Path | None = None,
    val: str | Path | None = None,
    images: str | Path | None = None,
    limit: int | None = None,
    weights: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    config: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
    notify: Notify | None = None,
    **settings: Any,
) -> Run:
    """Train a Faster R-CNN or Mask R-CNN. Arguments that are not listed are as for `skipscope.train`.

    Args:
        data: A COCO JSON file, or a data set's folder.
        val: Annotations to score on. By default the folder's "val" split, if it has one.
        images: The folder of the images, if it is not in a usual place near the annotations.
        limit: Use only this many images of each split, the first in its file.
        weights: "coco", a detector's weights or run, or a classifier's for the backbone.
    """
    coco_tools()
    asked = gather_settings(None, config, settings)
    for name in FOR_CLASSIFIERS:
        if name in asked and asked[name] != Recipe.model_fields[name].default:
            raise InputError(f"The setting {name} is for classifiers only. Leave it out.")
    keywords = dict(options or {})

    def prepare(asked: dict[str, Any], resumed: Resumed | None, progress: Progress) -> Job:
        splits = _read_splits(expand_user(data), val, images=images, limit=limit, progress=progress)
        progress("Loading the model", 0, 0)
        recipe = detector_recipe(asked)
        loaded = resumed.rebuild(model, keywords, splits[0].fingerprint()) if resumed else None
        loaded = loaded or _fitted(load_detector(model, weights, keywords, recipe.seed), splits[0])
        preprocessing = resumed.manifest.preprocessing if resumed else _preprocessing(loaded, splits)
        return _job(replace(loaded, preprocessing=preprocessing), recipe, *splits)

    return run_training(
        prepare,
        asked,
        out=out,
        resume=resume,
        overwrite=overwrite,
        progress=progress,
        notify=notify,
        model=model,
    )


def detector_recipe(asked: dict[str, Any]) -> Recipe:
    given = make_recipe(DEFAULTS | asked)
    derived = {"lr": LEARNING_RATES[given.optimizer], "validate_every": max(1, given.epochs // 4)}
    if given.optimizer == "adam":  # which would add the decay to the gradient
        derived["weight_decay"] = 0.0
    return make_recipe(DEFAULTS | derived | asked)


def _read_splits(source: Path, val: str | Path | None, **keywords: Any) -> list[Coco]:
    """The training data, and then the validation data if there is any."""
    data = read_coco(source, split="train", **keywords)
    require_objects(data)
    if val:
        require_objects(held_out := read_coco(val, **keywords))
        return [data, held_out]
    if source.is_dir() and set(files_of(source, "val")) - {data.path}:
        held_out = read_coco(source, split="val", **keywords)
        return [data, held_out] if any(objects_in(held_out)) else [data]
    return [data]


def _job(loaded: Loaded, recipe: Recipe, data: Coco, val: Coco | None = None) -> Job:
    def matched(split: Coco) -> tuple[Detector, Coco]:
        detector = Detector(loaded.model, matched_categories(loaded, split.categories))
        return detector, replace(split, scenes=scaled_for(loaded, split.scenes))

    detector, data = matched(data)
    task = DetectionTask(detector, data, matched(val) if val else None, recipe)
    notes = (*data.notes, *_mask_notes(detector, data), *(val.notes if val else ()))
    return Job(loaded, task, recipe, data.path.name, data.fingerprint(), notes)


def _preprocessing(loaded: Loaded, splits: list[Coco]) -> Preprocessing:
    """A detector resizes and standardises its own images, so only the range of 16-bit pixels matters."""
    side = max(loaded.model.transform.min_size)  # type: ignore
    known = loaded.preprocessing.pixel_range if loaded.preprocessing else None
    preprocessing = unstandardised((3, side, side), pixel_range=known)
    for part in splits:
        preprocessing = with_pixel_range(preprocessing, part.scenes[0].pixel_range)
    return preprocessing


def _fitted(loaded: Loaded, data: Coco) -> Loaded:
    """Keep trained last layers only if they know every category of the data by name."""
    matched = matched_categories(loaded, data.categories)
    if loaded.classes and len(matched) == len(data.categories):
        return loaded
    count = len(data.categories) + 1
    if loaded.name and not names_detector(loaded.name):
        if len(matched) + 1 != count or max(matched) >= count:
            raise ModelError(
                f"{data.path.name} needs a model with {count} labels: its categories and the background. "
                f"Build {loaded.name} with num_classes={count}."
            )
    else:
        replaced = f"Replaced the last layers with new ones for {count - 1} categories."
        notes = (replaced,) if loaded.pretrained or not loaded.name else ()
        replace_predictors(loaded.model, count)
        loaded = replace(loaded, options={**loaded.options, "num_classes": count}, notes=notes)
    return replace(
        loaded, classes=tuple(data.categories.values()), class_ids=tuple(map(str, data.categories))
    )


def _mask_notes(detector: Detector, data: Coco) -> list[str]:
    if not detector.draws_masks:
        return []
    if not data.has_masks:
        raise InputError(
            f"{data.path} has no masks for a Mask R-CNN to learn. Train a faster-rcnn model on it."
        )
    bare = [(scene, each) for scene, each in objects_in(data) if not each.mask]
    return [f"An object without a mask is not trained on: {list_annotations(bare)}."] if bare else []
