"""Real steps of the user's optimiser on the user's batches, all of which are undone afterwards."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor

from skipscope._utils._torch import eagerly, local_part, tensor_hooks, tree_map_only
from skipscope._utils.devices import without_autocast
from skipscope._utils.global_state import on_callers_device
from skipscope._utils.user_code import is_users_function
from skipscope.capture import Batch, Loss
from skipscope.capture.loss import call_loss
from skipscope.capture.modules import device_of, unwrapped
from skipscope.capture.outputs import tensors_in
from skipscope.capture.state.backup import COPIED_AT_ONCE, saved_copy
from skipscope.errors import SkipscopeError, is_out_of_memory, wrap_user_errors
from skipscope.graph import Graph
from skipscope.measurement.angles import as_real, root_mean_square
from skipscope.measurement.loss import total_of
from skipscope.measurement.sampler import evenly
from skipscope.trials.optimizers import rates_of
from skipscope.trials.step_sizes import STRIDE, MeasuredStep
from skipscope.trials.training_setup import TrainingSetup

_LONGEST_WARMUP = 10
"""A longer warm-up is squeezed into this many steps, so that the trial sees the peak."""
_MEASURED_TENSORS, _MEASURED_ENTRIES = 12, 512


def loss_on(setup: TrainingSetup, graph: Graph, loss: Loss | None, batch: Batch) -> Tensor:
    """One plain pass on copies of a batch. Without `loss`, the model returns it, as in `graph`."""
    batch, device = setup.prepared(batch, graph), device_of(setup.model)
    advice = "Check that it runs on every batch. If the last one is too small, pass drop_last=True."
    with wrap_user_errors("The model failed on a later batch", advice), on_callers_device(device):
        result = unwrapped(setup.model)(*batch.args, **batch.kwargs)
    if loss:
        targets = tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), batch.targets)
        with on_callers_device(device):
            return call_loss(loss, result, targets)
    return total_of(tensor for name, tensor in tensors_in(result) if name in graph.loss_names)


class TrainingSteps:
    """A run in progress. `start` makes one."""

    def __init__(
        self,
        setup: TrainingSetup,
        graph: Graph,
        loss: Loss | None,
        rates: Sequence[float],
        batches: Iterator[Batch],
    ) -> None:
        self.setup, self.graph, self.loss, self.rates, self._batches = (
            setup,
            graph,
            loss,
            tuple(rates),
            batches,
        )
        self.losses: list[float] = []
        self.batch = setup.batch
        """That of the latest step."""
        self.finite = True
        """Whether its loss and gradient were."""
        self.measured: list[MeasuredStep] = []
        self._start: dict[int, Tensor] | None = None
        self._trained = [each for each in setup.optimised if each.requires_grad]

    @classmethod
    @contextmanager
    def start(
        cls,
        setup: TrainingSetup,
        graph: Graph,
        loss: Loss | None,
        rates: Sequence[float],
        reinitialise: Callable[[], object] | None = None,
    ) -> Iterator[TrainingSteps]:
        """With `reinitialise`, it starts from the weights that this gives, without the optimiser's memory."""
        with (
            setup.preserved(with_state=reinitialise is None),
            torch.inference_mode(False),
            torch.enable_grad(),
            closing(_repeated(setup)) as batches,
        ):
            run = cls(setup, graph, loss, rates, batches)
            for optimizer in setup.optimizers:  # a schedule-free one has modes
                getattr(optimizer, "train", bool)()
            for group, momenta in zip(setup.groups, setup.schedule.momenta, strict=False):
                group.update(momenta)
            if reinitialise:
                reinitialise()
                run._restart()
            yield run

    def _restart(self) -> None:
        self._start = {id(each): each.detach().to("cpu", copy=True) for each in _sample(self._trained)}
        for optimizer in self.setup.optimizers:
            if any(state.get("step", 1) for state in optimizer.state.values()):  # Adagrad starts with a state
                optimizer.state.clear()

    def next_batch(self) -> Batch:
        self.batch = next(self._batches)
        return self.batch

    def step(self, factor: float | None = None) -> None:
        """Train on the batch, at `factor` times the rates or else after the set-up's own warm-up.

        The weights stay as they are unless its loss and gradient are finite.
        """
        if factor is None:
            factor = min((len(self.losses) + 1) / (min(self.setup.schedule.warmup, _LONGEST_WARMUP) + 1), 1)
        for group, rate in zip(self.setup.groups, self.rates, strict=True):
            if rate and isinstance(group["lr"], Tensor):  # a capturable or quantised optimiser needs one
                group["lr"] = torch.full_like(group["lr"], rate * factor)
            elif rate:
                group["lr"] = rate * factor
        self.losses.append(float(self._backward()))
        if self.finite:
            is_measured = len(self.losses) > STRIDE and len(self.losses) % STRIDE == 1
            self._measured_update() if is_measured else self._update()

    def _measured_update(self) -> None:
        weights = [each for each in self._trained if each.grad is not None and not each.grad.is_sparse]
        weights = evenly([each for each in weights if each.ndim > 1] or weights, _MEASURED_TENSORS)
        before = [
            (_some_entries(each), _some_entries(each.grad)) for each in weights if each.grad is not None
        ]
        self._update()
        sizes = (
            (root_mean_square(old), root_mean_square(gradient), relative_change(_some_entries(now), old))
            for now, (old, gradient) in zip(weights, before, strict=True)
        )
        self.measured.append(MeasuredStep.of(rates_of(self.setup.optimizers), sizes))

    def _update(self) -> None:
        for optimizer in self.setup.optimizers:
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            needs_closure = closure is not None and closure.default is inspect.Parameter.empty
            with (
                wrap_user_errors("The optimiser failed", "Check that optimizer.step() runs."),
                eagerly(),
                on_callers_device(device_of(self.setup.model)),
            ):
                optimizer.step(self._backward) if needs_closure else optimizer.step()

    def changes(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter that is trained, with the numbers that it held before the trial."""
        for parameter in self._trained:
            before = saved_copy(parameter) if self._start is None else self._start.get(id(parameter))
            if before is not None and (parameter.grad is not None or not self.finite):
                yield parameter, before.to(parameter.device)

    def clear_gradients(self) -> None:
        for parameter in self._trained:
            parameter.grad = None

    def _loss(self) -> Tensor:
        """NaN too where the steps have led to a NaN that the pass refuses, as a binary cross-entropy does."""
        try:
            with eagerly():
                return loss_on(self.setup, self.graph, self.loss, self.batch)
        except SkipscopeError as error:
            if not (self.losses and _was_given_nan(error.__cause__)):
                raise
        return torch.tensor(math.nan)

    def _backward(self) -> Any:
        self.clear_gradients()
        loss = self._loss()
        self.finite = bool(loss.isfinite())
        if loss.requires_grad and self._trained and self.finite:
            with (
                wrap_user_errors("The backward pass failed", "Check that loss.backward() runs at each step."),
                without_autocast(loss.device),
            ):
                _set_gradients(loss, self._trained)
            gradients = [
                each.grad for each in self._trained if each.grad is not None and not each.grad.is_sparse
            ]
            self.finite = bool(torch.nn.utils.get_total_norm(gradients, math.inf).isfinite())
            if self.setup.clip:
                torch.nn.utils.clip_grad_norm_(self._trained, self.setup.clip)
        return loss.detach()


def _was_given_nan(error: BaseException | None) -> bool:
    """Whether the functions that raised it hold a tensor with one."""
    if not isinstance(error, RuntimeError | ValueError) or is_out_of_memory(error):
        return False
    held = (each for frame, _ in walk_tb(error.__traceback__) for each in frame.f_locals.values())
    return any(
        isinstance(each, Tensor) and each.layout == torch.strided and each.isnan().any() for each in held
    )


def _set_gradients(loss: Tensor, weights: list[Tensor]) -> None:
    """As `backward`. But of the hooks that follow it, only the user's own run, and no reducer's."""
    weights = list(dict.fromkeys(weights))
    found = list(torch.autograd.grad(loss, weights, allow_unused=True))
    for weight in reversed(weights):
        if (gradient := found.pop()) is None:
            continue
        if weight.grad is not None:  # a reversible layer has run a backward pass of its own
            weight.grad = weight.grad + gradient
        else:  # a copy, since gradients may share their memory, or have another layout than their weights
            weight.grad = gradient if gradient.is_sparse else torch.empty_like(weight).copy_(gradient)
        for hook in filter(is_users_function, list((tensor_hooks(weight)[1] or {}).values())):
            with torch.no_grad():
                hook(weight)


def relative_change(now: Tensor, before: Tensor) -> float:
    """The size of a change relative to the weights or, if these were zeros, to what they have become."""
    return root_mean_square(now.detach() - before) / (
        root_mean_square(before) or root_mean_square(now) or 1.0
    )


def _some_entries(tensor: Tensor) -> Tensor:
    entries = as_real(local_part(tensor.detach())).flatten()
    return entries[:: (len(entries) // _MEASURED_ENTRIES) | 1].clone()


def _sample(parameters: list[Tensor]) -> list[Tensor]:
    """Enough of them to tell a typical update, since the one full copy holds the old weights."""
    stride = math.ceil(sum(each.nbytes for each in parameters) / COPIED_AT_ONCE)
    return [each for each in parameters if each.ndim > 1 and each.nbytes <= COPIED_AT_ONCE][:: stride or 1]


def _repeated(setup: TrainingSetup) -> Generator[Batch, None, None]:
    """Epoch after epoch. A loader that has run dry gives way to the first batch."""
    while True:
        batch = None
        with closing(setup.batches()) as epoch:
            for batch in epoch:
                yield batch
        if batch is None:
            yield setup.batch
