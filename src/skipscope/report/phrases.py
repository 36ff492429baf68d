"""What the text summary and the HTML page both say about a result."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from skipscope.errors import first_few
from skipscope.report.format import humanise, number, plural, shortened
from skipscope.results.records import Change, Finding, Location, Trial
from skipscope.results.reports import Comparison, Diagnosis, LearningRate, Profile, Repair, WatchReport

_HIGH_PEAK = 10
"""A trial's highest loss is worth telling if it is this many times both the first and the last."""


def outlook(diagnosis: Diagnosis | WatchReport) -> str:
    """What the verdict means. A healthy one reaches only as far as the checks do."""
    no_fault = f"No fault was found by the checks of {listed(diagnosis.checked) or 'the network itself'}"
    if diagnosis.verdict is None:
        return f"{no_fault}, but they cannot tell whether this set-up will learn."
    if diagnosis.verdict == "healthy":
        return f"{no_fault}."
    if diagnosis.verdict == "failing":
        return "This set-up is not expected to learn."
    return "This set-up is expected to learn much slower or worse than it could."


def subject(diagnosis: Diagnosis) -> str:
    """What the leading finding is about: the "network" or the "set-up"."""
    return "set-up" if diagnosis.findings and diagnosis.findings[0].subject != "network" else "network"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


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
    done = f"{parameters} changed" if repair.applied else f"dry run, {parameters} would change"
    rate = f"; train at a rate of {rates(repair.lr)}" if repair.lr else ""
    return (done if repair.changes else "no weights changed") + rate


def own_advice(repair: Repair) -> list[str]:
    """Without the lines that only quote the remedy of a finding, which is shown with that finding."""
    quoted = {advice_for(each) for each in repair.after.findings}
    return [advice for advice in repair.advice if advice not in quoted]


def rates(lr: Sequence[float]) -> str:
    """Those of the parameter groups, each once, such as "0.001" or "0.01 and 0.0003"."""
    return " and ".join(f"{rate:.3g}" for rate in dict.fromkeys(lr))


def rate_advice(result: LearningRate) -> str:
    """Such as "a peak rate of 0.003, with a warm-up over 40 of 400 steps"."""
    if result.lr is None:
        return "no rate is advised"
    warmup = f"{result.warmup:,} of {plural(result.steps, 'step')}"
    return f"a peak rate of {rates(result.group_lrs)}, with a warm-up over {warmup}"


def best_trial(result: LearningRate) -> Trial | None:
    finished = [each for each in result.trials if math.isfinite(final(each.losses))]
    return min(finished, key=lambda each: (-len(each.losses), final(each.losses)), default=None)


def rate_range(result: LearningRate) -> str:
    return f"{result.low:.3g} to {result.high:.3g}"


def trial_outcome(trial: Trial) -> str:
    """Such as "in 36 steps the loss went from 2.31 to 0.92, against 2.30 for a constant guess"."""
    first, steps = number(trial.losses[0]), len(trial.losses)
    if not math.isfinite(trial.losses[-1]):
        return f"the loss went from {first} to {number(trial.losses[-1])} at step {steps}"
    outcome = f"in {plural(steps, 'step')} the loss went from {first} to {number(final(trial.losses))}"
    ends = max(abs(trial.losses[0]), abs(final(trial.losses)))
    if (peak := max(trial.losses)) > _HIGH_PEAK * ends > 0:
        outcome += f" after a peak of {number(peak)}"
    if trial.constant_losses:
        outcome += f", against {number(final(trial.constant_losses))} for a constant guess"
    return outcome


def final(losses: Sequence[float]) -> float:
    """The mean over the last sixth of a trial, since one batch's loss is noisy."""
    last = losses[-max(len(losses) // 6, 1) :]
    return sum(last) / len(last)


def trial_label(trial: Trial) -> str:
    """Such as "rate 0.003"."""
    return "new weights" if trial.new_weights else f"rate {rates(trial.lr)}"


def finding_title(finding: Finding) -> str:
    return humanise(finding.code).replace("lr ", "learning rate ")


def finding_heading(finding: Finding) -> str:
    """Such as "Step 35, stale_gradients"."""
    return f"Step {finding.step:,}, {finding.code}"


def watch_summary(report: WatchReport) -> str:
    """Such as "critic, 400 steps", or "3 models"."""
    runs = "".join(f"{shortened(each.name, 200)}, {plural(each.steps, 'step')}" for each in report.models[:1])
    if report.models[1:]:
        runs = plural(len(report.models), "model")
    return (runs or "No training") + (", so far" if report.running else "") + _unjudged_progress(report)


def _unjudged_progress(report: WatchReport) -> str:
    unjudged = [each for each in report.models if not each.is_progress_judged]
    kinds = [
        kind for kind in dict.fromkeys(each.objective or "" for each in unjudged) if kind != "supervised"
    ]
    whose = (
        ""
        if len(unjudged) == len(report.models)
        else f" for {first_few([each.name for each in unjudged], 3)}"
    )
    loss = " ".join(["the", *[listed(kinds)] * bool(kinds), "losses do" if kinds[1:] else "loss does"])
    return f". Progress was not judged{whose}, since {loss} not measure it." if unjudged else ""


def advice_for(finding: Finding) -> str:
    return f"{finding.code}: {finding.remedy}"


def file_and_line(location: Location) -> str:
    """Such as "models/net.py:31", from the working folder if the file lies in it."""
    file = Path(location.file)
    with suppress(ValueError, OSError):
        file = file.relative_to(Path.cwd())
    return f"{file}:{location.line}"


def quoted_line(location: Location) -> str:
    return f"{file_and_line(location)}    {shortened(location.text, 200)}".rstrip()


def finding_text(finding: Finding) -> str:
    """The message, the line and the remedy, each on a line of its own."""
    quoted = [quoted_line(finding.location)] if finding.location else []
    return "\n".join([finding.message, *quoted, *[f"Fix: {finding.remedy}"] * bool(finding.remedy)])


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
