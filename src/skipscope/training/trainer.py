"""From a model, data and settings to a trained model and its run folder."""

import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from skipscope._utils.devices import resolve_device
from skipscope._utils.files import expand_user
from skipscope._utils.global_state import fork_rng, on_cpu, reseed
from skipscope._utils.progress import Progress, silent
from skipscope.capture import Batch
from skipscope.capture.state.whole_weights import require_plain
from skipscope.errors import (
    DivergedError,
    InputError,
    OutputError,
    SkipscopeError,
    wrap_user_errors,
)
from skipscope.loading.dataset import DataSource
from skipscope.loading.model import ModelSource, spec_of
from skipscope.measurement.sampler import Sampler
from skipscope.models.building import Loaded
from skipscope.models.names import absolute_spec
from skipscope.results import Diagnosis
from skipscope.runs.allowlist import add_to_allowlist, without_secrets
from skipscope.runs.checkpoint import TrainingState, read_checkpoint
from skipscope.runs.folder import BACKUP, CHECKPOINT, finish_overwrite, locked, require_free, saved_results
from skipscope.runs.manifest import WEIGHTS, Manifest, find_manifest, is_run
from skipscope.runs.recipe import Recipe, gather_settings, make_recipe, wants_search
from skipscope.runs.tensor_files import require_storable
from skipscope.training.auto_rate import with_found_rate
from skipscope.training.distributed import Processes, join_processes
from skipscope.training.initial_diagnosis import diagnose_before_training, repair_on_sample
from skipscope.training.linear_probe import fit_head, with_cached_features
from skipscope.training.loop import fit
from skipscope.training.monitor import separable
from skipscope.training.precision_and_layout import resolve_auto_settings
from skipscope.training.preparation import Job, prepare_classifier
from skipscope.training.result import Run
from skipscope.training.resuming import Resumed, open_run
from skipscope.training.run_writer import RunWriter
from skipscope.training.seeding import FORWARD, derive_seed

Notify = Callable[[str], None]


def train(
    model: ModelSource,
    data: DataSource,
    *,
    out: str | Path | None = None,
    weights: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
    notify: Notify | None = None,
    **settings: Any,
) -> Run:
    """Train a classifier. A module is trained in place.

    Args:
        model: A name or run folder as for `load_model`, what that returns, or any module.
        data: A data set's name or path, a pair `(inputs, labels)` of arrays, a Dataset or a DataLoader.
        out: The run folder. Without one, nothing is written.
        weights: Weights to start from, for a named model. A head for other classes is replaced.
        options: Keyword arguments for a named model's factory.
        preset: The name of a recipe, such as "cifar-fast".
        config: A TOML file of settings, which override the preset's.
        resume: Go on from the checkpoint in `out`, or start if there is no run yet.
        overwrite: Replace the run in `out`, once the new one has a checkpoint.
        notify: Is told each note and warning before the first step. Otherwise warnings go to `warnings`.
        settings: Fields of `Recipe`, such as `epochs`, `lr` and `repair`. They override the file's.
            With `lr="auto"`, `find_lr` chooses the rate and the warm-up.
    """
    spec_of(model)  # refuses a run that names untrusted code, before anything else is read
    return run_training(
        partial(prepare_classifier, model, data, weights, dict(options or {})),
        gather_settings(preset, config, settings),
        out=out,
        resume=resume,
        overwrite=overwrite,
        progress=progress,
        notify=notify,
        model=model,
    )


def run_training(
    prepare: Callable[[dict[str, Any], Resumed | None, Progress], Job],
    asked: dict[str, Any],
    *,
    out: str | Path | None,
    resume: bool,
    overwrite: bool,
    progress: Progress,
    notify: Notify | None,
    model: ModelSource,
) -> Run:
    """Start or resume a run of any task. `asked` holds the settings that the user chose."""
    module = model.model if isinstance(model, Loaded) else model
    require_plain(module, "train")
    if resume and (overwrite or out is None):
        raise InputError("To resume, give the run's folder as `out`, and do not also ask to overwrite it.")
    path = None if out is None else expand_user(out)
    if path and resume:
        finish_overwrite(path)
    found = saved_results(path) if path else {}
    resumed = None
    if path and resume and is_run(path):
        resumed, asked = open_run(path, asked)
    elif path and not overwrite:
        require_free(path)
    given = make_recipe(asked)
    device = resolve_device(given.device, module)

    with on_cpu(), join_processes(device) as processes, fork_rng(), ExitStack() as stack:
        with processes.barrier():  # all have looked at the folder before one writes to it
            reseed(derive_seed(given.seed, FORWARD))
            job = prepare(asked, resumed, progress)
            if path:
                require_storable(job.loaded.model.state_dict())
            recipe, fallbacks = resolve_auto_settings(job.recipe, job.loaded.model, job.task, processes)
        searches, notes = wants_search(asked), (*job.loaded.notes, *fallbacks)
        repairs_first = recipe.repair and not resumed and (searches or recipe.head_only or recipe.fit_head)
        if repairs_first:
            notes = (*notes, *repair_on_sample(job, processes, progress))
        job = with_cached_features(job, resumed, processes.device, progress)
        if not resumed:
            notes = (*notes, *fit_head(job, processes.device, progress))
        if searches:
            recipe, chosen = with_found_rate(job, recipe, processes, progress, keeps_warmup="warmup" in asked)
            notes = (*notes, *chosen)
        if resumed:
            manifest = resumed.manifest.model_copy(update={"recipe": recipe})
        else:
            notes = (*job.notes, *notes)
            manifest = _new_manifest(job, recipe, notes, processes.gather(uuid.uuid4().hex)[0])
        trainer = _Trainer(job, manifest, path, resumed, processes)
        with processes.barrier():
            if processes.is_main:
                trainer.report_start(list(notes), progress, notify, repaired=repairs_first)
            if processes.is_main and path:
                stack.enter_context(locked(path))
                if saved_results(path) != found:
                    raise OutputError(f"Another process has just trained in {path}. Repeat the command.")
                add_to_allowlist(*_factory_call(job.loaded))
                trainer.writer = RunWriter(
                    path, trainer.manifest, resumed=bool(resumed), back_up=trainer.needs_backup
                )
        with job.frozen_body():
            state = trainer.fit(progress)

    return Run(
        model=job.loaded.model,
        folder=path,
        manifest=trainer.manifest,
        history=tuple(state.history),
        angles=tuple(state.angles),
        diagnosis=trainer.diagnosis,
    )


