"""All that the user will train with: the model, its batches, the loss, the optimiser and its schedule."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, default_collate

from skipscope.capture import Batch, Loss, SavedState, preserved
from skipscope.capture.batch_reader import BatchReader
from skipscope.capture.loaders import Loader, first_item, split_item
from skipscope.capture.modules import device_of
from skipscope.capture.state.loader_state import unwrapped_loader
from skipscope.errors import InputError, wrap_user_errors
from skipscope.graph import Graph
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.trials.optimizers import rates_of, unwrapped_optimizer

DEFAULT_STEPS = 1000
"""The length that is assumed for a run whose own is not given."""
_MOST_SCHEDULED = 20_000
"""A longer schedule is followed this far, by which point warm-ups are over."""

Item = TypeVar("Item")


class BatchId(NamedTuple):
    """Which batch it was, as far as that is known. Both are counted from 0."""

    step: int | None = None
    position: int | None = None
    """In the epoch or, with `step`, among that step's batches."""


class Schedule(NamedTuple):
    """What the learning rate does over the planned run."""

    peaks: tuple[float, ...]
    """The highest rate of each parameter group."""
    warmup: int
    """The number of steps before the peak."""
    steps: float
    """The number of steps at the peak that would go as far as the whole run."""
    momenta: tuple[Mapping[str, Any], ...] = ()
    """Each group's settings at the peak, where a scheduler sets those too."""

    @classmethod
    def of(cls, history: Sequence[tuple[float, ...]], steps: int) -> Schedule:
        """From the groups' rates in the first steps of a run of this length."""
        totals = [sum(rates) for rates in history]
        peak = totals.index(max(totals))
        mean = sum(totals) / len(totals) / totals[peak] if totals[peak] else 1.0
        return cls(history[peak], peak, steps * mean)


