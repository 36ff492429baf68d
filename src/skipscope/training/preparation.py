"""Settles everything about a run before anything is written: the data, the model and the recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic_core import PydanticSerializationError, to_jsonable_python
from torch import Tensor, nn

from skipscope.data import Data
from skipscope.errors import InputError
from skipscope.loading import dataset
from skipscope.loading.dataset import DataSource
from skipscope.loading.model import ModelSource, absolute, load_model, named_model, rebuild
from skipscope.models.building import Loaded
from skipscope.models.probing import count_outputs, discover, find_head
from skipscope.progress import Progress
from skipscope.runs.allowlist import without_secrets
from skipscope.runs.manifest import Manifest, is_run, read_manifest
from skipscope.runs.recipe import PRESETS, Recipe, default_settings, make_recipe
from skipscope.training import initial_diagnosis, model_and_data
from skipscope.training.classification_task import Classification
from skipscope.training.distributed import Processes
from skipscope.training.model_and_data import ModelAndData
from skipscope.training.precision_and_layout import resolve_auto_settings
from skipscope.training.resuming import Resumed
from skipscope.training.task_protocol import Task


@dataclass(frozen=True)
class Job:
    model: nn.Module
    task: Task
    manifest: Manifest
    origin: tuple[str | None, dict[str, Any]]
    """The factory that was called and its options. A resumed run's manifest may name others."""
    probe: tuple[Tensor, Tensor] | None = None
    """Inputs and their classes, on which the network is diagnosed and watched."""
    notes: tuple[str, ...] = ()
    """What a resumed run has to tell. A new run's notes are in its manifest."""

    @classmethod
    def resuming(
        cls,
        run: Resumed,
        loaded: Loaded | nn.Module,
        task: Task,
        recipe: Recipe,
        notes: list[str],
        probe: tuple[Tensor, Tensor] | None = None,
    ) -> Self:
        manifest = run.manifest.model_copy(update={"recipe": recipe})
        if not isinstance(loaded, Loaded):
            return cls(loaded, task, manifest, origin(loaded), probe, tuple(notes))
        return cls(loaded.model, task, manifest, origin(loaded), probe, (*loaded.notes, *notes))


def assemble(
    model: ModelSource,
    data: DataSource,
    *,
    weights: str | Path | None,
    options: dict[str, Any],
    asked: dict[str, Any],
    resumed: Resumed | None,
    processes: Processes,
    progress: Progress,
) -> Job:
    """`asked` holds the settings that the user chose."""
    given = make_recipe(asked)
    started = resumed.manifest if resumed else None
    record = started or dataset.training_record(model, weights)
    whole = dataset.as_data(data, given.label, progress, record, fine_tuning=not started)
    fingerprint = dataset.fingerprint(whole)
    if resumed:
        resumed.require_same(spec_of(model), options, fingerprint)
    progress("Loading the model", 0, 0)
    loaded = _load(model, whole, weights, options, given.seed, started)
    chosen = model_and_data.split(whole, given)
    pairing = model_and_data.pair_for_training(loaded, chosen, raw=dataset.is_prepared(data), seed=given.seed)
    if started:
        pairing = replace(pairing, preprocessing=started.preprocessing)

    recipe = make_recipe(_defaults(loaded, pairing, given) | asked)
    task = Classification(
        pairing.data.train,
        pairing.data.test,
        classes=len(pairing.data.classes),
        preprocessing=pairing.preprocessing,
        recipe=recipe,
    )
    recipe, fallbacks = resolve_auto_settings(recipe, pairing.model, task, processes)
    probe = initial_diagnosis.probe(pairing, recipe.seed)
    if resumed:
        return Job.resuming(resumed, loaded, task, recipe, fallbacks, probe)

    notes = [*whole.notes, *(loaded.notes if isinstance(loaded, Loaded) else ()), *pairing.notes]
    if chosen.test and not whole.test:
        notes.append(f"The data has no test split, so {len(chosen.test):,} examples are held out.")
    spec, built_with = origin(loaded)
    manifest = Manifest(
        model=spec,
        options=built_with,
        outputs=count_outputs(pairing.model, pairing.preprocessing.shape),
        classes=pairing.data.classes,
        class_ids=pairing.class_ids,
        preprocessing=pairing.preprocessing,
        data=whole.name,
        fingerprint=fingerprint,
        recipe=recipe,
        notes=(*notes, *fallbacks),
    )
    return Job(pairing.model, task, manifest, (spec, built_with), probe)


@contextmanager
def frozen_body(job: Job) -> Iterator[None]:
    """With `head_only`, freeze all but the layer that makes the scores."""
    model, body = job.model, []
    if job.manifest.recipe.head_only:
        path = find_head(model, discover(model, [job.manifest.preprocessing.shape]))
        head = set(model.get_submodule(path or "").parameters())
        body = [p for p in model.parameters() if p.requires_grad and p not in head]
    try:
        for parameter in body:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in body:
            parameter.requires_grad_(True)


def _load(
    model: ModelSource,
    data: Data,
    weights: str | Path | None,
    options: dict[str, Any],
    seed: int,
    started: Manifest | None,
) -> Loaded | nn.Module:
    if not isinstance(model, str | Path):
        if weights or options:
            raise InputError(
                "`weights` and `options` are for a model given by name. Pass them to load_model."
            )
        return model
    if started:
        return rebuild(started, spec_of(model) or str(model), options)
    classes = None if weights else len(data.classes)  # weights keep their own head until it is replaced
    return load_model(
        model, weights=weights, options=options, input_shape=data.shape, num_classes=classes, seed=seed
    )


def spec_of(model: ModelSource) -> str | None:
    if not isinstance(model, str | Path):
        return model.name if isinstance(model, Loaded) else None
    return named_model(read_manifest(model), str(model)) if is_run(model) else str(model)


def origin(model: Loaded | nn.Module) -> tuple[str | None, dict[str, Any]]:
    """How to build the model again, if that can be written down."""
    try:
        if isinstance(model, Loaded):
            return absolute(model.name), to_jsonable_python(without_secrets(model.name, dict(model.options)))
    except PydanticSerializationError:
        pass
    return None, {}


def _defaults(loaded: Loaded | nn.Module, pairing: ModelAndData, given: Recipe) -> dict[str, Any]:
    depth = sum(p.ndim > 1 for p in pairing.model.parameters())
    settings = default_settings(given.optimizer, examples=len(pairing.data.train), depth=depth)
    if isinstance(loaded, Loaded) and loaded.preprocessing and given.optimizer == "adamw":
        settings |= PRESETS["finetune"] | {"batch_size": min(32, settings["batch_size"])}
    return settings | {"lr": 3e-3} if given.head_only and given.optimizer == "adamw" else settings
