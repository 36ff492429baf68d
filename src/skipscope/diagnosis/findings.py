"""Makes a finding of a judged fault: its words, its line, and its fixes with their trials' losses."""

from dataclasses import replace

from skipscope.diagnosis.check import NEW_WEIGHTS, Fault, Place
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.remedies import Remedies
from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.judge import Judged
from skipscope.diagnosis.locator import Locator
from skipscope.report.phrases import final, sentence
from skipscope.report.wording import worded
from skipscope.results.records import Finding, Fix, Layer
from skipscope.trials.result import TrialResult

_REPAIR = "skipscope.repair(model, inputs)"


def finding_of(judged: Judged, facts: Facts, locator: Locator) -> Finding:
    (check, fault, severity), network = judged, facts.get(Network)
    values = {"row": fault.row, "severity": severity, "depths": network.depths if network else {}}
    fixes = _ranked_fixes(fault, facts)
    return Finding(
        code=check.code,
        severity=severity,
        subject=check.subject,
        layer=fault.row.name if isinstance(fault.row, Layer) else fault.row or "",
        message=worded(fault.message.text, **values, **fault.values),
        remedy=_with_repair(worded(fault.message.remedy, **values, **fault.values), fixes),
        location=locator.location(_places(fault, network), network.graph if network else None),
        fixes=fixes,
    )


def _with_repair(remedy: str, fixes: tuple[Fix, ...]) -> str:
    """New weights lead where they are the best fix, and are left out where they were tried in vain."""
    if fixes[0].kind == NEW_WEIGHTS.kind:
        return f"{_REPAIR}, or {remedy}"
    return sentence(remedy) + (f" Or try {_REPAIR}." if NEW_WEIGHTS in fixes else "")


def _places(fault: Fault, network: Network | None) -> tuple[Place, ...]:
    nodes = (node for node, row in network.rows.items() if row is fault.row) if network else ()
    return fault.places or tuple(nodes)


def _ranked_fixes(fault: Fault, facts: Facts) -> tuple[Fix, ...]:
    """Those that helped come first, and those that were tried in vain last."""
    own, remedies = facts.get(TrialResult), facts.get(Remedies)
    if not (own and remedies):
        return fault.fixes
    ranks: dict[Fix, int] = {}
    for fix in fault.fixes:
        if (result := _trial_of(fix, remedies)) is None:
            ranks[fix] = 1
            continue
        before, after = final(own.trial.losses[: len(result.trial.losses)]), final(result.trial.losses)
        tried = replace(fix, loss_before=before, loss_after=after, group_lrs=result.trial.lr)
        ranks[tried] = 0 if result.improves_on(own) or result.is_clearly_better_than(own) else 2
    return tuple(sorted(ranks, key=ranks.__getitem__))


def _trial_of(fix: Fix, remedies: Remedies) -> TrialResult | None:
    results = (remedies.cure, *remedies.results) if remedies.cure else remedies.results
    if fix.kind == "weights":
        return next((each for each in results if each.trial.new_weights), None)
    return next(
        (each for each in results if each.trial.lr == fix.group_lrs and not each.trial.new_weights), None
    )
