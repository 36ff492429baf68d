"""What the text summary and the HTML page both say about a result."""

import math
from collections.abc import Sequence
from statistics import fmean

from skipscope.records import Change, Finding, Trial
from skipscope.report.format import number, plural
from skipscope.report.results import Comparison, Diagnosis, Profile, Repair

OUTLOOK = {
    "healthy": "Nothing was found that would stop this network from training.",
    "at_risk": "This network may train slowly, or only with some seeds and learning rates.",
    "failing": "This network is not expected to train as it stands.",
}


def profile_summary(profile: Profile) -> str:
    """What was looked at, such as "201 rows, 32 inputs, loss 2.30"."""
    parts = [plural(len(profile), "row")]
    if profile.inputs:
        parts.append(plural(profile.inputs, "input"))
    if profile.loss is not None:
        parts.append(f"loss {number(profile.loss)}")
    return ", ".join(parts)


def all_notes(result: Diagnosis | Profile) -> list[str]:
    """Everything that a reader must know to trust the result, each thing once."""
    if isinstance(result, Diagnosis):
        predicted = all_notes(result.predicted) if result.predicted else []
        return list(dict.fromkeys([*result.notes, *all_notes(result.measured), *predicted]))
    notes = list(result.notes)
    if result.output != "output":
        notes.append(f"The tensor taken as the output is {result.output}.")
    return notes


def shared_notes(comparison: Comparison) -> list[str]:
    first, *others = map(all_notes, comparison.diagnoses)
    return [note for note in first if all(note in notes for notes in others)]


def repair_summary(repair: Repair) -> str:
    parameters = plural(len({change.parameter for change in repair.changes}), "parameter")
    if not repair.changes:
        return "no weights changed"
    return f"{parameters} changed" if repair.applied else f"{parameters} planned, none changed"


def rates(lr: Sequence[float]) -> str:
    """Those of the parameter groups, such as "0.001" or "0.01 and 0.0003"."""
    return " and ".join(f"{rate:.3g}" for rate in (lr[:1] if len(set(lr)) == 1 else lr))


def trial_outcome(trial: Trial) -> str:
    """Such as "in 36 steps the loss went from 2.31 to 0.92, against 2.30 for a constant guess"."""
    first, steps = number(trial.losses[0]), len(trial.losses)
    if not math.isfinite(trial.losses[-1]):
        return f"the loss went from {first} to {number(trial.losses[-1])} at step {steps}"
    last = slice(-max(steps // 6, 1), None)
    outcome = f"in {plural(steps, 'step')} the loss went from {first} to {number(fmean(trial.losses[last]))}"
    if trial.constant_losses:
        outcome += f", against {number(fmean(trial.constant_losses[last]))} for a constant guess"
    return outcome


def with_layer_name(finding: Finding) -> str:
    """The finding's message, led by its layer unless it names it."""
    return finding.message if finding.layer in finding.message else f"{finding.layer}: {finding.message}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def parameter_range(parameters: Sequence[str]) -> str:
    if len(parameters) <= 2:
        return " and ".join(parameters)
    return f"{plural(len(parameters), 'parameter')}, {parameters[0]} to {parameters[-1]}"


def changes_by_reason(changes: Sequence[Change]) -> dict[str, dict[str, list[str]]]:
    """The changed parameters, by reason and then by action."""
    groups: dict[str, dict[str, list[str]]] = {}
    for change in changes:
        groups.setdefault(change.reason, {}).setdefault(change.action, []).append(change.parameter)
    return groups
