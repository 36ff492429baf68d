"""The list of checks, from causes to effects. A check's name is the code of its finding."""

from collections.abc import Callable, Iterable
from typing import get_args

from skipscope.diagnosis import depth_checks as depth
from skipscope.diagnosis import structural_checks as structural
from skipscope.diagnosis.evidence import Evidence, Fault, Severity
from skipscope.records import Finding, Verdict

Check = Callable[[Evidence], Fault | None]

_FADING = (depth.collapse, depth.vanishing_activations, depth.vanishing_gradients)
_CHAOS = (depth.chaos, depth.rank_collapse)

CHECKS: dict[Check, tuple[Check, ...] | None] = {
    structural.bottleneck: None,
    structural.norm_eps: (*_FADING, structural.dead_units),
    structural.overflow: None,
    structural.stuck: None,
    structural.dead_units: None,
    structural.identical_units: None,
    structural.oversized_head: (),
    depth.open_gates: (*_FADING, *_CHAOS, depth.saturated_units, depth.exploding_activations),
    depth.exploding_activations: (
        *_CHAOS,
        depth.collapse,
        depth.token_collapse,
        depth.exploding_gradients,
        depth.saturated_units,
    ),
    depth.saturated_units: (*_CHAOS, depth.vanishing_gradients, depth.exploding_gradients),
    depth.vanishing_activations: (*_FADING, depth.rank_collapse),
    depth.token_collapse: (*_CHAOS, depth.collapse),
    depth.collapse: (*_CHAOS, depth.vanishing_gradients),
    depth.dropout_noise: (depth.vanishing_gradients,),
    depth.chaos: (depth.exploding_gradients, depth.rank_collapse),
    depth.rank_collapse: (depth.vanishing_gradients,),
    depth.exploding_gradients: (),
    depth.vanishing_gradients: (depth.slow_learning,),
    depth.slow_learning: (),
}
"""Each check, with the effects that are not reported beside it. With None, a failure explains all others."""


def findings(evidence: Evidence) -> tuple[Finding, ...]:
    """The worst first and, among equals, causes before their effects."""
    found: list[Finding] = []
    explained: set[Check] = set()
    rank = get_args(Severity).index
    for check, effects in CHECKS.items():
        if check in explained or (fault := check(evidence)) is None:
            continue
        severity, row, message, remedy = fault
        found.append(
            Finding(code=check.__name__, severity=severity, layer=row.name, message=message, remedy=remedy)
        )
        if effects is None and severity == "failing":
            break
        if effects and rank(severity) >= rank(evidence.severity):
            explained.update(effects, [depth.slow_learning])
    return tuple(sorted(found, key=lambda finding: -rank(finding.severity)))


def verdict_of(found: Iterable[Finding]) -> Verdict:
    severities = {finding.severity for finding in found}
    return "failing" if "failing" in severities else "at_risk" if "at_risk" in severities else "healthy"
