"""Chooses a run's learning rate and warm-up, for `lr = "auto"`."""

from skipscope._utils.progress import Progress
from skipscope.errors import InputError
from skipscope.results import LearningRate
from skipscope.runs.recipe import Recipe
from skipscope.training.devices import on_device, training_mode
from skipscope.training.distributed import Processes
from skipscope.training.initial_diagnosis import trial_setup, waits_for_others
from skipscope.training.loop import BatchSchedule
from skipscope.training.optimizers import led_by_recipe_rate
from skipscope.training.precision_and_layout import autocast, trial_precision
from skipscope.training.preparation import Job
from skipscope.tuning.find_lr import find_lr


def with_found_rate(
    job: Job, recipe: Recipe, processes: Processes, progress: Progress, *, keeps_warmup: bool
) -> tuple[Recipe, list[str]]:
    """The recipe with the rate, and notes.

    Every process calls this, and the main one searches.
    """
    if not job.sample:
        raise InputError(
            "lr = auto serves classifiers. For a detector, take the rate from skipscope find-lr."
        )
    if waits_for_others(job.loaded.model, processes):
        raise InputError(
            "lr = auto cannot run SyncBatchNorm in one process. Take the rate from skipscope find-lr."
        )
    changes: dict[str, float] = {}
    notes: list[str] = []
    with processes.barrier():
        if processes.is_main:
            found = _search(job, recipe, processes, progress)
            changes = _changes(found, recipe, keeps_warmup)
            notes = _notes(found, recipe.model_copy(update=changes))
    changes, notes = processes.gather((changes, notes))[0]
    return recipe.model_copy(update=changes), notes


def _changes(found: LearningRate, recipe: Recipe, keeps_warmup: bool) -> dict[str, float]:
    """A run that lacks the warm-up or the decay gets the low end of the range."""
    if found.lr is None or found.low is None:
        return {}
    warmup = recipe.warmup if keeps_warmup else round(found.warmup / found.steps, 6)
    is_gentle = warmup > 0 and recipe.schedule != "constant"
    return {"lr": found.lr if is_gentle else found.low, "warmup": warmup}


def _notes(found: LearningRate, recipe: Recipe) -> list[str]:
    if found.lr is None:
        return [f"No learning rate was found, so the default of {recipe.lr:g} is used. {found.reason}"]
    lowered = "" if recipe.lr == found.lr else " The rate is lowered, for lack of a warm-up or a decay."
    chosen = f"a peak rate of {recipe.lr:g}, with a warm-up over {recipe.warmup:.0%} of the run"
    return [f"The search chose {chosen}. {found.reason}{lowered}", *found.notes]


def _search(job: Job, recipe: Recipe, processes: Processes, progress: Progress) -> LearningRate:
    model, device = job.loaded.model, processes.device
    whole_batches = BatchSchedule(job.task, recipe, Processes(device))
    with on_device(model, device), job.frozen_body(), autocast(device, trial_precision(recipe)):
        setup = trial_setup(training_mode(model, recipe), job, recipe, whole_batches)
        setup["optimizer"] = led_by_recipe_rate(setup["optimizer"])
        del setup["scheduler"]
        return find_lr(model, **setup, progress=progress)
