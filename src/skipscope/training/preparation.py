"""Prepares a classifier's run before anything is written: the data, the model and the recipe."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from skipscope._utils.devices import resolve_device
from skipscope._utils.progress import Progress
from skipscope.capture import Loss
from skipscope.loading import dataset
from skipscope.loading.model import ModelSource, as_loaded
from skipscope.models.building import Loaded
from skipscope.runs.manifest import Manifest
from skipscope.runs.recipe import LEARNING_RATES, PRESETS, Recipe, default_settings, make_recipe
from skipscope.training.classification_task import ClassificationTask
from skipscope.training.devices import has_running_statistics
from skipscope.training.head_features import FeatureReader, HeadTask
from skipscope.training.model_and_data import hold_out, match_for_training
from skipscope.training.resuming import Resumed
from skipscope.training.task_protocol import Task

FEW_EXAMPLES = 2000


@dataclass(frozen=True)
class Job:
    """All that the trainer needs for a run of any task."""

    loaded: Loaded
    """With the preprocessing and the classes that the run will store."""
    task: Task
    recipe: Recipe
    data_name: str
    fingerprint: str
    notes: tuple[str, ...]
    """On the data. Those on the model are in `loaded`."""
    sample: tuple[Tensor, Tensor] | None = None
    """Inputs and their classes, on which the network is monitored, and diagnosed where there is no trial."""
    loss: Loss | None = None
    """The task's, for a trial of the recipe."""
    held_out: str = ""
    """The names of the examples that are held out, as the run stores them."""
    cached: HeadTask | None = None
    """Takes the place of `task` in the loop, where the features of a frozen body have been computed once."""

    @contextmanager
    def frozen_body(self) -> Iterator[None]:
        """Freeze all but the classifier head, or only the norms, if the recipe asks for that."""
        model = self.loaded.model
        trained = model.get_submodule(self.loaded.inferred.head or "") if self.recipe.head_only else model
        frozen = set(model.parameters()) - set(trained.parameters())
        for norm in filter(has_running_statistics, model.modules() if self.recipe.freeze_norms else ()):
            frozen.update(norm.parameters(recurse=False))
        with ExitStack() as stack:
            for parameter in frozen:
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            yield


def prepare_classifier(
    model: ModelSource,
    source: dataset.DataSource,
    weights: str | Path | None,
    options: dict[str, Any],
    asked: dict[str, Any],
    resumed: Resumed | None,
    progress: Progress,
) -> Job:
    """`asked` holds the settings that the user chose."""
    given = make_recipe(asked)
    record = resumed.manifest if resumed else dataset.training_record(model, weights)
    whole = dataset.as_data(source, given.label, progress, record, fine_tuning=not resumed)
    fingerprint = dataset.fingerprint(whole)
    progress("Loading the model", 0, 0)
    rebuilt = resumed.rebuild(model, options, fingerprint) if resumed else None
    classes = None if weights else len(whole.classes)  # weights keep their own head until it is replaced
    original = rebuilt or as_loaded(
        model, weights, options, input_shape=whole.shape, num_classes=classes, seed=given.seed
    )
    earlier = ""
    if isinstance(record, Manifest) and asked.get("validation") in (None, record.recipe.validation):
        earlier = record.held_out
    data, held_out = hold_out(whole, given, earlier)
    loaded, data, has_new_head = match_for_training(
        original, data, options, prepared=dataset.is_prepared(source), seed=given.seed
    )
    if resumed:
        loaded = replace(loaded, preprocessing=resumed.manifest.preprocessing)

    assert loaded.preprocessing
    defaults = classifier_defaults(original, given, examples=len(data.train))
    if asked.get("fit_head", has_new_head and original.pretrained) and "lr" not in asked:
        defaults |= new_head_defaults(loaded, ClassificationTask(data, loaded.preprocessing, given))
    recipe = make_recipe(defaults | asked)
    task = ClassificationTask(data, loaded.preprocessing, recipe)
    notes = whole.notes
    if data.test and not whole.test:
        notes += (f"The data has no test split, so {len(data.test):,} examples are held out.",)
    return Job(loaded, task, recipe, whole.name, fingerprint, notes, task.sample(), task.as_loss(), held_out)


def classifier_defaults(loaded: Loaded, given: Recipe, *, examples: int) -> dict[str, Any]:
    """The settings that suit the model's depth, its weights and the size of the data."""
    depth = sum(p.ndim > 1 for p in loaded.model.parameters())
    settings = default_settings(given.optimizer, examples=examples, depth=depth)
    is_adam = given.optimizer in ("adamw", "adam")
    if is_adam and loaded.preprocessing:
        settings |= PRESETS["finetune"] | {"batch_size": min(32, settings["batch_size"])}
    if is_adam and given.head_only:
        settings["lr"] = LEARNING_RATES[given.optimizer]
    return settings | ({"snapshots": 1} if given.head_only else {})


def new_head_defaults(loaded: Loaded, task: ClassificationTask) -> dict[str, Any]:
    """A few examples can fit a head, but only nudge the features. Label smoothing would undo the fit."""
    given, examples = task.recipe, len(task)
    if examples >= FEW_EXAMPLES or given.optimizer not in ("adamw", "adam") or given.repair:
        return {}
    if not FeatureReader(loaded, task, resolve_device(given.device, loaded.model)).linear_head():
        return {}
    rate = float(f"{1e-4 * min(examples / 250, 1) ** 2:.1e}")
    return {"fit_head": True, "freeze_norms": True, "lr": rate, "label_smoothing": 0.0}
