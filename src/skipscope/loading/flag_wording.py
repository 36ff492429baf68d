"""A diagnosis advises Python's keywords. This words its advice for the command line and for `train`."""

import re
from dataclasses import replace

from skipscope.records import Finding
from skipscope.report import Diagnosis, Repair
from skipscope.report.phrases import RATE_CODES, with_rate_remedy

_ASKS_FOR_ARGUMENTS = re.compile(r"\b(loss|optimizer)=|DataLoader")
_ONE_LOWER_RATE = re.compile(r"about (\d[\d.e+-]*?)(,|\.( |$))")


def for_command_line(diagnosis: Diagnosis) -> Diagnosis:
    """For `diagnose`, `compare` and `repair`."""
    if diagnosis.measured.predicted:  # without weights there can be no trial
        how = None
    elif "the optimiser" not in diagnosis.checked:
        what, data = ("", "") if "the loss" in diagnosis.checked else ("the loss, ", "labelled ")
        flags = f"--optimizer, --lr and {data}--data"
        how = f"To check {what}the optimiser and its rate, run diagnose with {flags}."
    elif any("loss=" in sentence for sentence in diagnosis.unchecked):
        how = "The loss was cross-entropy. To check your own, pass loss= to skipscope.diagnose in Python."
    else:
        how = None
    return _reworded(diagnosis, how)


def for_training(diagnosis: Diagnosis, unchecked: str | None) -> Diagnosis:
    """For `train`, which has a loop of its own. `unchecked` says what it left out."""
    kept = tuple(sentence for sentence in diagnosis.unchecked if "training loop" not in sentence)
    findings = tuple(
        replace(each, remedy="Choose later milestones, or another schedule.")
        if _is_of_schedule(each)
        else each
        for each in diagnosis.findings
    )
    return _reworded(replace(diagnosis, findings=findings, unchecked=kept), unchecked)


def repair_for_command_line(repair: Repair, before: Diagnosis, after: Diagnosis) -> Repair:
    """The repair with its reworded diagnoses, and their remedies wherever its advice quotes one."""
    lr = repair.lr
    if lr and after.trial and (rate := _flag_for(after.trial.lr, lr)):
        lr = tuple(float(f"{rate * each / max(after.trial.lr):.3g}") for each in after.trial.lr)
        after = with_rate_remedy(after, f"Pass --lr {rate:g}.")
    advice = repair.advice
    for old, new in zip(repair.after.findings, after.findings, strict=True):
        advice = tuple(each.replace(old.remedy, new.remedy) for each in advice)
    return replace(repair, before=before, after=after, advice=advice, lr=lr)


def advised_rate(diagnosis: Diagnosis) -> float | None:
    """The `--lr` that goes with the rates at which a remedy worked."""
    cures = [each for each in diagnosis.remedy_trials if each.verdict == "healthy" and not each.new_weights]
    return _flag_for(diagnosis.trial.lr, cures[0].lr) if diagnosis.trial and cures else None


def _flag_for(own: tuple[float, ...], better: tuple[float, ...]) -> float | None:
    """`--lr` is the highest of the groups' rates, and scales them all.

    So it follows the group with that rate or, if that one has not changed, the group that was lowered most.
    """
    changed = [(old, new / old) for old, new in zip(own, better, strict=True) if old and new != old]
    if not changed:
        return None
    _, factor = min(changed, key=lambda pair: (pair[0] < max(own), pair[1]))
    return float(f"{factor * max(own):.2g}")


def _reworded(diagnosis: Diagnosis, first: str | None) -> Diagnosis:
    others = [sentence for sentence in diagnosis.unchecked if not _ASKS_FOR_ARGUMENTS.search(sentence)]
    findings = tuple(replace(each, remedy=_remedy(each, diagnosis)) for each in diagnosis.findings)
    return replace(diagnosis, findings=findings, unchecked=tuple(filter(None, [first, *others])))


def _is_of_schedule(finding: Finding) -> bool:
    return finding.code == "lr_too_low" and "schedule" in finding.remedy


def _remedy(finding: Finding, diagnosis: Diagnosis) -> str:
    if finding.code not in RATE_CODES or _is_of_schedule(finding):
        return finding.remedy
    if rate := advised_rate(diagnosis):
        longer = ", or --steps if the run is much longer" if "steps=" in finding.remedy else ""
        return f"Pass --lr {rate:g}{longer}. skipscope find-lr finds the best rate."
    if finding.code == "lr_too_low":
        return "Pass a higher --lr."
    estimate = _ONE_LOWER_RATE.search(finding.remedy)  # which no trial has confirmed
    return f"Lower --lr to about {estimate[1]}." if estimate else "Lower --lr at least tenfold."
