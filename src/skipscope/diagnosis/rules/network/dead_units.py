"""A ReLU on the trunk lets no gradient pass, or may not with another seed.

- All or nearly all of its units are off for every input.
- It has only one or two units, which other seeds leave off for every input.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.graph.layers import NORMS
from skipscope.graph.topology import numbers_per_input
from skipscope.results.records import Layer

CHECK = Check(__name__, Stage.MISTAKE, after="not_updated", explains_all=True, is_repairable=True)
_OFF = (
    "{{ dead|percent }} of the units of {{ row|layer }} are off for every input, because {{ before|name }} "
    "keeps them below {{ 'zero' if row.dead is not none else 'its threshold' }}."
)
_REVIVE = "{{ 'remove this activation' if has_few else \"set that layer's bias to 0\" }}."
ALL_OFF = Message(Harm.FATAL, f"{_OFF} No gradient passes.", _REVIVE, (NEW_WEIGHTS, EDIT))
MOSTLY_OFF = Message(Harm.DEGREE, f"{_OFF} Hardly any gradient passes.", _REVIVE, (NEW_WEIGHTS, EDIT))
FEW = Message(
    Harm.LATENT,
    "The ReLU at {{ row|layer }} has only {{ units|plural('unit') }}. It is active with these weights, but "
    "with other seeds it is always off, and nothing learns.",
    "Remove it, or use softplus for a positive output. skipscope.seed_risk counts the seeds.",
)

_HARD_RELUS = {"relu", "relu6", "hardtanh", "clamp", "clamp_min"}
_THRESHOLDS = {"threshold", "hardshrink", "softshrink"}
_MOSTLY_DEAD = 0.9
"""Deep ReLU networks that train have up to about half of their units dead."""
_FEW_UNITS, _NARROW = 2, 4
"""So few units are dead for every input in a good fraction of seeds, and so few are often all negative."""
_COLLAPSED_ANGLE = 1e-3
"""At this angle in radians every input switches the same units off."""


class _Activation(NamedTuple):
    row: Layer
    before: Layer
    units: float
    dead: float

    def off(self, message: Message, network: Network, risk: Risk) -> Fault | None:
        """None where all inputs look alike, since units are then dead as an effect."""
        earlier = [
            each for each in network.body if network.depths[each.name] < network.depths[self.before.name]
        ]
        if (
            self.units > _NARROW
            and earlier
            and earlier[-1].angle < _COLLAPSED_ANGLE
            and risk.verdict == "failing"
        ):
            return None
        return message.at(self.row, dead=self.dead, before=self.before, has_few=self.units <= _FEW_UNITS)

    @property
    def is_silent(self) -> bool:
        return self.dead == 1 and self.row.op in _HARD_RELUS | _THRESHOLDS

    @property
    def is_mostly_off(self) -> bool:
        return self.dead >= _MOSTLY_DEAD and (self.row.op in _HARD_RELUS or self.units > _NARROW)


@CHECK.rule
def mostly_off(network: Network, risk: Risk) -> Fault | None:
    found = (each for each in _activations(network) if each.is_mostly_off or each.is_silent)
    if risk.verdict == "healthy" or (first := next(found, None)) is None or first.is_silent:
        return None
    return first.off(MOSTLY_OFF, network, risk)


@CHECK.rule
def all_off(network: Network, risk: Risk) -> Fault | None:
    first = next((each for each in _activations(network) if each.is_silent), None)
    return first and first.off(ALL_OFF, network, risk)


@CHECK.rule
def few_units(network: Network) -> Fault | None:
    for row, before, units, dead in _activations(network):
        if units <= _FEW_UNITS and dead < 1 and row.op in _HARD_RELUS and before.op not in NORMS:
            return FEW.at(row, units=units)
    return None


def _activations(network: Network) -> Iterator[_Activation]:
    """Those on the trunk whose units can be off."""
    for node, row in network.rows.items():
        dead = 1.0 if row.rms == 0 and node.op in _THRESHOLDS and len(node.inputs) == 1 else row.dead
        if dead is not None and node.trunk and (before := network.before(node.inputs[0])) and before.rms:
            yield _Activation(row, before, numbers_per_input(node.outputs[0]) or math.inf, dead)
