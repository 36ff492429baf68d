"""All that the user will train with: the model, its batches, the loss, the optimiser and its schedule."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Generator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from skipscope.capture import Batch, Loss, preserved, record
from skipscope.capture.loaders import LABEL_KEYS, first_item, items, split_item
from skipscope.capture.modules import unwrapped
from skipscope.errors import InputError, ModelError, wrap_user_errors

DEFAULT_STEPS = 1000
"""The length that is assumed for a run whose own is not given."""
_MOST_SCHEDULED = 20_000
"""A longer schedule is followed this far, by which point warm-ups are over."""

Item = TypeVar("Item")


class Schedule(NamedTuple):
    """What the learning rate does over the planned run."""

    peaks: tuple[float, ...]
    """The highest rate of each parameter group."""
    warmup: int
    """The number of steps before the peak."""
    steps: float
    """The number of steps at the peak that would go as far as the whole run."""


@dataclass(frozen=True)
class TrainingSetup:
    """Only the model and one batch are always there."""

    model: nn.Module
    batch: Batch
    """The first one, with zeros for any inputs that are not finite."""
    loader: DataLoader[Any] | None = None
    loss: Loss | None = None
    optimizers: tuple[Optimizer, ...] = ()
    schedulers: tuple[Any, ...] = ()
    steps: int | None = None
    clip: float | None = None
    labels_argument: str | int | None = None
    """The keyword or the position under which the model takes the labels, if it does."""

    @classmethod
    def of(
        cls,
        model: nn.Module,
        inputs: Any,
        *,
        labels: Any = None,
        loss: Loss | None = None,
        batch_axis: int | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
        steps: int | None = None,
        clip: float | None = None,
    ) -> TrainingSetup:
        """From the arguments of `diagnose`."""
        optimizers, schedulers = _as_tuple(optimizer), _as_tuple(scheduler)
        _require_valid(optimizers, schedulers, steps, clip)
        loader = inputs if isinstance(inputs, DataLoader) and labels is None else None
        if loader is None:
            batch = Batch.of(inputs, labels, batch_axis)
        else:
            batch = Batch.unchecked(*split_item(first_item(loader)), batch_axis)
            if (found := batch.non_finite()) and found[0] == "inputs":  # which `bad_data` will report
                batch = batch.map(lambda tensor: tensor.nan_to_num(0, 0, 0))
        setup = cls(model, batch, loader, loss, optimizers, schedulers, steps, clip)
        if batch.targets is None or (loader is None and not optimizers):
            return setup
        argument = _labels_argument(model, batch, loss)
        return replace(setup, batch=_with_labels(batch, argument), labels_argument=argument)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def optimised(self) -> list[Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]

    def batches(self) -> Generator[Batch, None, None]:
        """One epoch. Read it under `fork_rng`, and close it."""
        if self.loader is None:
            yield self.batch
            return
        with closing(items(self.loader)) as epoch:
            for item in epoch:
                yield _with_labels(Batch.unchecked(*split_item(item), self.batch.axis), self.labels_argument)

    def preserved(self, *, training: bool = False) -> AbstractContextManager[None]:
        """Undo all changes afterwards. With `training`, the optimisers may be stepped."""
        others: list[Any] = [self.batch.objects, self.loss]
        if not training:
            return preserved(self.model, *others)
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        moments = [each for state in states if isinstance(state, Mapping) for each in state.values()]
        updated = [each for each in self.optimised if each.requires_grad]
        updated += [each for each in moments if isinstance(each, Tensor)]
        others += [*self.optimizers, *self.schedulers, *states, *self.optimised]
        return preserved(self.model, *others, updated=updated)

    @cached_property
    def schedule(self) -> Schedule:
        """Found by stepping the schedulers through the run, with no training."""
        steps, history = self.steps or DEFAULT_STEPS, [self._rates()]
        schedulers = [each for each in self.schedulers if not isinstance(each, ReduceLROnPlateau)]
        if schedulers:
            with preserved(self.model, *self.optimizers, *schedulers), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that no optimiser was stepped
                advice = "Pass one that is stepped after each batch, and steps= for its length."
                with wrap_user_errors("The scheduler failed", advice, raises=InputError):
                    for _ in range(min(steps, _MOST_SCHEDULED) - 1):
                        for scheduler in schedulers:
                            scheduler.step()
                        history.append(self._rates())
        totals = [sum(rates) for rates in history]
        peak = totals.index(max(totals))
        mean = sum(totals) / len(totals) / totals[peak] if totals[peak] else 1.0
        return Schedule(history[peak], peak, steps * mean)

    def _rates(self) -> tuple[float, ...]:
        return tuple(float(group.get("lr") or 0.0) for group in self.groups)


def _as_tuple(given: Item | list[Item] | tuple[Item, ...] | None) -> tuple[Item, ...]:
    return () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)


def _require_valid(optimizers: tuple[Any, ...], schedulers: tuple[Any, ...], steps: Any, clip: Any) -> None:
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise InputError(
                f"Expected an optimiser that is already built, got {each!r}. "
                "Pass one such as optimizer=torch.optim.AdamW(model.parameters(), 1e-3)."
            )
    if (schedulers or clip is not None) and not optimizers:
        raise InputError("A scheduler and clipping apply to a trial of the optimiser. Pass optimizer= too.")
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int) or steps < 1):
        raise InputError(f"steps is the length of the planned run, a whole number from 1 up, not {steps!r}.")
    if schedulers and steps is None:
        raise InputError("A scheduler is followed through the planned run. Pass its length as steps=.")
    if clip is not None and not (isinstance(clip, int | float) and clip > 0):
        raise InputError(f"clip is the largest norm of the gradient, a number above 0, not {clip!r}.")


def _labels_argument(model: nn.Module, batch: Batch, loss: Loss | None) -> str | int | None:
    """Where `forward` takes the labels, if it must have them or makes a loss of them."""
    try:
        signature = inspect.signature(unwrapped(model).forward)
    except (AttributeError, TypeError, ValueError):  # no module, or one in TorchScript
        return None
    parameters = [
        each
        for each in signature.parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if batch.args:
        following = parameters[len(batch.args) : len(batch.args) + 1]
        if following and following[0].default is inspect.Parameter.empty:
            return len(batch.args)
    keyword = next(
        (key for key in LABEL_KEYS if key in signature.parameters and key not in batch.kwargs), None
    )
    argument = keyword or (len(batch.args) if 0 < len(batch.args) < len(parameters) else None)
    if argument is None or loss is not None:
        return None
    with preserved(model, batch.objects):
        try:
            return argument if record(model, _with_labels(batch, argument)).loss_values else None
        except ModelError:  # that argument is for something else
            return None


def _with_labels(batch: Batch, argument: str | int | None) -> Batch:
    if argument is None:
        return batch
    if isinstance(argument, str):
        return replace(batch, kwargs={**batch.kwargs, argument: batch.targets})
    return replace(batch, args=(*batch.args, batch.targets))
