"""Every case in which the judge lets a fault count for less. Each has a case whose result it changes."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from skipscope.capture import LazyTensor
from skipscope.diagnosis.check import Check, Fault, Harm, Message
from skipscope.diagnosis.collectors.blame import Acquittal
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.remedies import Remedies
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.rules.data import input_scale
from skipscope.diagnosis.rules.loss import unbalanced_loss
from skipscope.diagnosis.rules.network import (
    bottleneck,
    dead_units,
    dropout_noise,
    exploding_activations,
    norm_eps,
    oversized_head,
    slow_learning,
    stuck,
    token_collapse,
)
from skipscope.diagnosis.rules.optimiser import low_precision, lr_too_low, not_updated
from skipscope.graph.layers import weight_layer
from skipscope.graph.nodes import ancestors
from skipscope.graph.topology import restores_input
from skipscope.graph.trained import structure, trained_parameters
from skipscope.results.records import Severity
from skipscope.trials.loss_curve import CLEAR_IMPROVEMENT
from skipscope.trials.loss_graph import LossGraph
from skipscope.trials.objective_kind import moving_targets
from skipscope.trials.result import TrialResult

_NORMALISED_RMS = 0.5
"""A norm's output is still of ordinary size from here on."""
_PASSING_EPS = 1
"""With a smaller eps, a norm does not shrink a faint signal."""
_TOLERATED_CHAOS, _CHAOS_MARGIN = 2000, 4
"""MobileNet and Inception start with a nonlinearity coefficient of up to 1,000. The margin is in log-odds."""
_HUGE_GAIN = 8
_SHALLOW_MARGIN = 3

Condition = Callable[..., bool]
"""It takes the fault, and then the facts that its parameters name. Its docstring is the reason."""


class Exemption(NamedTuple):
    applies: Condition
    covers: frozenset[Check | Message | Harm]
    at_most: Severity | None
    """With None, the fault is not reported."""
    case: str | None
    """Its words in `benchmarks/findings.json`. Any other has one in `tests/diagnosis/test_exemptions.py`."""


EXEMPTIONS: list[Exemption] = []


def _exempts(
    *covers: Check | Message | Harm, at_most: Severity | None = None, case: str | None = None
) -> Callable[[Condition], Condition]:
    def add(applies: Condition) -> Condition:
        EXEMPTIONS.append(Exemption(applies, frozenset(covers), at_most, case))
        return applies

    return add


OVERRULED_BY_LEARNING = (
    dead_units.MOSTLY_OFF,
    low_precision.LOST_EPS,
    unbalanced_loss.STIFF,
    bottleneck.NARROW,
    stuck.NIL,
)
"""A watched run with one of these is judged again if it learns."""


def _fails(trial: TrialResult | None) -> bool:
    return trial is not None and trial.fails


@_exempts(Harm.DEGREE, case="stock cait_xxs24_224")
@_exempts(oversized_head.CHECK, at_most="note", case="survey residual 31")
def weights_acquitted(fault: Fault, acquittal: Acquittal) -> bool:
    """The set-up learns with these weights, at its own rate or at another."""
    return True


@_exempts(dead_units.MOSTLY_OFF, low_precision.LOST_EPS, unbalanced_loss.STIFF)
def trial_learns(fault: Fault, trial: TrialResult) -> bool:
    """The fault would stop most runs, but the trial learns."""
    return trial.learns


@_exempts(unbalanced_loss.DECAY)
def steps_lost_in_eps(fault: Fault, optimization: Optimization) -> bool:
    """The weights only decay because a large `eps` has swallowed the steps that the gradient would make."""
    return optimization.largest("eps") > lr_too_low.LARGEST_EPS


@_exempts(exploding_activations.CHECK, dead_units.FEW, token_collapse.DEEP_POST_NORM)
def trained_weights(fault: Fault, network: Network) -> bool:
    """The weights are trained, so they have got past the faults of a start, and are confident by design."""
    return network.is_trained


@_exempts(input_scale.CHECK)
def trained_on_these_inputs(fault: Fault, network: Network, trial: TrialResult | None) -> bool:
    """Trained weights have adapted to the scale of their inputs."""
    return network.is_trained and not _fails(trial)


@_exempts(not_updated.LEFT_OUT, not_updated.RATE_ZERO, stuck.CUT_OFF, at_most="note")
def backbone_left_alone(fault: Fault, network: Network, trial: TrialResult | None) -> bool:
    """The weights that stay are a trained backbone, which is probably left alone on purpose."""
    is_backbone = set(fault.values["names"]) <= trained_parameters(network.graph)
    return fault.values["may_be_meant"] and is_backbone and not _fails(trial)


@_exempts(stuck.CUT_OFF)
def target_network(fault: Fault) -> bool:
    """The weights are much like some that learn, as a target network's or a teacher's are."""
    cut, learning = fault.values["weights"], fault.values["learning"]
    if len(cut) < 2 or not Counter(each.shape for each in cut) <= Counter(each.shape for each in learning):
        return False
    if any(isinstance(each.tensor, LazyTensor) for each in cut):
        return True
    largest = max((each.tensor for each in cut), key=torch.numel).detach()
    twins = (each.tensor.detach() for each in learning if each.shape == largest.shape)
    return any(
        torch.cosine_similarity(each.flatten().float(), largest.flatten().float(), 0) > 1 / 2
        for each in twins
    )


