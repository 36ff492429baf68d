"""Tries repairs from the mildest up, and keeps the first that a new diagnosis confirms."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope._utils.global_state import fork_rng, synchronized
from skipscope._utils.progress import Progress, silent
from skipscope.capture import Batch, Loss
from skipscope.capture.one_process import in_one_process, require_no_replicas
from skipscope.capture.state.whole_weights import require_plain
from skipscope.codes import known_codes
from skipscope.diagnosis.check import NEW_WEIGHTS, Stage
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.remedies import Rates, rate_fix
from skipscope.diagnosis.examine import Examination, as_in_training, examine
from skipscope.diagnosis.judge import Judged
from skipscope.errors import InputError
from skipscope.graph import Graph
from skipscope.initialisation.fresh_layers import freshness
from skipscope.initialisation.initialise import Actions, initialise, rescale_head
from skipscope.initialisation.mean_output import are_unchanged, head_outputs, keep_means, means_to_keep
from skipscope.initialisation.plan import RepairPlan, plan
from skipscope.initialisation.residual_graph import ResidualGraph
from skipscope.report.phrases import advice_for
from skipscope.results import Repair
from skipscope.results.records import Change
from skipscope.trials.constant_guess import ConstantGuess
from skipscope.trials.loss_graph import LossGraph
from skipscope.trials.training_setup import TrainingSetup
from skipscope.tuning.rate_search import RUN_STEPS, RateSearch
from skipscope.tuning.repair_advice import (
    HAS_LEARNED,
    ZERO_HEAD,
    ZERO_HEAD_IS_WORSE,
    faults_of_weights,
    rate_limit,
    remaining,
    why_head_was_kept,
)

_BUDGET = 180
"""The steps of each diagnosis. It is enough to give each remedy a whole trial."""
_LEARNED = 0.05
"""A loss that lies so much of the way from a constant guess's to the best possible has been trained."""
_ROUNDING = 1e-5
"""A loss that rises by a smaller fraction has stayed the same."""


