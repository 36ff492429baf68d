"""What has been seen of some runs. The summaries of runs, threads and processes add up to a report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from skipscope.diagnosis.judge import by_severity, verdict_of
from skipscope.results.records import Finding, Verdict
from skipscope.results.reports import WatchedModel, WatchReport

_DETAILED, _FEW_LOSSES = 16, 20
"""So many models keep their samples. The others keep only so many losses."""
_NOTHING_SEEN = "No training step was seen. A step is a backward pass and then a change of the weights."


@dataclass(frozen=True)
class Summary:
    models: tuple[WatchedModel, ...] = ()
    findings: tuple[Finding, ...] = ()
    """Those that belong to no model."""
    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    lacks_checks: bool = False
    """A model's set-up has not been checked."""
    has_failed: bool = False
    """The watch has stopped, after a fault of its own."""

    @classmethod
    def of(cls, parts: Iterable["Summary"]) -> "Summary":
        parts = list(parts)
        return cls(
            _thinned([model for each in parts for model in each.models]),
            tuple(dict.fromkeys(finding for each in parts for finding in each.findings)),
            tuple(dict.fromkeys(chain.from_iterable(each.checked for each in parts))),
            tuple(dict.fromkeys(chain.from_iterable(each.unchecked for each in parts))),
            any(each.lacks_checks for each in parts),
            any(each.has_failed for each in parts),
        )

    @property
    def has_checked(self) -> bool:
        has_run = any(each.verdict or not each.is_auxiliary for each in self.models)
        return has_run and not (self.lacks_checks or self.has_failed)

    def report(self, *, running: bool) -> WatchReport:
        """An auxiliary model with no fault of its own is healthy once the others are."""
        learns = self.has_checked and {each.verdict for each in self.models if not each.is_auxiliary} == {
            "healthy"
        }
        verdict: Verdict | None = "healthy" if learns else None
        models = [
            replace(each, verdict=each.verdict or verdict) if each.is_auxiliary else each
            for each in self.models
        ]
        findings = by_severity([*self.findings, *(finding for each in models for finding in each.findings)])
        return WatchReport(
            verdict=verdict_of(findings, can_tell=self.has_checked and all(each.verdict for each in models)),
            findings=findings,
            models=tuple(models),
            running=running,
            checked=(*self.checked, "the loop") if self.checked else (),
            unchecked=self.unchecked or (() if models or findings else (_NOTHING_SEEN,)),
        )


def _thinned(models: Sequence[WatchedModel]) -> tuple[WatchedModel, ...]:
    """The first with a fault, the first of the others and the latest stay whole."""
    if len(models) <= _DETAILED:
        return tuple(models)
    order = sorted(range(len(models) - 1), key=lambda index: models[index].verdict in ("healthy", None))
    whole = {*order[: _DETAILED - 1], len(models) - 1}
    return tuple(each if index in whole else _outline(each) for index, each in enumerate(models))


def _outline(model: WatchedModel) -> WatchedModel:
    if (stride := -(-len(model.losses) // _FEW_LOSSES)) < 2 and not model.samples:
        return model
    starts = range(0, len(model.losses), stride or 1)
    stretches = (list(zip(*model.losses[each : each + stride], strict=True)) for each in starts)
    losses = ((int(steps[0]), sum(means) / len(means), max(highest)) for steps, means, highest in stretches)
    return replace(model, losses=tuple(losses), samples=(), loss_terms=(), rates=(), gradient_norms=())