@_exempts(not_updated.LEFT_OUT, at_most="note")
def target_not_detached(fault: Fault, network: Network) -> bool:
    """The weights only make the targets, as a target network's do. Their gradient is wasted, and harmless."""
    behind = ancestors(moving_targets(LossGraph(network.graph, {})))
    return set(fault.values["names"]) <= {each.parameter for each in behind} and fault.harm != Harm.FATAL


@_exempts(oversized_head.CHECK)
def trained_head(fault: Fault, network: Network) -> bool:
    """A trained head is confident by design."""
    assert network.head
    found = None if isinstance(network.head.weight, LazyTensor) else structure(network.head.weight)
    return found == "trained" or (network.is_trained and found is not None)


@_exempts(bottleneck.NARROW, case="stock vae_two_latents")
def narrow_code(fault: Fault, network: Network) -> bool:
    """The model is to restore its input, or draws its code at random. A narrow code is then its purpose."""
    samples = any(node.op in ("randn", "randn_like", "normal") for node in network.graph.nodes)
    return fault.values["kept"] > 1 and (samples or restores_input(network.graph))


@_exempts(bottleneck.NARROW, at_most="note")
def narrow_but_learns(fault: Fault, trial: TrialResult) -> bool:
    """A few numbers of each input are enough to predict much of its target."""
    return trial.learns and (trial.relative_improvement or 0) > CLEAR_IMPROVEMENT


@_exempts(norm_eps.CHECK, at_most="note")
def eps_compensated(fault: Fault, risk: Risk, trial: TrialResult | None) -> bool:
    """The signal comes through the norms at an ordinary size, or no smaller than it would without them."""
    is_ordinary = all(row.rms >= _NORMALISED_RMS for row in fault.values["rows"])
    is_passed_on = fault.values["largest"] < _PASSING_EPS and not _fails(trial)
    return risk.verdict == "healthy" and (is_ordinary or is_passed_on)


@_exempts(dropout_noise.CHECK)
def dropout_in_branches(fault: Fault, network: Network, trial: TrialResult | None) -> bool:
    """Skip connections carry the signal round the dropouts, whose noise training outgrows."""
    return network.has_mild_dropout and network.has_skips and not _fails(trial)


@_exempts(slow_learning.CHECK, case="survey convolutional 44")
def shallow(fault: Fault, network: Network, blame: Blame, remedies: Remedies | None) -> bool:
    """A shallow network only needs more steps, unless its score is high and a remedy helps."""
    tried_in_vain = remedies is not None and bool(remedies.results) and not remedies.cure
    return network.is_shallow and (blame.score <= _SHALLOW_MARGIN or tried_in_vain)


def _tolerates_chaos(network: Network, response: Response, blame: Blame, trial: TrialResult | None) -> bool:
    """It must be the only risk, by far: networks that are also slow or narrow fail in the survey."""
    kinds = [each.is_convolution for each in filter(None, map(weight_layer, network.graph.rows))]
    is_moderate = (response.nlc or 0) < _TOLERATED_CHAOS and blame.without_chaos < -_CHAOS_MARGIN
    is_usual = network.is_normalised and sum(kinds) > len(kinds) / 2
    return is_usual and is_moderate and not (blame.is_proven or _fails(trial))


@_exempts(Harm.DEGREE, at_most="note", case="stock efficientnet_b0")
def normalised_convolutions(
    fault: Fault, network: Network, response: Response, blame: Blame, trial: TrialResult | None
) -> bool:
    """Normalised convolutional networks start chaotic, and train: single pixels are not how images differ."""
    is_residual = network.bypassed_share > 1 / 2
    return (is_residual or blame.verdict != "failing") and _tolerates_chaos(network, response, blame, trial)


@_exempts(oversized_head.CHECK, at_most="note", case="stock inception_v3_torchvision")
def head_after_chaos(fault: Fault, facts: Facts) -> bool:
    """The head of a normalised convolutional network, such as Inception, magnifies only a little."""
    return fault.values["gain"] < _HUGE_GAIN and bool(facts.call(normalised_convolutions, fault))


@_exempts(Harm.DEGREE, at_most="at_risk", case="stock deeplabv3_plus")
def plain_normalised_convolutions(
    fault: Fault, network: Network, response: Response, blame: Blame, trial: TrialResult | None
) -> bool:
    """Normalised convolutional networks that start chaotic train without skip connections too, but slowly."""
    return _tolerates_chaos(network, response, blame, trial)


@_exempts(Harm.DEGREE, at_most="at_risk")
def residual_chaos(fault: Fault, network: Network, blame: Blame, trial: TrialResult | None) -> bool:
    """Chaos is a residual network's only fault. ResNet-152 starts so, and trains given a warm-up."""
    only_chaos = blame.score < blame.contributions.get("log_nlc", 0) - _CHAOS_MARGIN
    return only_chaos and network.has_skips and not _fails(trial)
