"""Diagnoses, and on request repairs, the network before its first step."""

from torch import Tensor, nn

from skipscope.diagnosis import diagnose
from skipscope.diagnosis import repair as repair_weights
from skipscope.errors import SkipscopeError
from skipscope.progress import Progress
from skipscope.report import Diagnosis
from skipscope.report.format import humanise, plural
from skipscope.report.phrases import with_layer_name


def diagnose_before_training(
    model: nn.Module, inputs: Tensor, labels: Tensor, *, repair: bool, progress: Progress
) -> tuple[Diagnosis | None, list[str], str | None]:
    """Diagnose, after a repair if one is asked for. Returns the diagnosis, notes and a warning."""
    notes = []
    if repair:
        result = repair_weights(model, inputs, labels=labels, progress=progress)
        diagnosis = result.after
        if result.applied and result.changes:
            changed = plural(len({change.parameter for change in result.changes}), "parameter")
            notes.append(
                f"Repaired {changed}: {humanise(result.before.verdict)} became {humanise(diagnosis.verdict)}."
            )
        else:
            notes.append("The repair changed nothing.")
        notes += result.advice
    else:
        try:
            diagnosis = diagnose(model, inputs, labels=labels, predict=False)
        except SkipscopeError as error:
            return None, [f"The network could not be diagnosed, and is trained as it is. {error}"], None
    if diagnosis.verdict == "healthy":
        return diagnosis, notes, None
    faults = [finding for finding in diagnosis.findings if finding.severity != "note"]
    lines = [f"Warning: the network is {humanise(diagnosis.verdict)} before training."]
    lines += [with_layer_name(fault) for fault in faults[:2]]
    lines += [f"Fix: {fault.remedy}" for fault in faults[:1]]
    if not repair and any("repair" in fault.remedy for fault in faults):
        lines.append("--repair, or repair=True, repairs the initial weights before training.")
    return diagnosis, notes, "\n".join(lines)
