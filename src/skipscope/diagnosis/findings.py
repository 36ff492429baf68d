"""The list of checks, from causes to effects. A check's name is the code of its finding."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import get_args

from skipscope.diagnosis.checks import (
    data,
    depth,
    eval_mode,
    layers,
    leak,
    loss_form,
    loss_terms,
    mixing,
    numerics,
    rates,
    updates,
)
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault, Severity
from skipscope.errors import CannotRunError
from skipscope.records import Finding, Verdict

Check = Callable[[Evidence], Fault | None]
Checks = Mapping[Check, tuple[Check, ...] | None]
"""Each check, with the effects that are not reported beside it. With None, a failure explains all others."""

_FADING = (depth.collapse, depth.vanishing_activations, depth.vanishing_gradients)
_CHAOS = (depth.chaos, depth.rank_collapse)
_TOO_LARGE = (depth.exploding_activations, depth.saturated_units, layers.oversized_head)

BEFORE_TRIAL: Checks = {data.bad_data: None}

MISTAKES: Checks = {
    updates.low_precision: None,
    layers.bottleneck: None,
    layers.norm_eps: (*_FADING, layers.dead_units),
    numerics.overflow: None,
    updates.stuck: None,
    updates.not_updated: (),
    layers.dead_units: None,
    layers.identical_units: None,
    loss_terms.loss_broadcast: (loss_form.loss_mismatch, loss_terms.unbalanced_loss),
    loss_form.loss_mismatch: (mixing.batch_mixing, loss_terms.unbalanced_loss),
    mixing.batch_mixing: (leak.label_leak, *_FADING, *_CHAOS),
    leak.label_leak: (),
    data.input_scale: (*_TOO_LARGE, *_FADING, *_CHAOS, depth.token_collapse, loss_terms.unbalanced_loss),
    data.target_scale: (),
    loss_terms.unbalanced_loss: (),
    numerics.exploding_gradients: None,
    eval_mode.eval_mismatch: (),
}
"""These lie in one place, and need no remedy to be tried."""

MISTAKE_CODES = frozenset(check.__name__ for check in {**BEFORE_TRIAL, **MISTAKES})

_READ_NUMBERS = {
    updates.low_precision,
    loss_terms.loss_broadcast,
    loss_form.loss_mismatch,
    mixing.batch_mixing,
    leak.label_leak,
    data.input_scale,
    data.target_scale,
    loss_terms.unbalanced_loss,
    numerics.exploding_gradients,
    eval_mode.eval_mismatch,
}
WITHOUT_NUMBERS: Checks = {
    check: effects for check, effects in MISTAKES.items() if check not in _READ_NUMBERS
}
"""The mistakes that the graph and the predicted rows show."""

MATTERS_OF_DEGREE: Checks = {
    rates.lr_too_high: (),
    rates.lr_too_low: (),
    layers.oversized_head: (),
    depth.open_gates: (*_FADING, *_CHAOS, depth.saturated_units, depth.exploding_activations),
    depth.exploding_activations: (*_CHAOS, depth.collapse, depth.token_collapse, depth.saturated_units),
    depth.saturated_units: (*_CHAOS, depth.vanishing_gradients),
    depth.vanishing_activations: (*_FADING, depth.rank_collapse),
    depth.token_collapse: (*_CHAOS, depth.collapse),
    depth.collapse: (*_CHAOS, depth.vanishing_gradients),
    depth.dropout_noise: (depth.vanishing_gradients, depth.rank_collapse),
    depth.chaos: (depth.rank_collapse,),
    depth.rank_collapse: (depth.vanishing_gradients,),
    depth.vanishing_gradients: (depth.slow_learning,),
    depth.slow_learning: (),
}
"""The risk score, or the trial and its remedies, decide whether these count."""

LAST_RESORT: Checks = {rates.not_learning: ()}

_CAUSES_AT_ANY_SEVERITY = {
    loss_terms.loss_broadcast,
    loss_form.loss_mismatch,
    mixing.batch_mixing,
    data.input_scale,
}
_rank = get_args(Severity).index


class Findings:
    """Runs checks in turn, and leaves out those whose fault an earlier finding explains."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.complete = evidence, False
        self.reached: set[Check] = set()
        """Those that have run, or whose fault is explained."""
        self._found: list[Finding] = []
        self._explained: set[Check] = set()

    def run(self, checks: Checks) -> None:
        for check, effects in checks.items():
            if self.complete:
                return
            self.reached.add(check)
            if check in self._explained or (fault := self._fault(check)) is None:
                continue
            severity, row, message, remedy = fault
            message = f"The{message[3:]}" if message.startswith("the ") else message
            self._found.append(
                Finding(
                    code=check.__name__, severity=severity, layer=row.name, message=message, remedy=remedy
                )
            )
            self.complete = effects is None and severity == "failing"
            if effects and (
                _rank(severity) >= _rank(self.evidence.severity) or check in _CAUSES_AT_ANY_SEVERITY
            ):
                self._explained.update(effects, [depth.slow_learning])

    def _fault(self, check: Check) -> Fault | None:
        with suppress(CannotRunError):
            return check(self.evidence)
        return None

    @property
    def faults(self) -> list[str]:
        """The codes of all findings but notes."""
        return [each.code for each in self._found if each.severity != "note"]

    def in_order(self) -> tuple[Finding, ...]:
        return by_severity(self._found)


def by_severity(found: Iterable[Finding]) -> tuple[Finding, ...]:
    """The worst first. Equals keep their order, which runs from causes to effects."""
    return tuple(sorted(found, key=lambda finding: -_rank(finding.severity)))


def verdict_of(found: Iterable[Finding], *, can_tell: bool) -> Verdict | None:
    """None where no fault was found, but the checks cannot tell that there is none."""
    severities = {finding.severity for finding in found}
    if "failing" in severities:
        return "failing"
    return "at_risk" if "at_risk" in severities else "healthy" if can_tell else None
