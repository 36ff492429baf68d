"""Keeps an analysis within its own process.

How many passes it takes depends on its batches, so the other processes would not join its collectives.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn

from skipscope._utils import _torch
from skipscope.capture.index_checks import checked_indices
from skipscope.capture.state.whole_weights import whole_weights
from skipscope.errors import ModelError


@contextmanager
def in_one_process(model: object, optimizers: object = None) -> Iterator[None]:
    """For an analysis of many passes. Any shards are gathered first."""
    indices = checked_indices(model) if isinstance(model, nn.Module) else nullcontext()
    with whole_weights(model, optimizers), indices, without_collectives():
        yield


def without_collectives() -> AbstractContextManager[Any]:
    is_shared = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    is_needed = is_shared and not _torch.has_dispatch_mode(_WithoutCollectives)
    return _WithoutCollectives() if is_needed else nullcontext()


def require_no_replicas(model: nn.Module) -> None:
    """Before its weights are changed, which the other processes would not learn of."""
    wrappers = (each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel))
    if any(each.process_group.size() > 1 for each in wrappers):
        raise ModelError(
            "New weights would differ between the processes of DistributedDataParallel, so nothing was "
            "changed. Repair the model before you wrap it. The wrapper then gives all the same weights."
        )


class _WithoutCollectives(_torch.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise ModelError(
                f"The model, the loss or the optimiser exchanges tensors with other processes ({func}). "
                "Those would not join skipscope's passes, so it was stopped before the exchange. Make "
                "the call before init_process_group, pass a loss and an optimiser that work alone, or use "
                "skipscope.watch."
            )
        return func(*args, **kwargs or {})