@dataclass(frozen=True)
class TrainingSetup:
    """Only the model and one batch are always there."""

    model: nn.Module
    batch: Batch
    """The first one, with zeros for any inputs that are not finite."""
    reader: BatchReader
    loader: Loader | list[Any] | None = None
    """The source of further batches, or a watched run's first ones."""
    loss: Loss | None = None
    optimizers: tuple[Optimizer, ...] = ()
    schedulers: tuple[Any, ...] = ()
    steps: int | None = None
    clip: float | None = None
    known_schedule: Schedule | None = None
    """That of a watched run, which takes the schedulers' place."""
    has_unseen_passes: bool = False
    """Each step of a watched loop has others, whose gradients it clears."""
    known_kind: ObjectiveKind | None = None
    """That of a watched run's objective, of which the loop shows more than the graph does."""
    has_eval_mode: bool = True
    """False where eval mode only switches off the dropouts and batch statistics of a recorded pass."""
    can_step: bool = True
    """False where the optimisers only hold the settings of watched ones."""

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
        optimizers, schedulers = (
            tuple(map(unwrapped_optimizer, _as_tuple(each))) for each in (optimizer, scheduler)
        )
        _require_valid(optimizers, schedulers, steps, clip)
        reader, inputs = BatchReader(model, loss, batch_axis), unwrapped_loader(inputs)
        loader = None
        if isinstance(inputs, DataLoader) and labels is None:
            reader.stacked = inputs.batch_size if inputs.collate_fn is default_collate else None
            loader = Loader(inputs)
            inputs, labels = reader.split(first_item(loader.epoch()))
        else:
            inputs = split_item(first_item(inputs))[0] if isinstance(inputs, DataLoader) else inputs
            Batch.unchecked(inputs, labels, batch_axis).require_finite()
        batch = reader.first(inputs, labels, offer_labels=loader is not None or bool(optimizers))
        return cls(model, batch, reader, loader, loss, optimizers, schedulers, steps and int(steps), clip)

    @property
    def planned_steps(self) -> int:
        return self.steps or DEFAULT_STEPS

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def optimised(self) -> list[Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]

    @property
    def is_cut(self) -> bool:
        """Whether `batches` gives only the start of an epoch."""
        return isinstance(self.loader, Loader) and self.loader.is_cut

    def batches(self) -> Generator[Batch, None, None]:
        """One epoch. Read it under `fork_rng`, and close it."""
        if self.loader is None:
            yield self.batch
            return
        if isinstance(self.loader, list):
            yield from map(self.reader.read, self.loader)
            return
        with closing(self.loader.epoch()) as epoch:
            yield from map(self.reader.read, epoch)

    def spread_batches(self, count: int, start: int) -> Generator[Batch, None, None]:
        """A few from all over the epoch, from batch `start` on. A stream has none."""
        if isinstance(self.loader, Loader):
            with closing(self.loader.spread_out(count, start)) as epoch:
                yield from map(self.reader.read, epoch)

    def prepared(self, batch: Batch, graph: Graph) -> Batch:
        """A copy on the model's device, in the number type that the model took in `graph`."""
        if graph.sources[0].dtype != self.batch.tensors[0].dtype:
            batch = batch.cast(graph.sources[0].dtype)
        device = device_of(self.model)
        return batch.map(lambda tensor: tensor.detach().to(device, copy=True))

    def saved_state(self) -> SavedState:
        return SavedState(self.model, self.batch.objects, self.loss)

    def preserved(self, *, with_state: bool = True) -> AbstractContextManager[None]:
        """Undo all changes afterwards, also the optimisers' steps.

        Without `with_state`, the optimisers' state is copied only if it is written to.
        """
        others: list[Any] = [self.batch.objects, self.loss]
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        moments = [each for state in states if isinstance(state, Mapping) for each in state.values()]
        updated = [each for each in self.optimised if each.requires_grad]
        updated += [each for each in moments if isinstance(each, Tensor) and with_state]
        others += [*self.optimizers, *self.schedulers, *states, *self.optimised]
        return preserved(self.model, *others, updated=updated)

    @cached_property
    def schedule(self) -> Schedule:
        """Found by stepping the schedulers through the run, with no training."""
        if self.known_schedule:
            return self.known_schedule
        steps, history = self.planned_steps, [rates_of(self.optimizers)]
        schedulers = [each for each in self.schedulers if not isinstance(each, ReduceLROnPlateau)]
        if not schedulers:
            return Schedule.of(history, steps)
        left = steps - max(getattr(each, "last_epoch", 0) for each in schedulers)
        momenta = [_momenta(self.groups)]
        with preserved(self.model, *self.optimizers, *schedulers), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that no optimiser was stepped
            advice = "Pass one that is stepped after each batch, and steps= for its length."
            with wrap_user_errors("The scheduler failed", advice, raises=InputError):
                for step in range(1, min(left, _MOST_SCHEDULED)):
                    for scheduler in schedulers:
                        self._advance(scheduler, step)
                    history.append(rates_of(self.optimizers))
                    momenta.append(_momenta(self.groups))
        schedule = Schedule.of(history, steps)
        return schedule._replace(momenta=momenta[schedule.warmup])

    def _advance(self, scheduler: Any, step: int) -> None:
        """Those of timm are told the number of the step or, if they count epochs, that of the epoch."""
        if not hasattr(scheduler, "step_update"):
            scheduler.step()
        elif getattr(scheduler, "t_in_epochs", False):
            scheduler.step(step // (self.loader.batches_per_epoch if isinstance(self.loader, Loader) else 1))
        else:
            scheduler.step_update(step)


def _momenta(groups: Iterable[Mapping[str, Any]]) -> tuple[dict[str, Any], ...]:
    return tuple({name: each[name] for name in ("momentum", "betas") if name in each} for each in groups)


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
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, Integral) or int(steps) < 1):
        raise InputError(f"steps is the length of the planned run, a whole number from 1 up, not {steps!r}.")
    if schedulers and steps is None:
        raise InputError("A scheduler is followed through the planned run. Pass its length as steps=.")
    if clip is not None and not (isinstance(clip, int | float) and clip > 0):
        raise InputError(f"clip is the largest norm of the gradient, a number above 0, not {clip!r}.")
