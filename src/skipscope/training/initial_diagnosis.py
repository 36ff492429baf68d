"""Checks the recipe by a short trial, and on request repairs the weights, before the first step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, IterableDataset

from skipscope._utils.global_state import set_to
from skipscope._utils.progress import Progress
from skipscope.diagnosis.collectors.trial import BUDGET
from skipscope.diagnosis.diagnose import diagnose
from skipscope.diagnosis.locator import FACTORY
from skipscope.errors import SkipscopeError, error_text
from skipscope.report.curves import Network
from skipscope.report.format import humanise, plural, verdict_name
from skipscope.report.phrases import own_advice, quoted_line, subject
from skipscope.report.wording import worded_for
from skipscope.results import Diagnosis
from skipscope.runs.recipe import Recipe
from skipscope.training.devices import on_device, training_mode
from skipscope.training.distributed import Processes
from skipscope.training.loop import BatchSchedule
from skipscope.training.optimizers import build_optimizers, lr_factor
from skipscope.training.precision_and_layout import autocast, trial_precision
from skipscope.training.preparation import Job
from skipscope.tuning.rate_search import RUN_STEPS
from skipscope.tuning.repair import repair, writable_tensors

SMALLEST_BATCH = 8
"""A diagnosis measures the first batch, and a repair sets scales on it. Fewer examples are too noisy."""


def diagnose_before_training(
    job: Job, recipe: Recipe, processes: Processes, progress: Progress, *, repaired: bool
) -> tuple[Diagnosis | None, list[str], str | None]:
    """Diagnose, after a repair if the recipe asks for one and the model is not yet `repaired`.

    Returns the diagnosis, notes and a warning. Only the main process calls this, so it must not wait.
    """
    assert job.sample
    model, batches = job.loaded.model, BatchSchedule(job.task, recipe, processes)
    inputs, labels = (tensor.to(processes.device) for tensor in job.sample)
    obstacle, notes = _obstacle_to_trial(job, batches, processes), list[str]()
    diagnosis, needs_repair = None, recipe.repair and not repaired
    precision = "float32" if needs_repair else trial_precision(recipe)  # a repair sets scales exactly

    def examine(*, with_repair: bool, **setup: Any) -> Diagnosis:
        if with_repair:
            return _repair_with_notes(training_mode(model, recipe), notes, progress=progress, **setup)
        return diagnose(model, predict=False, progress=progress, **setup)

    with on_device(model, processes.device), worded_for("train"), set_to(FACTORY, job.loaded.source):
        if not obstacle:
            try:
                with on_device(model, processes.device), job.frozen_body():  # which restore its modes
                    setup = trial_setup(training_mode(model, recipe), job, recipe, batches)
                    with autocast(processes.device, precision):
                        diagnosis = examine(with_repair=needs_repair, **setup)
            except Exception as error:  # the run itself may still work, or else reports its own error
                obstacle = "the trial failed"
                cause = error if isinstance(error, SkipscopeError) else f"{error_text(error)}."
                notes.append(f"The recipe could not be tried, so only the network is diagnosed. {cause}")
        try:
            diagnosis = diagnosis or examine(with_repair=needs_repair, inputs=inputs, labels=labels)
        except SkipscopeError as error:
            if needs_repair:
                raise
            return None, [f"The network could not be diagnosed, and is trained as it is. {error}"], None

    unchecked = obstacle and f"The recipe was not tried, because {obstacle}."
    if not obstacle and recipe.precision != precision:
        unchecked = f"The trial ran without autocast, so it does not show the effects of {recipe.precision}."
    diagnosis = replace(diagnosis, unchecked=tuple(filter(None, [unchecked, *diagnosis.unchecked])))
    return diagnosis, notes, _warning(diagnosis, recipe)


def _obstacle_to_trial(job: Job, batches: BatchSchedule, processes: Processes) -> str | None:
    if len(batches) < BUDGET:
        return f"that could take longer than the run's {plural(len(batches), 'step')}"
    if job.cached and batches.per_epoch < BUDGET:
        return "that could take longer than the run, which computes the features once"
    if batches.local_size < SMALLEST_BATCH:
        return f"a process has fewer than {SMALLEST_BATCH} examples in a batch"
    if waits_for_others(job.loaded.model, processes):
        return "SyncBatchNorm would wait for the other processes"
    return None


def waits_for_others(model: nn.Module, processes: Processes) -> bool:
    """Whether a pass of the model needs every process."""
    return processes.count > 1 and any(isinstance(each, nn.SyncBatchNorm) for each in model.modules())


class _FirstBatches(IterableDataset[Any]):
    """As many of the run's own batches as a trial trains on."""

    def __init__(self, batches: BatchSchedule) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self.batches.read(range(min(RUN_STEPS, len(self.batches))))


def trial_setup(model: nn.Module, job: Job, recipe: Recipe, batches: BatchSchedule) -> dict[str, Any]:
    """The recipe as the arguments of `diagnose`. The run builds optimisers of its own."""
    optimizers, factor = build_optimizers(model, recipe), partial(lr_factor, recipe, steps=len(batches))
    return {
        "inputs": DataLoader(_FirstBatches(batches), batch_size=None),
        "batch_axis": 0,
        "loss": job.loss,
        "optimizer": optimizers,
        "scheduler": [LambdaLR(optimizer, factor) for optimizer in optimizers],
        "steps": len(batches),
        "clip": recipe.clip,
    }


def repair_on_sample(job: Job, processes: Processes, progress: Progress) -> list[str]:
    """Repair the whole network without a trial, for what needs its weights sooner. Returns notes.

    Every process calls this, and all get the main one's weights.
    """
    if not job.sample:
        return []
    model, notes = job.loaded.model, list[str]()
    with on_device(model, processes.device):
        with processes.barrier():
            if processes.is_main:
                inputs, labels = (tensor.to(processes.device) for tensor in job.sample)
                _repair_with_notes(
                    training_mode(model, job.recipe), notes, inputs=inputs, labels=labels, progress=progress
                )
        processes.broadcast(each.data for each in writable_tensors(model).values())
    return processes.gather(notes)[0]


def _repair_with_notes(model: nn.Module, notes: list[str], **setup: Any) -> Diagnosis:
    """Adds what it did to `notes`, and returns the diagnosis of the weights that it kept."""
    with worded_for("train"):
        result = repair(model, **setup)
    if result.applied and result.changes:
        changed = plural(len({change.parameter for change in result.changes}), "parameter")
        verdicts = (humanise(verdict_name(each.verdict)) for each in (result.before, result.after))
        notes.append(f"Repaired {changed}: {' became '.join(verdicts)}.")
    else:
        notes.append("The repair changed nothing.")
    if result.lr and result.after.verdict == "healthy":
        notes.append(f"A rate of {max(result.lr):g} may suit these weights better.")
    notes += own_advice(result)
    return result.after


def _warning(diagnosis: Diagnosis, recipe: Recipe) -> str | None:
    if diagnosis.verdict == "healthy" or diagnosis.verdict is None:
        return None
    faults = Network.of(diagnosis).faults
    lines = [f"Warning: the {subject(diagnosis)} is {humanise(diagnosis.verdict)} before training."]
    lines += [fault.message for fault in faults[:2]]
    lines += [quoted_line(fault.location) for fault in faults[:1] if fault.location]
    lines += [f"Fix: {fault.remedy}" for fault in faults[:1]]
    if not recipe.repair and any(fix.kind == "weights" for fault in faults for fix in fault.fixes):
        lines.append("--repair, or repair=True, repairs the initial weights before training.")
    return "\n".join(lines)
