"""Whether the initial weights are at fault. Trials decide that, or else the risk score."""

import math

import torch

from skipscope.capture import preserved
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Passes
from skipscope.diagnosis.collectors.remedies import Remedies
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.diagnosis.collectors.suspicion import Blame, suspicion
from skipscope.diagnosis.facts import Facts
from skipscope.graph.layers import norm
from skipscope.trials.result import TrialResult

_FAINT_ANGLE, _OPEN_GAIN = math.radians(0.5), 0.03
"""Adam brings a gain to about this size within a hundred steps."""


class Acquittal:
    """The weights have been shown not to be at fault."""


def blame_or_acquittal(facts: Facts, *, is_unexplained: bool = False) -> Blame | Acquittal | None:
    """`is_unexplained` says that the trial has failed, and no mistake explains it."""
    own, remedies = facts.get(TrialResult), facts.get(Remedies) or Remedies()
    blame, cure = suspicion(facts, has_failed=is_unexplained), remedies.cure
    if own is None:
        return Acquittal() if _opens_in_training(facts) else blame
    if cure and cure.trial.new_weights:
        return Blame.proven(facts[Risk])
    if cure:  # outputs that are far too large remain a fault, even where a lower rate gets round them
        return blame if blame and blame.dominated_by("logit_scale") else Acquittal()
    is_doubtful = blame is not None and blame.verdict == "at_risk"
    tried_in_vain = is_doubtful and any(each.trial.new_weights for each in remedies.results)
    return Acquittal() if own.learns or (own.has_sound_end and not own.fails) or tried_in_vain else blame


def _opens_in_training(facts: Facts) -> bool:
    """Whether a faint output is sound once its branches' tiny gains have grown, as in a few steps they do."""
    network, passes = facts[Network], facts.get(Passes)
    if passes is None or _is_sound(facts):
        return False
    gains = {
        value.tensor
        for node in network.graph.nodes
        if not node.trunk and node.outputs[0].signal and (node.op == "mul" or norm(node))
        for value in [each for each in node.inputs if each.parameter][:1]
        if value.tensor is not None
        and value.tensor.requires_grad
        and value.tensor.abs().max() < _OPEN_GAIN / 3
    }
    if not gains:
        return False
    with preserved(passes.setup.model):
        for gain in gains:
            gain.data = torch.full_like(gain, _OPEN_GAIN)
        return _is_sound(measure(passes.setup, is_trained=network.is_trained))


def _is_sound(facts: Facts) -> bool:
    return facts[Risk].verdict == "healthy" and facts[Network].body[-1].angle > _FAINT_ANGLE
