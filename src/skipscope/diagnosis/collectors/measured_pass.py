"""The first pass of a diagnosis, from which most facts follow."""

from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from skipscope._utils.global_state import fork_rng, paused_gc
from skipscope.diagnosis.collectors.held_signals import HeldSignals
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Objective, Passes
from skipscope.diagnosis.collectors.response import Probe, Response, held_features
from skipscope.diagnosis.collectors.risk import risk_score
from skipscope.diagnosis.facts import Facts, collector
from skipscope.graph import Graph, Value, trained
from skipscope.measurement import measure_graph
from skipscope.measurement.loss import total_of
from skipscope.trials.constant_guess import ConstantGuess
from skipscope.trials.loss_graph import LossGraph, predictions_behind
from skipscope.trials.objective_kind import ObjectiveKind, kind_of
from skipscope.trials.training_setup import TrainingSetup

_LAST_WEIGHTS = 0.2
"""More weights only make an update larger. If this fraction's is enough, the others' need not be found."""
_MOST_INPUTS = 256
"""The angles of so many inputs are far more exact than a verdict needs."""


@dataclass(frozen=True)
class Signals:
    numbers: dict[Value, Tensor]
    """Those of the output and the features, where the measured pass has kept them."""


@dataclass(frozen=True)
class RecordedLoss:
    """The operations of a pass's loss, which may or may not give its value again."""

    losses: LossGraph
    value: float


def measure(setup: TrainingSetup, *, is_trained: bool | None = None) -> Facts:
    """The probe and the loss's rules read this pass, unless it has let go of what they need."""
    state, held = setup.saved_state(), HeldSignals()
    with paused_gc(), state.restored(), torch.inference_mode(False), torch.enable_grad():
        profile, graph = measure_graph(
            setup.model, setup.batch, setup.loss, observer=held, most_inputs=_MOST_INPUTS
        )
        network = Network(profile, graph, trained.is_trained(graph) if is_trained is None else is_trained)
        passes, objective = Passes(setup, graph, state), Objective.of(setup, graph)
        facts = Facts(setup, setup.batch, network, passes, objective, _signals(network, held))
        if objective:
            whole = graph.through_loss(objective.loss) if objective.loss and graph.through_loss else graph
            facts.add(_recorded_loss(whole, held))
            del whole
        probe = Probe.of(passes, network) if network.is_finite else None
        first = probe.response(held, 1.0 if setup.optimizers else _LAST_WEIGHTS) if probe else None
        graph.release()
        del held
    facts.add(probe and _whole_response(probe, first, network))
    return facts


def _signals(network: Network, held: HeldSignals) -> Signals:
    output, features = held.tensors([network.graph.output]) or {}, held_features(held, network.features)
    found = output | ({} if features is None else {network.features: features})
    return Signals({value: tensor.detach() for value, tensor in found.items()})


def _whole_response(probe: Probe, first: tuple[Response, Tensor] | None, network: Network) -> Response | None:
    """`first` is from the measured pass, in which not all weights may have counted."""
    response, is_whole = first and probe.with_noise(*first), bool(probe.passes.setup.optimizers)
    if response and (not probe.has_frozen_weights if is_whole else risk_score(network, response).score <= 0):
        return response
    whole = probe.in_new_pass()
    if whole and response:
        return replace(whole[0], signal_fraction=response.signal_fraction)
    return whole and probe.with_noise(*whole)


def _recorded_loss(graph: Graph, held: HeldSignals) -> RecordedLoss | None:
    """None if the predictions have not been kept."""
    if (numbers := held.tensors(predictions_behind(graph.loss_values))) is None or not graph.losses:
        return None
    released = replace(graph)
    released.release()
    return RecordedLoss(LossGraph(released, numbers), float(total_of(graph.losses).detach()))


@collector
def loss_graph(objective: Objective, recorded: RecordedLoss | None, facts: Facts) -> LossGraph | None:
    """None for a loss that cannot be run again."""
    if recorded is None:
        passes = facts[Passes]
        held = HeldSignals(
            {each.node.key for each in predictions_behind(passes.graph.objectives) if each.node}
        )
        with passes.preserved():
            graph = passes.record(grad=True, loss=objective.loss, observer=held)
            recorded = _recorded_loss(graph, held)
            graph.release()
    return recorded.losses if recorded and recorded.losses.reproduces(recorded.value) else None


@collector
def objective_kind(network: Network, setup: TrainingSetup | None) -> ObjectiveKind:
    return (setup and setup.known_kind) or kind_of(network.graph)


@collector
def constant_guess(losses: LossGraph, setup: TrainingSetup, kind: ObjectiveKind) -> ConstantGuess | None:
    """None where it is no baseline: the targets move, say, or a constant is the collapse itself."""
    if not kind.must_beat_constant:
        return None
    with fork_rng(), closing(setup.batches()) as batches:
        return ConstantGuess(losses, batches)
