"""Models whose large weights take no memory, yet whose initialisers are read."""

from skipscope.capture.lazy_init.build import without_weights
from skipscope.capture.lazy_init.tensor import LazyTensor

__all__ = ["LazyTensor", "without_weights"]
