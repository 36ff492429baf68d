"""A look at the network before its first step."""

import math

import torch
from torch import Tensor, nn

import skipscope
from skipscope.errors import SkipscopeError
from skipscope.progress import Progress
from skipscope.report import Diagnosis
from skipscope.report.format import humanise, plural, with_layer_name
from skipscope.training.classification_task import fetch, labels_of
from skipscope.training.model_and_data import ModelAndData


def probe(pairing: ModelAndData, seed: int) -> tuple[Tensor, Tensor]:
    """A small batch with several examples from each of several classes."""
    labels = labels_of(pairing.data.train)
    size, kinds = (16, 4) if math.prod(pairing.preprocessing.shape) > 2**15 else (60, 10)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    classes = labels.bincount().argsort(descending=True, stable=True)[:kinds]
    indices = torch.cat([order[labels[order] == c][: size // len(classes)] for c in classes])
    return fetch(pairing.data.train, indices, pairing.preprocessing), labels[indices]


def check(
    model: nn.Module, inputs: Tensor, labels: Tensor, *, repair: bool, progress: Progress
) -> tuple[Diagnosis | None, list[str], str | None]:
    """Diagnose, after a repair if one is asked for. Returns the diagnosis, notes and a warning."""
    notes = []
    if repair:
        result = skipscope.repair(model, inputs, labels=labels, progress=progress)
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
            diagnosis = skipscope.diagnose(model, inputs, labels=labels, predict=False)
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