def _new_manifest(job: Job, recipe: Recipe, notes: tuple[str, ...], run_id: str) -> Manifest:
    loaded, (spec, options) = job.loaded, _factory_call(job.loaded)
    assert loaded.classes and loaded.preprocessing
    return Manifest(
        id=run_id,
        model=spec,
        options=options,
        outputs=loaded.inferred.outputs,
        classes=loaded.classes,
        class_ids=loaded.class_ids,
        preprocessing=loaded.preprocessing,
        data=job.data_name,
        fingerprint=job.fingerprint,
        recipe=recipe,
        notes=notes,
        held_out=job.held_out,
    )


def _factory_call(loaded: Loaded) -> tuple[str | None, dict[str, Any]]:
    """The name and options that build the model again, if they can be written as JSON."""
    try:
        options = to_jsonable_python(without_secrets(loaded.name, dict(loaded.options)))
    except PydanticSerializationError:
        return None, {}
    return (absolute_spec(loaded.name), options) if loaded.name else (None, {})


class _Trainer:
    """Analyses the network before and during its training, and keeps the run folder up to date."""

    def __init__(
        self, job: Job, manifest: Manifest, path: Path | None, resumed: Resumed | None, processes: Processes
    ) -> None:
        self.job, self.model, self.manifest = job, job.loaded.model, manifest
        self.path, self.resumed, self.processes = path, resumed, processes
        if job.sample:
            self.inputs, self.labels = (tensor.to(processes.device) for tensor in job.sample)
        self.diagnosis: Diagnosis | None = None
        self.writer: RunWriter | None = None
        self.needs_backup = bool(resumed and not resumed.has_checksum and (resumed.folder / WEIGHTS).exists())

    def report_start(
        self, notes: list[str], progress: Progress, notify: Notify | None, *, repaired: bool
    ) -> None:
        """Diagnose a new run's set-up, and give the user the notes and any warning."""
        warning = None
        if self.job.sample and not self.resumed:
            progress("Diagnosing", 0, 0)
            self.diagnosis, found, warning = diagnose_before_training(
                self.job, self.manifest.recipe, self.processes, progress, repaired=repaired
            )
            notes += [*found, warning] if warning else found
            verdict = self.diagnosis and self.diagnosis.verdict
            self.manifest = self.manifest.model_copy(update={"notes": tuple(notes), "verdict": verdict})
        if self.needs_backup:
            notes.append(f"The checkpoint has no checksum, so the run's weights are also kept as {BACKUP}.")
        if notify:
            for note in notes:
                notify(note)
        elif warning:
            warnings.warn(warning.removeprefix("Warning: "), stacklevel=4)

    def fit(self, progress: Progress) -> TrainingState:
        try:
            state = fit(
                self.model,
                self.job.cached or self.job.task,
                self.manifest.recipe,
                processes=self.processes,
                resume_from=self.resumed.folder / CHECKPOINT if self.resumed else None,
                on_step=self.on_step,
                on_checkpoint=self.writer.save if self.writer else lambda checkpoint: None,
                progress=progress,
            )
        except (KeyboardInterrupt, SkipscopeError) as error:
            rolled_back = isinstance(error, DivergedError) and self.roll_back(error)
            if self.writer and not rolled_back:
                self.writer.add_next_step(error)
            raise
        if self.writer:
            self.writer.draw()
        return state

    def on_step(self, state: TrainingState, steps: int) -> None:
        """Measure at evenly spaced steps from 0 to the last, if the network could be diagnosed."""
        count, step = self.manifest.recipe.snapshots, state.step
        due = step * count // steps != (step - 1) * count // steps
        if due and self.job.sample and self.manifest.verdict and separable(self.labels):
            with wrap_user_errors(
                f"The model cannot be measured at step {step:,}", batch_size=len(self.labels)
            ):
                _, rows = Sampler(self.model, Batch.of(self.inputs, self.labels)).measure(step)
            state.angles += rows

    def roll_back(self, error: DivergedError) -> bool:
        """Give the model the weights of this run's last checkpoint, if it has written one."""
        stored = find_manifest(self.path / CHECKPOINT) if self.path else None
        if not (self.path and stored and stored.id == self.manifest.id):
            return False
        checkpoint, _ = read_checkpoint(self.path / CHECKPOINT)
        self.model.load_state_dict(checkpoint.weights)
        kept = f"The last good checkpoint, from step {checkpoint.state.step:,}, is kept in {self.path}."
        error.args = (f"{error} {kept}",)
        if self.writer:
            self.writer.draw(str(error))
        return True
