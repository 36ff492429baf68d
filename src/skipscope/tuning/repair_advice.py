"""What a repair says: which faults are the weights' own, why weights were kept, and what else to do."""

from __future__ import annotations

import math

from torch import nn

from skipscope.diagnosis.check import NEW_WEIGHTS
from skipscope.diagnosis.collectors.remedies import rate_at
from skipscope.diagnosis.examine import Examination
from skipscope.diagnosis.judge import Judged
from skipscope.graph import Graph, Node, ops
from skipscope.graph.layers import recurrent_cells
from skipscope.initialisation.fresh_layers import Freshness
from skipscope.initialisation.residual_graph import ResidualGraph
from skipscope.initialisation.writable_layers import layer_at
from skipscope.measurement.angles import root_mean_square as rms

_NO_BETTER = "No new weights did better, so the old ones were kept."
_OVERWRITE = "pass overwrite_trained=True (--overwrite-trained on the command line)"
HAS_LEARNED = (
    "The network already beats a constant guess on these labels, and new weights raised its loss, so the "
    f"old ones were kept. To replace them, {_OVERWRITE}."
)
ZERO_HEAD = (
    "The new head is zero, since the old one may have learned its mean output. That slows the first steps. "
    f"For a head of the usual size, start from the old weights and {_OVERWRITE}."
)
ZERO_HEAD_IS_WORSE = (
    "The weights were kept. The head may have learned its mean output, and with a head of zeros that keeps "
    f"it, the network would learn more slowly than now. If it has never been trained, {_OVERWRITE}."
)
_STACK_RATE = 0.03
"""Adam's highest rate for a repaired plain stack, times the summed gains of its layers. It is empirical."""
_LOW_CUSTOMARY_RATE = 3e-4


def faults_of_weights(examined: Examination) -> list[Judged]:
    """Those that other weights might cure. Without a trial, these may make up for the inputs' scale.

    Chaos counts even as a note, since the network starts much faster without it.
    """
    counted = (each for each in examined.faults if each.severity != "note" or each.code == "chaos")
    repairable = (each for each in counted if each.check.is_repairable)
    return [each for each in repairable if each.check.subject == "network" or examined.trial is None]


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


def _why_kept(fresh: Freshness) -> str:
    return (
        f"{len(fresh.kept)} of the parameters were kept, since {fresh.doubtful} may be trained: it cannot be "
        f"shown to hold its initial values. To replace them, {_OVERWRITE}."
    )


def why_head_was_kept(name: str, has_loss: bool) -> str:
    effect, proof = ("raised the loss", "") if has_loss else ("changed the outputs", "give labels or ")
    return (
        f"{name} may be trained: it has too few numbers to show otherwise. New weights {effect}, so the old "
        f"ones were kept. To replace them, {proof}{_OVERWRITE}."
    )


def rate_limit(graph: Graph) -> tuple[str, ...]:
    """For new weights that no trial has confirmed: the rate, if they need a lower one than is customary.

    Each layer of a plain stack adds to the effect of a step, and the more so the more the model multiplies
    its output, as SIREN does by 30.
    """
    residual = ResidualGraph(graph, ())
    main = [each for each in residual.layers if each.output in residual.main and each.kind == "linear"]
    filters = [each.filters for each in main[1:-1] if each.weight]
    total = sum(1 / (size * math.sqrt(each[0].numel())) for each in filters if (size := rms(each)))
    if total * _LOW_CUSTOMARY_RATE <= _STACK_RATE:
        return ()
    rate = rate_at(math.floor(2 * math.log10(_STACK_RATE / total)))
    return (
        f"Train with a low rate, about {rate:g} under Adam: at a customary one, the first steps undo the new "
        "weights. Pass optimizer= to have a rate searched for.",
    )


def remaining(
    model: nn.Module, graph: Graph, last: Examination, improved: bool, fresh: Freshness | None
) -> tuple[str, ...]:
    """What stands between the last weights tried and a healthy network."""
    codes = {each.code for each in faults_of_weights(last)}
    faults = [each for each in last.diagnosis().findings if each.code in codes]
    kept = [_why_kept(fresh)] if fresh and fresh.doubtful else []
    if bottlenecks := [finding for finding in faults if finding.code == "bottleneck"]:
        changes = [f"The architecture has to change at {each.layer}. {each.remedy}" for each in bottlenecks]
        return (*changes, *kept)
    advice = list(kept) if kept or improved else [_NO_BETTER]
    if not faults:
        return tuple(advice)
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
    elif all(fix.kind != NEW_WEIGHTS.kind for fix in faults[0].fixes) and faults[0].code not in (
        "norm_eps",
        "input_scale",
    ):
        advice.append(f"What remains at {faults[0].layer} needs a change of code. {faults[0].remedy}")
    elif not kept:
        change = _ARCHITECTURE.get(faults[0].code, _WITH_SKIPS if last.measured.has_skips else _SKIPS)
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
