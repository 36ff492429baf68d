"""Adds the theory's profile to a diagnosis."""

import warnings
from dataclasses import replace

from torch import Tensor

from skipscope.errors import InputError, UnsupportedError
from skipscope.graph import Graph
from skipscope.progress import Progress
from skipscope.report import Diagnosis
from skipscope.theory.prediction import predict_graph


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
