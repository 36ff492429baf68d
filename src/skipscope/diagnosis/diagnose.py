"""From a model and a batch to a verdict."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from skipscope.capture import Loss, preserved
from skipscope.capture.modules import members, unwrapped
from skipscope.capture.one_process import in_one_process
from skipscope.diagnosis.coverage import can_tell, what_was_checked, what_was_not
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.findings import (
    BEFORE_TRIAL,
    LAST_RESORT,
    MATTERS_OF_DEGREE,
    MISTAKES,
    Findings,
    verdict_of,
)
from skipscope.diagnosis.prediction import with_prediction
from skipscope.diagnosis.remedies import try_remedies
from skipscope.diagnosis.trace import Trace
from skipscope.diagnosis.training_setup import TrainingSetup
from skipscope.diagnosis.trial import BUDGET, run_trial
from skipscope.diagnosis.without_weights import predicted_diagnosis
from skipscope.errors import InputError
from skipscope.global_state import synchronized
from skipscope.graph import Graph
from skipscope.graph.layers import norm, uses_batch_statistics
from skipscope.graph.trained import is_unused_batch_norm
from skipscope.progress import Progress, silent
from skipscope.report import Diagnosis
from skipscope.theory.prediction import MEMORY

FirstTrial = Callable[[Evidence], Trace]

_FEW_INPUTS = 8
"""With fewer inputs, the mean angle and the probe's variances are noisy."""
_FAINT_ANGLE, _OPEN_GAIN = math.radians(0.5), 0.03
"""Adam brings a gain to about this size within a hundred steps."""
_HARMLESS_IN_TRIAL = {"eval_mismatch", "label_leak"}
"""These spoil a run, but do not keep its training loss from falling."""


class Examination(NamedTuple):
    """A diagnosis, with the graph of its measured pass, its trial, and the remedy that helped most."""

    diagnosis: Diagnosis
    graph: Graph
    trace: Trace | None
    cure: Trace | None

    @property
    def better_rate(self) -> Trace | None:
        return self.cure if self.cure and not self.cure.trial.new_weights else None


@synchronized
def diagnose(
    model: nn.Module | Callable[[], nn.Module],
    inputs: Any,
    *,
    labels: Any = None,
    loss: Loss | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    scheduler: Any = None,
    steps: int | None = None,
    clip: float | None = None,
    batch_axis: int | None = None,
    predict: bool = True,
    memory: int = MEMORY,
    progress: Progress = silent,
) -> Diagnosis:
    """Tell whether a network will train, and where and why not.

    Each check runs if what it needs is given. The model, the inputs, the optimiser, the scheduler and the
    random state are left exactly as they were. The verdict is None if no fault was found, but the checks
    cannot tell that there is none.

    Args:
        model: Any module, in the mode in which it will be trained. Or a function that builds one, whose
            weights are then not allocated, and whose verdict is predicted by theory alone.
        inputs: A tensor, a tuple of positional arguments, a mapping of keyword arguments or a DataLoader.
            Best is the DataLoader of the training data, or else 32 to 64 real inputs.
        labels: The inputs' targets, unless a DataLoader gives them.
        loss: A function `loss(output, labels)`. Without it, the loss is the one that the model returns, or
            else cross-entropy or the squared error, as the labels imply.
        optimizer: As built for training, or a list of several. It is tried for at most 60 steps.
        scheduler: One that is stepped after each batch, or a list of several. It needs `steps`.
        steps: The length of the planned run. Without it, 1,000 steps are assumed.
        clip: The largest norm of the gradient, if training clips it.
        batch_axis: The axis of the first input that runs over the batch, where it is not found unaided.
        predict: Whether to add the theory's profile. A built model's verdict rests on measurement alone.
        memory: The theory's budget in bytes.
        progress: Called at each step of the trial, and as the theory works through the layers.
    """
    if callable(model) and not isinstance(model, nn.Module):
        if not predict or any(each is not None for each in (loss, optimizer, scheduler, clip)):
            raise InputError(
                "A function that builds a model is judged by theory alone, which takes no loss, optimiser or "
                "predict=False. Call the function, and pass the model that it returns."
            )
        return predicted_diagnosis(model, inputs, labels, batch_axis, memory, progress)
    with in_one_process(model, optimizer):
        setup = TrainingSetup.of(
            model,
            inputs,
            labels=labels,
            loss=loss,
            batch_axis=batch_axis,
            optimizer=optimizer,
            scheduler=scheduler,
            steps=steps,
            clip=clip,
        )
        diagnosis, graph, *_ = examine(setup, progress=progress)
    if not predict:
        return diagnosis
    return with_prediction(diagnosis, graph, labels=setup.batch.labels, memory=memory, progress=progress)


