"""Tries repairs from the mildest up, and keeps the first that a new diagnosis confirms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope.capture import Batch, Loss, preserved
from skipscope.capture.whole_weights import require_plain
from skipscope.diagnosis.diagnose import Examination, as_in_training, examine
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import REPAIR
from skipscope.diagnosis.profiled_graph import ProfiledGraph
from skipscope.diagnosis.rate_search import RUN_STEPS, RateSearch
from skipscope.diagnosis.remedies import Rates
from skipscope.diagnosis.training_setup import TrainingSetup
from skipscope.errors import InputError
from skipscope.global_state import fork_rng, synchronized
from skipscope.graph import Graph, Node, ops
from skipscope.graph.layers import recurrent_cells
from skipscope.graph.trained import trained_parameters
from skipscope.measurement.profile import measure_graph
from skipscope.progress import Progress, silent
from skipscope.records import Change, Finding
from skipscope.repairing.initialise import Actions, initialise, rescale_head
from skipscope.repairing.plan import STALE_STATISTICS, plan
from skipscope.repairing.residual_graph import ResidualGraph
from skipscope.repairing.writable_layers import layer_at
from skipscope.report import Diagnosis, Repair
from skipscope.report.phrases import RATE_CODES, advice_for, rates, with_rate_remedy

_BUDGET = 180
"""The steps of each diagnosis. It is enough to give each remedy a whole trial."""
_NO_BETTER = "No new weights did better, so the old ones were kept."
_TRAIN_FIRST = (
    "Train for about 50 steps before you evaluate the network or freeze its norms. BatchNorm's running "
    "statistics need that long to follow the new weights."
)
_NOT_OF_WEIGHTS = {
    *(
        "bad_data",
        "target_scale",
        "not_updated",
        "low_precision",
        "batch_mixing",
        "label_leak",
        "eval_mismatch",
    ),
    *("loss_mismatch", "loss_broadcast", "unbalanced_loss", "lr_too_high", "lr_too_low", "not_learning"),
}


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
    seed: int = 0,
    dry_run: bool = False,
    overwrite_trained: bool = False,
    progress: Progress = silent,
) -> Repair:
    """Give a network that would not train new initial weights, in place.

    Only the values of parameters change. They stay as they were if they are not the cause, if no new
    weights earn a better diagnosis, and on any error. Frozen parameters never change.

    Args:
        model: Any module, in the mode in which it will be trained.
        inputs: A tensor, a tuple of arguments, a mapping of keywords or a DataLoader. Scales and biases are
            set on this batch, so it should be real data, preprocessed as for training.
        labels: As for `diagnose`, like `loss`, `scheduler`, `steps` and `clip`.
        optimizer: With it, new weights are kept only if a trial of it confirms them, and a search finds
            the rate that suits them. It is not changed.
        batch_axis: The axis that runs over inputs, where it is not the first.
        seed: Decides the new weights. The global random state is neither used nor changed.
        dry_run: Report the changes and the diagnosis that they would earn, but keep the old weights.
        overwrite_trained: Also replace weights that look trained.
        progress: Called at each stage.
    """
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise InputError(f"The seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
    require_plain(model, "repair")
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
    progress("Diagnosing", 0, 3)
    with fork_rng(seed):
        before = examine(setup, budget=_BUDGET)
    if not _may_need_weights(before):
        reason = "The weights are not the cause, so they were left as they are."
        if before.diagnosis.verdict == "healthy":
            reason = "The network is healthy, so it was left as it is."
        with fork_rng(seed):
            lr = _suitable_rates(setup, before, progress) if before.better_rate else None
        return _result(before, before, (), (reason,), lr, applied=False)

    batch, graph = setup.batch, before.graph
    locked = frozenset() if overwrite_trained else trained_parameters(graph, _cross_entropy(setup, before))
    original = _snapshot(model)
    best, after, chosen, kept = before, before, original, original
    changes: tuple[Change, ...] = ()
    try:
        progress("Setting weights", 1, 3)
        for actions in _attempts(model, batch, graph, locked, before.diagnosis, seed):
            progress("Confirming", 2, 3)
            if tried := _changes(model, original, actions):
                with fork_rng(seed):
                    after = examine(setup, budget=_BUDGET, new_weights=False)
                if _is_better(after, best):
                    best, changes = after, tried
                    chosen = original if dry_run and not setup.optimizers else _snapshot(model)
            if not _may_need_weights(best):
                break
        _load(model, chosen)
        with fork_rng(seed):
            lr = _suitable_rates(setup, best, progress)
        kept = original if dry_run else chosen
    finally:
        _load(model, kept)
    progress("Confirming", 3, 3)
    advice = _advice(model, graph, (best if changes else after).diagnosis, bool(changes), locked)
    if any(STALE_STATISTICS in change.reason for change in changes):
        advice += (_TRAIN_FIRST,)
    return _result(before, best, changes, advice, lr, applied=bool(changes) and not dry_run)


def _cross_entropy(setup: TrainingSetup, examined: Examination) -> float | None:
    """That of the output with the labels, whatever the loss that is trained on."""
    labels = setup.batch.labels
    if labels is None:
        return None
    if not examined.graph.loss_values:
        return examined.diagnosis.measured.loss
    if labels.ndim != 1 or labels.is_floating_point():
        return None
    with preserved(setup.model, setup.batch.objects):
        profile, graph = measure_graph(setup.model, setup.batch)
    return None if graph.loss_values else profile.loss


def _suitable_rates(setup: TrainingSetup, examined: Examination, progress: Progress) -> Rates | None:
    """For the model's present weights and the user's schedule. None if the optimiser's own will do."""
    own, cure = examined.trace, examined.better_rate
    if (
        own is None
        or own.score is None
        or setup.planned_steps < RUN_STEPS
        or _is_mistaken(examined.diagnosis)
    ):
        return cure.trial.lr if cure else None
    with as_in_training(Evidence.of(setup)) as evidence:
        search = RateSearch(evidence, progress, decays=False, ratios=(cure or own).trial.lr).run()
    if not search.learns:
        return cure.trial.lr if cure else None
    low, best, high = search.advice()
    suits = own.verdict == "healthy" and low <= next(filter(None, own.trial.lr), 0) <= high
    return None if suits else search.rates(best)


