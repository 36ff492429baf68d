"""The theory's part in a diagnosis: a profile beside the measured one, or a verdict without weights."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace

from torch import Tensor, nn

from skipscope._utils.progress import Progress
from skipscope.capture import Batch
from skipscope.diagnosis.check import Stage
from skipscope.diagnosis.collectors.blame import blame_or_acquittal
from skipscope.diagnosis.collectors.predicted_pass import predict_facts
from skipscope.diagnosis.coverage import can_tell, what_was_ignored
from skipscope.diagnosis.findings import finding_of
from skipscope.diagnosis.judge import Judge, verdict_of
from skipscope.diagnosis.locator import FACTORY, Locator
from skipscope.errors import InputError, UnsupportedError
from skipscope.graph import Graph
from skipscope.results import Diagnosis
from skipscope.theory.prediction import predict_graph

_NOTE = "The verdict and all numbers are predicted by theory, for a typical seed. No weights were allocated."
_UNCHECKED = (
    "The data, the loss, the optimiser and eval mode were not checked. They need the built model, or a "
    "narrower one of the same design."
)


def predicted_diagnosis(
    factory: Callable[[], nn.Module], batch: Batch, ignored: Collection[str], memory: int, progress: Progress
) -> Diagnosis:
    """For a model that is too large to allocate."""
    facts, profile, model = predict_facts(factory, batch, memory, progress)
    facts.add(blame_or_acquittal(facts))
    judge, locator = Judge(facts, ignored), Locator({"": lambda: model}, factory=FACTORY.get() or factory)
    for stage in Stage:
        judge.run(stage)
    unchecked = [_UNCHECKED]
    if profile.unreliable_from:
        unchecked.append(
            f"The verdict is uncertain, since theory does not hold from {profile.unreliable_from} on."
        )
    if row := next((row for row in profile if row.source == "measured"), None):
        unchecked.append(f"The gradient through {row.name} was not checked, since theory has no rule for it.")
    return Diagnosis(
        verdict=verdict_of(judge.reported, can_tell=can_tell(judge) and not profile.unreliable_from),
        findings=tuple(finding_of(each, facts, locator) for each in judge.reported),
        measured=profile,
        predicted=profile,
        notes=(_NOTE,),
        checked=("each layer's predicted signal", "the gradient's path"),
        unchecked=(*unchecked, *what_was_ignored((each.code for each in judge.found), ignored)),
    )


def with_prediction(
    diagnosis: Diagnosis,
    graph: Graph,
    *,
    labels: Tensor | None,
    memory: int,
    progress: Progress,
) -> Diagnosis:
    """`graph` is that of the measured pass. Where the theory fails, the diagnosis gets a note instead."""
    try:
        predicted = predict_graph(
            graph, labels=labels, memory=memory, progress=progress, measured=diagnosis.measured
        )
    except InputError:
        raise
    except Exception as error:
        note = f"There is no prediction. {error}"
        if not isinstance(error, UnsupportedError):  # the verdict stands, but our fault must not go unseen
            note = f"There is no prediction, because of a bug in the theory: {type(error).__name__}: {error}"
            warnings.warn(f"{note}. skipscope.predict gives its traceback.", RuntimeWarning, stacklevel=4)
        return replace(diagnosis, notes=(*diagnosis.notes, note))
    return replace(diagnosis, predicted=replace(predicted, model=diagnosis.measured.model))