@synchronized
def repair(
    model: nn.Module,
    inputs: Any,
    *,
    labels: Any = None,
    loss: Loss | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    scheduler: Any = None,
    steps: int | None = None,
    clip: float | None = None,
    batch_axis: int | None = None,
    ignore: Iterable[str] = (),
    seed: int = 0,
    dry_run: bool = False,
    overwrite_trained: bool = False,
    progress: Progress = silent,
) -> Repair:
    """Give a network that would not train new initial weights, in place.

    Only the values of parameters change, with the running statistics that follow from them. Weights are
    replaced only if they are shown to be as an initialiser left them. They stay as they were if they are not
    the cause, if no new weights earn a better diagnosis, and on any error. Frozen parameters never change.

    Args:
        model: Any module, in the mode in which it will be trained.
        inputs: A tensor, a tuple of arguments, a mapping of keywords or a DataLoader. Scales and biases are
            set on this batch, so it should be real data, preprocessed as for training.
        labels: As for `diagnose`, like `loss`, `scheduler`, `steps` and `clip`.
        optimizer: With it, new weights are kept only if a trial of it confirms them, and a search finds
            the rate that suits them. It is not changed.
        batch_axis: The axis that runs over inputs, where it is not the first.
        ignore: The codes of findings that are not reported, and for which no weights are changed.
        seed: Decides the new weights. The global random state is read to recognise fresh ones, not changed.
        dry_run: Report the changes and the diagnosis that they would earn, but keep the old weights.
        overwrite_trained: Also replace weights that are, or may be, trained.
        progress: Called at each stage.
    """
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise InputError(f"The seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
    ignored = known_codes(ignore)
    require_plain(model, "repair")
    with in_one_process(model):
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
        return _repair(setup, ignored, seed, dry_run, overwrite_trained, progress)


def _repair(
    setup: TrainingSetup,
    ignored: Collection[str],
    seed: int,
    dry_run: bool,
    overwrite_trained: bool,
    progress: Progress,
) -> Repair:
    model = setup.model
    progress("Diagnosing", 0, 3)
    with fork_rng(seed):
        before = examine(measure(setup), ignored=ignored, budget=_BUDGET)
    if reason := _reason_to_leave(before):
        with fork_rng(seed):
            lr = _suitable_rates(setup, before, progress) if before.better_rate else None
        return _result(before, before, (), (reason,), lr, applied=False)

    original = kept = _snapshot(model)
    try:
        progress("Setting weights", 1, 3)
        best, changes, advice = _set_best_weights(setup, before, original, overwrite_trained, seed, progress)
        if changes and not dry_run:
            require_no_replicas(model)
        with fork_rng(seed):
            lr = _suitable_rates(setup, best, progress)
        kept = original if dry_run else {}
    finally:
        _load(model, kept)
    progress("Confirming", 3, 3)
    return _result(before, best, changes, advice, lr, applied=bool(changes) and not dry_run)


def _set_best_weights(
    setup: TrainingSetup,
    before: Examination,
    original: dict[str, Tensor],
    overwrite_trained: bool,
    seed: int,
    progress: Progress,
) -> tuple[Examination, tuple[Change, ...], tuple[str, ...]]:
    """Leave the model with the best weights, old or new. Returns their diagnosis, the changes and advice."""
    model, batch, graph = setup.model, setup.batch, before.measured.graph
    fresh = None if overwrite_trained else freshness(graph, list(model.parameters()))
    locked = fresh.kept if fresh else frozenset()
    usual = plan(ResidualGraph(graph, locked))
    outputs = head_outputs(model, batch, usual, seed) if fresh else {}
    means = means_to_keep(outputs, usual, fresh) if fresh else {}
    old_loss, has_learned = _loss_so_far(setup, before) if fresh else (None, False)

    def does_no_harm() -> bool:
        if old_loss is None:
            return are_unchanged(outputs, head_outputs(model, batch, usual, seed))
        return _loss(measure(setup).get(LossGraph)) <= old_loss + _ROUNDING * abs(old_loss)

    def examined() -> Examination:
        progress("Confirming", 2, 3)
        with fork_rng(seed):
            return examine(measure(setup), ignored=before.judge.ignored, budget=_BUDGET, new_weights=False)

    best, last, chosen, done, is_refused = before, before, original, Actions(), False
    for actions in _attempts(model, batch, graph, locked, usual, before, seed):
        if not _changes(model, original, actions):
            continue
        if has_learned and not does_no_harm():
            is_refused = True
        elif _is_better(last := examined(), best):
            best, chosen, done = last, _snapshot(model), actions
            if not _may_need_weights(best):
                break
    _load(model, chosen)
    if is_refused and not done:
        return before, (), (HAS_LEARNED,)
    # The body is chosen and judged under a usual head, since one of zeros hides how good it has become.
    advice = remaining(model, graph, best if done else last, bool(done), fresh)
    if not done:
        return before, (), advice
    done |= keep_means(means)
    if fresh and fresh.unproven_head and not does_no_harm():
        _load(model, original)
        return before, (), (why_head_was_kept(fresh.unproven_head, has_loss=old_loss is not None),)
    if means:
        with_usual_head, best = best, examined()
        if _severity(best)[0] > _severity(before)[0]:
            _load(model, original)
            return before, (), (ZERO_HEAD_IS_WORSE,)
        if _severity(best) > _severity(with_usual_head):
            advice += (ZERO_HEAD,)
    if not best.trial:
        advice += rate_limit(best.measured.graph)
    return best, _changes(model, original, done), advice


def _reason_to_leave(examined: Examination) -> str | None:
    """Why no new weights are tried, if none are."""
    if not _may_need_weights(examined):
        if examined.verdict == "healthy":
            return "The network is healthy, so it was left as it is."
        return "No fault of the weights was found, so they were left as they are."
    faults = faults_of_weights(examined)
    has_sines = any(
        node.op in ("sin", "cos") and node.outputs[0].weighted for node in examined.measured.graph.nodes
    )
    if has_sines and faults and all(each.code == "chaos" and each.severity != "failing" for each in faults):
        return (
            "A network of sines needs its high frequencies to fit fine detail, and a repair would remove "
            "them, so it was left as it is."
        )
    return None


def _loss_so_far(setup: TrainingSetup, examined: Examination) -> tuple[float | None, bool]:
    """The loss on the batch, if there is one, and whether it is clearly lower than a constant guess's."""
    if setup.batch.labels is None and not examined.measured.graph.loss_values:
        return None, False
    if (losses := measure(setup).get(LossGraph)) is None:
        return None, False
    with fork_rng():
        guess, loss = ConstantGuess(losses, [setup.batch]), _loss(losses)
    has_learned = guess.loss_headroom is not None and loss < guess.mean_loss - _LEARNED * guess.loss_headroom
    return math.inf if math.isnan(loss) else loss, has_learned


def _loss(losses: LossGraph | None) -> float:
    return float(losses().detach()) if losses else math.nan


def _suitable_rates(setup: TrainingSetup, examined: Examination, progress: Progress) -> Rates | None:
    """For the model's present weights and the user's schedule. None if the optimiser's own will do."""
    own, cure = examined.trial, examined.better_rate
    if own is None or own.score is None or setup.planned_steps < RUN_STEPS or _is_mistaken(examined):
        return cure.trial.lr if cure else None
    with as_in_training(measure(setup)) as facts:
        search = RateSearch(facts, progress, decays=False, ratios=(cure or own).trial.lr).run()
    if not search.learns:
        return cure.trial.lr if cure else None
    low, best, high = search.advice()
    suits = own.verdict == "healthy" and low <= next(filter(None, own.trial.lr), 0) <= high
    return None if suits else search.rates(best)


def _is_mistaken(examined: Examination) -> bool:
    """Whether the data, the loss or the wiring has a fault, so that no rate can be judged."""
    checks = (each.check for each in examined.faults if each.severity != "note")
    return any(each.stage <= Stage.MISTAKE and not each.is_repairable for each in checks)


def _result(
    before: Examination,
    after: Examination,
    changes: tuple[Change, ...],
    advice: tuple[str, ...],
    lr: Rates | None,
    *,
    applied: bool,
) -> Repair:
    diagnosis = replace(
        after, faults=tuple(_what_is_left(each, after, lr) for each in after.faults)
    ).diagnosis()
    of_weights = {each.code for each in faults_of_weights(after)}
    others = [each for each in diagnosis.findings if each.severity != "note" and each.code not in of_weights]
    return Repair(
        before=before.diagnosis(),
        after=diagnosis,
        changes=changes,
        applied=applied,
        advice=(*advice, *after.ignored, *(advice_for(each) for each in others)),
        lr=lr,
    )


def _what_is_left(judged: Judged, examined: Examination, lr: Rates | None) -> Judged:
    """New weights are no fix any more, and the search's rates are more exact than those of a remedy."""
    fault = judged.fault.with_fixes(*(each for each in judged.fault.fixes if each != NEW_WEIGHTS))
    if lr and examined.trial and fault.fixes[0].kind == "lr":
        fault = fault.with_values(better=lr, is_searched=True).with_fixes(
            rate_fix(lr, examined.trial.trial.lr)
        )
    return judged._replace(fault=fault)


def _attempts(
    model: nn.Module,
    batch: Batch,
    graph: Graph,
    locked: frozenset[str],
    usual: RepairPlan,
    before: Examination,
    seed: int,
) -> Iterator[Actions]:
    """Change the model, in one way after another."""
    if {each.code for each in before.faults if each.severity != "note"} == {"oversized_head"}:
        yield rescale_head(model, batch, usual, seed)
    yield initialise(model, batch, usual, seed)
    if (rerouted := ResidualGraph(graph, locked, reroute=True)).rerouted:
        yield initialise(model, batch, plan(rerouted), seed)


def writable_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that may be running statistics or singular vectors."""
    buffers = {
        name: each for name, each in model.named_buffers() if each.ndim == 1 and each.is_floating_point()
    }
    return dict(model.named_parameters()) | buffers


def _snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter.detach().to("cpu", copy=True) for name, parameter in writable_tensors(model).items()
    }


def _load(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, parameter in writable_tensors(model).items():
        # The memory may be mapped read-only.
        if name in weights and not torch.equal(parameter.detach().cpu(), weights[name]):
            parameter.data.copy_(weights[name])
    torch.clear_autocast_cache()  # it may hold copies of the old weights


def _changes(model: nn.Module, original: dict[str, Tensor], actions: Actions) -> tuple[Change, ...]:
    return tuple(
        Change(parameter=name, action=actions[id(parameter)][0], reason=actions[id(parameter)][1])
        for name, parameter in writable_tensors(model).items()
        if id(parameter) in actions and not torch.equal(parameter.detach().cpu(), original[name])
    )


def _may_need_weights(examined: Examination) -> bool:
    """Whether they have a fault, or the trial failed and no rate has made it a success."""
    cure = examined.better_rate
    searched_in_vain = examined.remedies.results and not (cure and cure.learns)
    return bool(faults_of_weights(examined) or searched_in_vain)


def _is_better(new: Examination, old: Examination) -> bool:
    """By their trials, each at its best rate, or else by their findings."""
    ours, theirs = (each.better_rate or each.trial for each in (new, old))
    if ours and ours.improves_on(theirs):
        return True
    can_tell = ours and theirs and ours.score is not None and ours.verdict not in (None, "healthy")
    if ours and theirs and can_tell and not ours.is_clearly_better_than(theirs):
        return False
    return _severity(new) < _severity(old)


def _severity(examined: Examination) -> tuple[int, int]:
    """Lower is better. One failing network is no better than another."""
    faults = faults_of_weights(examined)
    if any(each.severity == "failing" for each in faults):
        return 2, 0
    return any(each.severity == "at_risk" for each in faults), len(faults)
