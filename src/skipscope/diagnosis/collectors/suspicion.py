"""Whether the initial weights are under suspicion, before any remedy has been tried."""

import math
from dataclasses import dataclass

from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Passes
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.diagnosis.facts import Facts

_CERTAIN = 5.0
"""The least score where a trial has decided."""
_HUGE_OUTPUTS = 20
_FAINT_ANGLE, _FAINT_RMS, _FAINT_GRADIENT = math.radians(1), 0.01, 1e-4


@dataclass(frozen=True)
class Blame(Risk):
    """The weights are at fault. The rules of depth need this fact, and say which fault it is."""

    is_proven: bool
    """A trial says so, and not only the risk score."""

    @classmethod
    def proven(cls, risk: Risk) -> "Blame":
        return cls(risk.features, max(risk.score, _CERTAIN), is_proven=True)


def suspicion(facts: Facts, *, has_failed: bool) -> Blame | None:
    """Once a trial has failed for no known reason, plain signs count whatever the risk score says."""
    network, risk = facts[Network], facts[Risk]
    has_signs = _has_huge_outputs(network) if facts.get(Passes) else has_degenerate_features(network)
    if has_failed and has_signs:
        return Blame.proven(risk)
    return None if risk.verdict == "healthy" else Blame(risk.features, risk.score, is_proven=False)


def has_degenerate_features(network: Network) -> bool:
    """Whether the rows alone show a fault of depth, for a model whose response cannot be probed."""
    last = network.body[-1]
    is_lost = last.angle < _FAINT_ANGLE or last.rms < _FAINT_RMS or network.saturated_row is not None
    # A single example has no angle to another.
    is_lost |= network.graph.inputs == 1 and (network.body[0].grad_rms or 0) < _FAINT_GRADIENT * (
        last.grad_rms or 0
    )
    return _has_huge_outputs(network) or (is_lost and not network.is_trained)


def _has_huge_outputs(network: Network) -> bool:
    return not network.is_trained and max(network.body[-1].rms, network.last_row.rms) > _HUGE_OUTPUTS
