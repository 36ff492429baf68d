"""Sets a detector and its data up for the training loop."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skipscope.coco.annotations import Coco, naming, read_coco
from skipscope.coco.masks import coco_tools
from skipscope.coco.paths import files_of
from skipscope.coco.scenes import with_range
from skipscope.data.image_scan import with_pixel_range
from skipscope.detection.detector import Detector, load
from skipscope.detection.metrics import has_objects, require_objects
from skipscope.detection.task import Detection
from skipscope.errors import InputError, ModelError
from skipscope.files import expand_user
from skipscope.loading.categories import matched_categories, own_categories
from skipscope.loading.model import ModelSource, rebuild
from skipscope.models.building import Loaded
from skipscope.models.detectors import names_detector, replace_predictors
from skipscope.preprocessing import Preprocessing
from skipscope.progress import Progress, silent
from skipscope.runs.manifest import Manifest
from skipscope.runs.recipe import Recipe, gather_settings, make_recipe
from skipscope.training.distributed import Processes
from skipscope.training.precision_and_layout import resolve_auto_settings
from skipscope.training.preparation import Job, origin, spec_of
from skipscope.training.result import Run
from skipscope.training.resuming import Resumed
from skipscope.training.trainer import Notify, run_training

DEFAULTS = {"epochs": 12, "batch_size": 2, "weight_decay": 0.05, "clip": 10.0, "flip": True}
RATES = {"adamw": 2e-4, "sgd": 5e-3, "muon": 1e-3}
FOR_CLASSIFIERS = (
    *("label_smoothing", "shift", "random_crop", "start_scale", "label", "labels_per_class"),
    *("validation", "repair", "head_only", "snapshots"),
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
    request = _Request(model, weights, dict(options or {}), expand_user(data), val, images, limit)
    return run_training(
        request.assemble, asked, out=out, resume=resume, overwrite=overwrite, progress=progress, notify=notify
    )


@dataclass(frozen=True)
class _Request:
    model: ModelSource
    weights: str | Path | None
    options: dict[str, Any]
    data: Path
    val: str | Path | None
    images: str | Path | None
    limit: int | None

    def assemble(
        self, *, asked: dict[str, Any], resumed: Resumed | None, processes: Processes, progress: Progress
    ) -> Job:
        given = make_recipe(DEFAULTS | asked)
        recipe = make_recipe(
            DEFAULTS | {"lr": RATES[given.optimizer], "validate_every": max(1, given.epochs // 4)} | asked
        )
        data, val = self.read(progress)
        progress("Loading the model", 0, 0)
        if resumed:
            resumed.require_same(spec_of(self.model), self.options, data.fingerprint())
        if resumed and isinstance(self.model, str | Path):
            loaded = rebuild(resumed.manifest, str(spec_of(self.model)), self.options)
        else:
            loaded = _fitted(load(self.model, self.weights, self.options, recipe.seed), data)

        preprocessing = resumed.manifest.preprocessing if resumed else _preprocessing(loaded, data, val)
        data = replace(data, scenes=with_range(data.scenes, preprocessing.pixel_range))
        val = val and replace(val, scenes=with_range(val.scenes, preprocessing.pixel_range))
        detector = Detector(loaded.model, matched_categories(loaded, data.categories))
        notes = (*data.notes, *_mask_notes(detector, data), *loaded.notes, *(val.notes if val else ()))
        held_out = (Detector(loaded.model, matched_categories(loaded, val.categories)), val) if val else None
        task = Detection(detector, data, held_out, recipe)
        recipe, fallbacks = resolve_auto_settings(recipe, loaded.model, task, processes)
        built = loaded if loaded.name else loaded.model
        if resumed:
            return Job.resuming(resumed, built, task, recipe, fallbacks)

        spec, options = origin(built)
        categories = own_categories(loaded).values()
        manifest = Manifest(
            model=spec,
            options=options,
            outputs=None,
            classes=tuple(name for _, name in categories),
            class_ids=tuple(str(id) for id, _ in categories),
            preprocessing=preprocessing,
            data=data.path.name,
            fingerprint=data.fingerprint(),
            recipe=recipe,
            notes=(*notes, *fallbacks),
        )
        return Job(loaded.model, task, manifest, (spec, options))

    def read(self, progress: Progress) -> tuple[Coco, Coco | None]:
        shared: dict[str, Any] = {"images": self.images, "limit": self.limit, "progress": progress}
        data = read_coco(self.data, split="train", **shared)
        require_objects(data)
        if self.val:
            val = read_coco(self.val, **shared)
            require_objects(val)
            return data, val
        if self.data.is_dir() and set(files_of(self.data, "val")) - {data.path}:
            val = read_coco(self.data, split="val", **shared)
            return data, val if has_objects(val) else None
        return data, None


def _preprocessing(loaded: Loaded, data: Coco, val: Coco | None) -> Preprocessing:
    """A detector resizes and standardises its own images, so only the range of 16-bit pixels matters."""
    side = max(loaded.model.transform.min_size)  # type: ignore
    known = loaded.preprocessing.pixel_range if loaded.preprocessing else None
    preprocessing = Preprocessing(shape=(3, side, side), mean=(0.0,), std=(1.0,), pixel_range=known)
    for part in filter(None, (data, val)):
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
        notes = (replaced,) if loaded.pretrained else ()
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
    bare = [
        (scene, each) for scene in data.scenes for each in scene.instances if not (each.mask or each.crowd)
    ]
    return [f"An object without a mask is not trained on: {naming(bare)}."] if bare else []
