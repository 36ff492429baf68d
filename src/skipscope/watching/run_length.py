"""How many steps a run is going to take, as its trainer or its scheduler has planned it.

An optimiser does not know who steps it, so the garbage collector is asked. Only stored numbers are read: to
have a trainer work out its length would run the user's code.
"""

import gc
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.optim import Optimizer

from skipscope._utils.instances import subclasses_of
from skipscope.trials.optimizers import unwrapped_optimizer

_LENGTHS = "total_steps", "num_training_steps", "T_max", "t_initial"
"""The names under which the schedulers of PyTorch, transformers and timm keep theirs."""


def planned_steps(optimizer: Optimizer, rates: Sequence[tuple[float, ...]]) -> int | None:
    """Call it at the end of a step. `rates` are those of all steps so far.

    A scheduler counts steps only if the rate changes with each. Otherwise it counts epochs of unknown length.
    """
    readers = dict(_trainer_classes())
    is_scheduled = len(set(rates)) == len(rates) and "initial_lr" in optimizer.param_groups[0]
    if not (readers or is_scheduled):
        return None
    holders = gc.get_referrers(optimizer, *readers)
    left = []
    for trainer in (each for each in holders if type(each) in readers):
        with suppress(AttributeError, TypeError):  # it is only half built, or of another version
            left.append(readers[type(trainer)](trainer, optimizer))
    if is_scheduled and not any(left):
        attributes = (each if type(each) is dict else _attributes(each) for each in holders)
        left = [_left_in_schedule(each) for each in attributes if each.get("optimizer") is optimizer]
    most = max(left, default=0)
    return len(rates) - 1 + math.ceil(most) if 0 < most < math.inf else None


def _attributes(holder: object) -> Mapping[str, Any]:
    """Without a call of any `__getattr__`."""
    try:
        found = object.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if type(found) is dict else {}


def _left_in_schedule(attributes: Mapping[str, Any]) -> float:
    settings = dict(attributes)
    for function in settings.get("lr_lambdas", ()):
        settings |= function.keywords if type(function) is partial else {}
    length = next((each for name in _LENGTHS if type(each := settings.get(name)) is int), 0)
    done = settings.get("last_epoch")
    return length - (done if type(done) is int else 0) if length else 0


def _left_in_transformers(trainer: Any, optimizer: Optimizer) -> float:
    is_own = unwrapped_optimizer(trainer.optimizer) is unwrapped_optimizer(optimizer)
    return trainer.state.max_steps - trainer.state.global_step if is_own else 0


def _left_in_lightning(trainer: Any, optimizer: Optimizer) -> float:
    if not any(each is optimizer for each in trainer.optimizers):
        return 0
    epochs, steps = trainer.max_epochs, trainer.max_steps
    by_steps = steps - trainer.global_step if steps >= 0 else math.inf
    if epochs is None or epochs < 0:
        return by_steps
    batches = (epochs - trainer.current_epoch) * trainer.num_training_batches
    batches -= trainer.fit_loop.epoch_loop.batch_progress.current.completed
    return min(by_steps, batches / trainer.accumulate_grad_batches)


_TRAINERS = {
    "transformers.trainer": _left_in_transformers,
    "lightning.pytorch.trainer.trainer": _left_in_lightning,
    "pytorch_lightning.trainer.trainer": _left_in_lightning,
}
"""By the module that holds the class `Trainer`, how to tell the steps that one has left for an optimiser."""


def _trainer_classes() -> Iterator[tuple[type, Any]]:
    for module, reader in _TRAINERS.items():
        if kind := getattr(sys.modules.get(module), "Trainer", None):
            yield from ((each, reader) for each in subclasses_of(kind))
