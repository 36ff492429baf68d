"""Builds a run's network without taking much more memory than its weights account for.

`run.json` may be damaged or edited, and a width or a depth in it could otherwise exhaust the memory before
the weights are found not to fit.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skipscope._utils._torch import DispatchMode
from skipscope.errors import ModelError
from skipscope.models.building import Loaded
from skipscope.models.weights import StateDict, require_fit

SPARE_BYTES, SPARE_TENSORS = 2**27, 10_000
BYTES_PER_WEIGHT = 8  # float32, and as much again for initialisation
TENSORS_PER_WEIGHT = 4
META = torch.device("meta")
FACTORIES = {"empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint", "eye", "arange"}


def build_within_limit(build: Callable[[], Loaded], state: StateDict, source: object) -> Loaded:
    """`build()`. If that needs more memory than `state` suggests, the shapes are compared beforehand."""
    limit = _Limit(state)
    try:
        with limit:
            loaded = build()
    except Exception as error:  # the factory may need the numbers of a tensor that was not allocated
        if not limit.is_exceeded:
            raise
        raise ModelError(
            f"The weights in {source} do not fit the model: the run's options describe a far larger network. "
            "Restore its run.json, or give the options that the weights were saved from."
        ) from error
    if not limit.is_exceeded:
        return loaded
    require_fit(loaded.model, state, source)
    del loaded
    return build()


class _Limit(DispatchMode):
    """New tensors that would exceed the limit are made on the meta device, where they take no memory."""

    def __init__(self, state: StateDict) -> None:
        super().__init__()
        self.free_bytes = SPARE_BYTES + BYTES_PER_WEIGHT * sum(map(Tensor.numel, state.values()))
        self.free_tensors = SPARE_TENSORS + TENSORS_PER_WEIGHT * len(state)
        self.is_exceeded = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, on_meta = func.__name__.partition(".")[0].removeprefix("new_"), kwargs | {"device": META}
        if name == "_to_copy" and args[0].is_meta:
            return func(*args, **on_meta)
        if name not in FACTORIES or "out" in kwargs:
            return func(*args, **kwargs)
        if self.free_tensors <= 0:
            self.is_exceeded = True
            raise MemoryError("too many tensors")
        tensor = func(*args, **on_meta)
        size = tensor.nbytes if tensor.nbytes <= self.free_bytes else 0
        if size == tensor.nbytes:
            tensor = func(*args, **kwargs)
        else:
            self.is_exceeded = True
        self._take(size, 1)
        weakref.finalize(tensor.untyped_storage(), self._take, -size, -1).atexit = False
        return tensor

    def _take(self, size: int, count: int) -> None:
        self.free_bytes -= size
        self.free_tensors -= count