@synchronized
@torch.inference_mode(False)
def examine(
    setup: TrainingSetup,
    *,
    budget: int = BUDGET,
    new_weights: bool = True,
    trace: Trace | None = None,
    trial: FirstTrial | None = None,
    measured: Evidence | None = None,
    progress: Progress = silent,
) -> Examination:
    """A diagnosis without the prediction.

    Args:
        budget: The most steps of all trials together.
        new_weights: Whether to try them as a remedy, besides other rates.
        trace: A trial that has already run, and takes the place of the first.
        trial: Makes the first trial's trace, in another way than by training.
        measured: The evidence of a pass that has already run.
    """
    measured = measured or Evidence.of(setup)
    notes = []
    with as_in_training(measured) as evidence:
        if evidence is not measured and any(map(uses_batch_statistics, evidence.graph.nodes)):
            notes.append(
                "The rows show eval mode, in which a BatchNorm that has seen no data does not normalise. "
                "The findings are for the batch statistics that training will use."
            )
        evidence.trace = trace
        findings = _findings(
            evidence, trial or partial(run_trial, progress=progress), budget, new_weights, progress
        )
        found, checked, unchecked = findings.in_order(), what_was_checked(findings), what_was_not(evidence)
    if evidence.trained and not evidence.trace:
        notes.append("The weights look trained, so only faults that would stop any further learning count.")
    if evidence.graph.inputs < _FEW_INPUTS:
        notes.append(
            f"The verdict rests on only {evidence.graph.inputs} inputs. With 32 or more it is more certain."
        )
    diagnosis = Diagnosis(
        verdict=verdict_of(found, can_tell=can_tell(evidence)),
        findings=found,
        measured=measured.profile,
        notes=tuple(notes),
        trial=evidence.trace.trial if evidence.trace else None,
        remedy_trials=tuple(each.trial for each in evidence.remedies),
        checked=checked,
        unchecked=unchecked,
    )
    return Examination(diagnosis, measured.graph, evidence.trace, evidence.cure)


def require_loss(evidence: Evidence) -> None:
    if evidence.setup.optimizers and not evidence.has_loss:
        raise InputError(
            "A trial of the optimiser needs a loss, but the model returns none, and no labels fit its "
            "output. Pass a function loss(output, labels) as loss=."
        )


def _findings(
    evidence: Evidence, trial: FirstTrial, budget: int, new_weights: bool, progress: Progress
) -> Findings:
    """Run the trial, look for a mistake and, if none explains a failure, try remedies."""
    require_loss(evidence)
    findings = Findings(evidence)
    findings.run(BEFORE_TRIAL)
    if evidence.setup.optimizers and evidence.can_train and not (findings.complete or evidence.trace):
        evidence.trace = trial(evidence)
    findings.run(MISTAKES)
    unexplained = not set(findings.faults) - _HARMLESS_IN_TRIAL
    if evidence.fails and unexplained:
        evidence.suspect_large_outputs()
        if evidence.setup.can_step:
            evidence.remedies = try_remedies(evidence, budget, new_weights=new_weights, progress=progress)
        evidence.sought_remedy = bool(evidence.remedies) or not evidence.setup.can_step
    evidence.trust_trial()
    if evidence.trace is None and not findings.complete and _opens_in_training(evidence):
        evidence.risk = replace(evidence.risk, overruled=False)
    findings.run(MATTERS_OF_DEGREE)
    if not set(findings.faults) - _HARMLESS_IN_TRIAL:
        findings.run(LAST_RESORT)
    return findings


def _opens_in_training(evidence: Evidence) -> bool:
    """Whether a faint output is sound once its branches' tiny gains have grown, as in a few steps they do."""
    if evidence.risk.verdict == "healthy" and evidence.body[-1].angle > _FAINT_ANGLE:
        return False
    gains = {
        value.tensor
        for node in evidence.graph.nodes
        if not node.trunk and node.outputs[0].signal and (node.op == "mul" or norm(node))
        for value in [each for each in node.inputs if each.parameter][:1]
        if value.tensor is not None
        and value.tensor.requires_grad
        and value.tensor.abs().max() < _OPEN_GAIN / 3
    }
    if not gains or not evidence.setup.can_run:
        return False
    with preserved(evidence.setup.model):
        for gain in gains:
            gain.data = torch.full_like(gain, _OPEN_GAIN)
        opened = Evidence.of(evidence.setup)
        return opened.risk.verdict == "healthy" and opened.body[-1].angle > _FAINT_ANGLE


@contextmanager
def as_in_training(measured: Evidence) -> Iterator[Evidence]:
    """Let each BatchNorm that is in eval mode, and has never run, use the batch's statistics."""
    model = measured.setup.model
    paths = {node.module for node in measured.graph.nodes if is_unused_batch_norm(node)}
    idle = [
        each.module for each in members(unwrapped(model)) if each.path in paths and not each.module.training
    ]
    with preserved(model) if idle else nullcontext():
        for module in idle:
            module.training = True
        yield Evidence.of(measured.setup) if idle else measured
