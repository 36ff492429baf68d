"""The device's queue of work: what has run, when the host has waited, graph capture, and fatal errors."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import torch

calls = Counter()
"""How often each operator has run on the device, by name. Views launch nothing, so they are left out."""
reads = Counter()
"""How often the host has waited for a result, by the operator's name."""

_counts = []
_state = SimpleNamespace(graph=None, failure=None)


@dataclass(eq=False)
class Counts:
    operators: int = 0
    reads: int = 0
    uploads: int = 0
    """Blocking copies to the device, which wait for it as a read does."""
    set_rng_states: int = 0


@contextmanager
def counting():
    """Gives the `Counts` of the block."""
    _counts.append(counts := Counts())
    try:
        yield counts
    finally:
        _counts.remove(counts)


def count(field):
    for counts in _counts:
        setattr(counts, field, getattr(counts, field) + 1)


class Graph(list):
    """The names of the captured operators."""

    def __init__(self):
        self.kernels, self.refused = [], None

    def replay(self):
        """Run the kernels again on the same memory, unseen by any hook or mode."""
        launch("replay")
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for kernel in self.kernels:
                kernel()


@contextmanager
def capturing():
    """As `torch.cuda.graph`, except that the operators also run. Gives the `Graph`."""
    _state.graph = graph = Graph()
    try:
        yield graph
    finally:
        _state.graph = None
    if graph.refused:
        raise RuntimeError(f"operation failed due to a previous error during capture: {graph.refused}")


def is_capturing():
    return _state.graph is not None


def capture(kernel):
    _state.graph.kernels.append(kernel)


def launch(name):
    _require_working_device()
    calls[name] += 1
    count("operators")
    if is_capturing():
        _state.graph.append(name)


def read(name):
    _wait(name)
    reads[name] += 1
    count("reads")


def upload():
    _wait("a blocking copy to the device")
    count("uploads")


def _wait(name):
    _require_working_device()
    if is_capturing():
        _state.graph.refused = name
        raise RuntimeError(f"operation not permitted when stream is capturing: {name}")


def fail(cause):
    """CUDA reports this at some later call. Here the operator that is at fault raises too."""
    _state.failure = cause
    _require_working_device()


def has_failed():
    return _state.failure is not None


def reset():
    """Bring the device back after a failed assertion. On CUDA, only a new process does."""
    _state.failure = None


def _require_working_device():
    if has_failed():
        raise RuntimeError(f"device-side assert triggered by {_state.failure}")