def _is_mistaken(diagnosis: Diagnosis) -> bool:
    """Whether the data, the loss or the wiring has a fault, so that no rate can be judged."""
    mistakes = _NOT_OF_WEIGHTS - {*RATE_CODES, "not_learning"}
    return any(each.code in mistakes and each.severity != "note" for each in diagnosis.findings)


def _result(
    before: Examination,
    after: Examination,
    changes: tuple[Change, ...],
    advice: tuple[str, ...],
    lr: Rates | None,
    *,
    applied: bool,
) -> Repair:
    diagnosis = after.diagnosis
    if lr and after.better_rate:  # the search is more exact than the remedy that the diagnosis tried
        diagnosis = with_rate_remedy(diagnosis, f"Use a rate of about {rates(lr)}.")
    of_weights = _faults_of_weights(diagnosis)
    others = [each for each in diagnosis.findings if each.severity != "note" and each not in of_weights]
    return Repair(
        before=before.diagnosis,
        after=diagnosis,
        changes=changes,
        applied=applied,
        advice=(*advice, *(advice_for(each) for each in others)),
        lr=lr,
    )


def _attempts(
    model: nn.Module, batch: Batch, graph: Graph, locked: frozenset[str], before: Diagnosis, seed: int
) -> Iterator[Actions]:
    """Change the model, in one way after another."""
    usual = plan(ResidualGraph(graph, locked))
    if {finding.code for finding in before.findings if finding.severity != "note"} == {"oversized_head"}:
        yield rescale_head(model, batch, usual, seed)
    yield initialise(model, batch, usual, seed)
    if (rerouted := ResidualGraph(graph, locked, reroute=True)).rerouted:
        yield initialise(model, batch, plan(rerouted), seed)


def _snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.named_parameters()}


