"""Advice on the learning rate and the warm-up."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from skipscope._utils.global_state import fork_rng, synchronized
from skipscope._utils.progress import Progress, silent
from skipscope.capture import Loss
from skipscope.capture.one_process import in_one_process
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.remedies import rate_at
from skipscope.diagnosis.examine import as_in_training, examine, require_loss
from skipscope.errors import InputError
from skipscope.report.format import plural
from skipscope.report.phrases import listed, trial_outcome
from skipscope.report.wording import worded
from skipscope.results import LearningRate
from skipscope.trials.training_setup import DEFAULT_STEPS, TrainingSetup
from skipscope.tuning.rate_search import RUN_STEPS, WARMUP, RateSearch

_LONGEST_WARMUP = 2000
"""By then an adaptive optimiser's statistics have settled, and longer warm-ups are rare in practice."""
_ASSUMED_LENGTH = (
    "The run was assumed to have {{ steps|plural('step') }}. Pass its length as "
    "{{ '--' if interface == 'command' }}steps."
)


@synchronized
@torch.inference_mode(False)
def find_lr(
    model: nn.Module,
    inputs: Any,
    *,
    labels: Any = None,
    loss: Loss | None = None,
    optimizer: Optimizer | Sequence[Optimizer],
    steps: int | None = None,
    clip: float | None = None,
    batch_axis: int | None = None,
    progress: Progress = silent,
) -> LearningRate:
    """Find the peak learning rate and the warm-up for a run whose rate then falls linearly to zero.

    It trains for under 200 steps in all. The model, the optimiser and the random state are left exactly as
    they were.

    Args:
        model: Any module, in the mode in which it will be trained.
        inputs: Best is the DataLoader of the training data. One batch, as for `diagnose`, also works.
        labels: As for `diagnose`, like `loss`, `clip` and `batch_axis`.
        optimizer: As built for training, or a list of several. Only the ratios of its rates matter.
        steps: The length of the planned run. Without it, 1,000 steps are assumed.
        progress: Called at each step.
    """
    if not optimizer:
        raise InputError(
            "find_lr needs the optimiser, such as optimizer=torch.optim.AdamW(model.parameters())."
        )
    with in_one_process(model, optimizer), fork_rng(0):
        setup = TrainingSetup.of(
            model,
            inputs,
            labels=labels,
            loss=loss,
            batch_axis=batch_axis,
            optimizer=optimizer,
            steps=steps,
            clip=clip,
        )
        planned = setup.planned_steps
        measured = measure(replace(setup, steps=RUN_STEPS) if planned < RUN_STEPS else setup)
        require_loss(measured)
        with as_in_training(measured) as facts:
            if facts[Network].can_train:
                return _advice(RateSearch(facts, progress).run(), planned)
        return LearningRate(
            **_no_rate(planned),
            model=type(model).__name__,
            reason="No rate was tried, because the loss is not finite or has no gradient.",
            diagnosis=examine(measure(setup), budget=0).diagnosis(),
        )


def _advice(search: RateSearch, planned: int) -> LearningRate:
    setup, best = search.setup, search.results[search.best]
    found: dict[str, Any] = {
        "range_test": tuple(search.range_test),
        "trials": tuple(result.trial for _, result in sorted(search.results.items())),
        "notes": _notes(search),
        "model": search.facts[Network].profile.model,
    }
    if not search.learns or best.verdict in ("at_risk", "failing"):
        found["diagnosis"] = examine(measure(setup), budget=0, trial=lambda _: best).diagnosis()
    if not search.learns:
        return LearningRate(**_no_rate(planned), reason=_comparison(search), **found)
    low, lr, high = search.advice()
    return LearningRate(
        lr=lr,
        low=low,
        high=high,
        warmup=min(int(WARMUP * planned), _LONGEST_WARMUP),
        steps=planned,
        group_lrs=search.rates(lr),
        reason=" ".join([_comparison(search), *_adjustments(search)]),
        **found,
    )


def _no_rate(planned: int) -> dict[str, Any]:
    return {"lr": None, "low": None, "high": None, "warmup": 0, "steps": planned, "group_lrs": ()}


def _comparison(search: RateSearch) -> str:
    tried = listed([f"{rate_at(index):g}" for index in sorted(search.results)])
    outcome = trial_outcome(search.results[search.best].trial)
    if search.is_tied:
        tied = f"In {RUN_STEPS} steps, no run at {tried} beat a constant guess, so they cannot be ranked."
        return tied if search.learns else f"{tied} None showed that it would later, so no rate is advised."
    if not search.learns:
        return f"Short runs at {tried} all failed. At {rate_at(search.best):g}, {outcome}."
    return f"Of short runs at {tried}, that at {rate_at(search.best):g} did best: {outcome}."


def _adjustments(search: RateSearch) -> list[str]:
    lower, higher = (f"{rate_at(search.best + side):g}" for side in (-1, 1))
    shifted, sentences = rate_at(search.best + search.shift), []
    if search.has_plateau:
        sentences.append(
            f"The loss starts on a plateau, where {rate_at(search.plateau_edge):g} is stable. "
            "It gets sharper once it falls, so the advice keeps a margin."
        )
    elif search.blows_up_suddenly:
        sentences.append(f"The range test blew up with no warning, so the advice is lowered to {lower}.")
    elif search.is_near_cliff:
        margin = ", so the advice keeps a margin" if shifted < rate_at(search.best) else ""
        sentences.append(f"The run at {higher} did far worse{margin}.")
    elif shifted != rate_at(search.best):
        sentences.append(
            f"The advice leans towards {lower if search.shift < 0 else higher}, which came next."
        )
    if round(factor := 10 ** (search.length_shift / 2), 1) != 1:
        steps = plural(search.setup.planned_steps, "step")
        sentences.append(f"For a run of {steps}, the rate is multiplied by {factor:.2g}.")
    if not search.has_plateau and round(factor := 10 ** (search.noise_shift / 2), 1) != 1:
        sentences.append(
            f"Momentum adds up the noise of small batches, so the rate is multiplied by {factor:.2g}."
        )
    return sentences


def _notes(search: RateSearch) -> tuple[str, ...]:
    setup, best = search.setup, search.results[search.best]
    notes = []
    if search.has_plateau:
        notes.append("New initial weights from repair often remove a plateau. Search again after it.")
    elif search.learns and best.verdict in ("at_risk", "failing"):
        notes.append("Even the best run learned little, so a rate may not be all that this set-up needs.")
    if search.is_trained:
        notes.append(
            "The weights look trained, and short runs then favour low rates. A higher one may do better."
        )
    elif (
        search.learns
        and not search.has_plateau
        and (side := {min(search.results): "lower", max(search.results): "higher"}.get(search.best))
    ):
        notes.append(f"No {side} rate was tried, for lack of steps, and one may do better.")
    if best.score is None:
        notes.append("This loss may not measure progress, but the runs were ranked by it all the same.")
    if setup.loader is None:
        notes.append("The runs repeated one batch, which favours high rates. Pass the DataLoader.")
    if setup.steps is None:
        notes.append(worded(_ASSUMED_LENGTH, steps=DEFAULT_STEPS))
    return tuple(notes)
