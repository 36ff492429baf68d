"""One real pass of any model, recorded as a graph."""

from skipscope.capture.batch import Batch
from skipscope.capture.lazy_init import LazyTensor, without_weights
from skipscope.capture.loss import Loss
from skipscope.capture.own_pass import record
from skipscope.capture.state.preserve import SavedState, preserved
from skipscope.capture.tracker import Observer

__all__ = [
    "Batch",
    "LazyTensor",
    "Loss",
    "Observer",
    "SavedState",
    "preserved",
    "record",
    "without_weights",
]