def _load(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    torch.clear_autocast_cache()  # it may hold copies of the old weights


def _changes(model: nn.Module, original: dict[str, Tensor], actions: Actions) -> tuple[Change, ...]:
    return tuple(
        Change(parameter=name, action=actions[id(parameter)][0], reason=actions[id(parameter)][1])
        for name, parameter in model.named_parameters()
        if id(parameter) in actions and not torch.equal(parameter.detach().cpu(), original[name])
    )


def _faults_of_weights(diagnosis: Diagnosis) -> list[Finding]:
    """Those that other weights might cure. Without a trial, these may make up for the inputs' scale.

    Chaos counts even as a note, since the network starts much faster without it.
    """
    others = _NOT_OF_WEIGHTS | ({"input_scale"} if diagnosis.trial else set())
    counted = (each for each in diagnosis.findings if each.severity != "note" or each.code == "chaos")
    return [each for each in counted if each.code not in others]


def _may_need_weights(examined: Examination) -> bool:
    """Whether they have a fault, or the trial failed and no rate has made it a success."""
    cure = examined.better_rate
    searched_in_vain = examined.diagnosis.remedy_trials and not (cure and cure.verdict == "healthy")
    return bool(_faults_of_weights(examined.diagnosis) or searched_in_vain)


def _is_better(new: Examination, old: Examination) -> bool:
    """By their trials, each at its best rate, or else by their findings."""
    ours, theirs = (each.better_rate or each.trace for each in (new, old))
    if ours and ours.improves_on(theirs):
        return True
    can_tell = ours and theirs and ours.score is not None and ours.verdict not in (None, "healthy")
    if ours and theirs and can_tell and not ours.is_clearly_better_than(theirs):
        return False
    return _severity(new.diagnosis) < _severity(old.diagnosis)


def _severity(diagnosis: Diagnosis) -> tuple[int, int]:
    """Lower is better. One failing network is no better than another."""
    faults = _faults_of_weights(diagnosis)
    if any(each.severity == "failing" for each in faults):
        return 2, 0
    return any(each.severity == "at_risk" for each in faults), len(faults)


def _unsupported_weights(graph: Graph) -> list[tuple[Node, str]]:
    """The weight matrices that meet a signal in an operation that is no layer known to the repair."""
    return [
        (node, min(value.parameters))
        for node in graph.nodes
        if node.outputs[0].signal and node.op not in ops.ELEMENTWISE | ops.MOVES | {"cat", "stack"}
        if not (layer_at(node, ()) or recurrent_cells(node) or "attention" in node.op)
        for value in node.inputs
        if value.parameters and len(value.shape) > 1
    ]


def _advice(
    model: nn.Module, graph: Graph, last: Diagnosis, improved: bool, locked: frozenset[str]
) -> tuple[str, ...]:
    """What stands between the last weights tried and a healthy network."""
    faults = _faults_of_weights(last)
    if not faults:
        return () if improved else (_NO_BETTER,)
    if bottlenecks := [finding for finding in faults if finding.code == "bottleneck"]:
        return tuple(f"The architecture has to change at {each.layer}. {each.remedy}" for each in bottlenecks)
    advice = [] if improved else [_NO_BETTER]
    if locked:
        advice.append(
            f"{len(locked)} parameters look trained, or feed trained layers, and were kept. To replace them "
            "too, pass overwrite_trained=True (--overwrite-trained on the command line)."
        )
    if frozen := [name for name, parameter in model.named_parameters() if not parameter.requires_grad]:
        advice.append(
            f"Frozen parameters were kept ({len(frozen)}, from {frozen[0]} on). To have them set, "
            "repair first and freeze afterwards."
        )
    if unsupported := _unsupported_weights(graph):
        node, name = unsupported[0]
        advice.append(
            f"A repair cannot set weights that are used as {node.op} uses {name}, so {len(unsupported)} "
            "kept their values. Initialise them yourself, or write those layers with F.linear."
        )
    elif REPAIR not in faults[0].remedy and faults[0].code not in ("norm_eps", "input_scale"):
        advice.append(f"What remains at {faults[0].layer} needs a change of code. {faults[0].remedy}")
    elif not locked:
        has_skips = ProfiledGraph(last.measured, graph).has_skips
        change = _ARCHITECTURE.get(faults[0].code, _WITH_SKIPS if has_skips else _SKIPS)
        advice.append(f"What remains at {faults[0].layer} needs a change of architecture: {change}.")
    return tuple(advice)


_SKIPS = "add skip connections, x + f(x), around the layers up to there, or use fewer layers or less dropout"
_WITH_SKIPS = "keep the norms and activations inside the branches, or use fewer blocks or less dropout"
_ARCHITECTURE = {
    "norm_eps": "give the normalisation a small eps, such as 1e-5",
    "open_gates": "give each gate a bias, so that it can start closed",
    "dead_units": "give the layer a bias, or an activation that has a slope everywhere",
    "stuck": "let a gradient through, by a smooth activation",
    "input_scale": "standardise the inputs",
    "oversized_head": "end the network with a linear layer of its own, and do not scale its output up",
}
