"""An optimiser's settings before its first step, and how far it has since moved each weight."""

import operator
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope._utils._torch import step_without_hooks
from skipscope.diagnosis.collectors.trial import updates_by_group
from skipscope.replay.device_buffer import RUN, DeviceBuffer, Reading, own_numbers, spread_entries
from skipscope.trials.optimizers import rates_of, stock_class
from skipscope.watching.run_length import planned_steps

_RUNS = 128
_OPENING_STEPS = 3
"""A matrix of zeros, as in LoRA, passes no gradient back at first. So the size of a step is taken again."""
_FOR_DEVICES = {"fused": None, "foreach": None, "capturable": False, "differentiable": False}

Changes = dict[int, tuple[Tensor, Tensor]]
"""By the id of each weight that is being trained, some of its entries now and at first."""


class OptimizerStart:
    def __init__(self, optimizer: Optimizer, buffer: DeviceBuffer) -> None:
        self.kind = type(optimizer)
        """The class whose step it takes. For a wrapper, that is the class inside it."""
        self.groups = list(map(_settings, optimizer.param_groups))
        self.unit_updates: tuple[float, ...] | None = None
        """For each group, the size of its first step at a rate of 1, or as it is if the group has no rate."""
        self.used: set[int] = set()
        """The ids of the weights that have had a gradient."""
        self.planned_steps: int | None = None
        """The length of the run, where a trainer or a scheduler tells it."""
        self._first_rates: list[tuple[float, ...]] = []
        self._buffer, self._moves, self._travel = buffer, 0, (0.0,) * len(self.groups)
        self._first = self._read()

    @property
    def weights(self) -> list[Tensor]:
        return [each for group in self.groups for each in group["params"]]

    @property
    def first_updates(self) -> list[float]:
        """`unit_updates`, with a zero for each group that has none."""
        return [*(self.unit_updates or ()), *[0.0] * len(self.groups)][: len(self.groups)]

    @property
    def can_be_copied(self) -> bool:
        """Whether its step is one of PyTorch's, and so no code of the user's."""
        return stock_class(self.kind) is not None

    def stepped(self, optimizer: Optimizer) -> None:
        """Call it in the first steps only."""
        self.groups += map(_settings, optimizer.param_groups[len(self.groups) :])  # layers that are unfrozen
        self._travel += (0.0,) * (len(self.groups) - len(self._travel))
        self.used.update(id(each) for each in self.weights if each.grad is not None)
        if len(self._first_rates) < _OPENING_STEPS:
            self._first_rates.append(rates_of([optimizer]))
            if len(self._first_rates) == _OPENING_STEPS:
                self.planned_steps = planned_steps(optimizer, self._first_rates)
        if self._moves == _OPENING_STEPS:
            return
        rates = [float(1 if (rate := each.get("lr")) is None else rate) for each in optimizer.param_groups]
        if not any(rates):
            return
        self._moves, self._travel = self._moves + 1, tuple(map(operator.add, self._travel, rates))
        if self._moves in (1, _OPENING_STEPS):
            self._buffer.then(partial(self._note_first_update, self.changes(), self._travel))

    def changes(self) -> "partial[Changes]":
        """As they are now. Call the result once the buffer has been fetched."""
        halves = (each for each in self.weights if each.element_size() < 4)
        gradients = {
            id(each): self._buffer.put(_some_entries(gradient))
            for each in halves
            if (gradient := own_numbers(each.grad)) is not None
        }
        return partial(self._changes, self._read(), gradients)

    def copy(self, copies: Mapping[int, Tensor], in_model: Container[int]) -> Optimizer:
        """With the same settings, for the copies of its weights. One of another model gets a stand-in."""

        def copy_of(weight: Tensor) -> Tensor | None:
            is_foreign = weight.requires_grad and id(weight) not in in_model
            return copies.get(id(weight), nn.Parameter(torch.empty(0)) if is_foreign else None)

        groups = [
            group
            | {key: off for key, off in _FOR_DEVICES.items() if key in group}
            | {"params": [each for each in map(copy_of, group["params"]) if each is not None]}
            for group in self.groups
        ]
        if (kind := stock_class(self.kind)) is None:
            return Optimizer(groups, {})
        optimizer = kind(groups)  # type: ignore[call-arg]
        optimizer.step = partial(step_without_hooks, optimizer)  # type: ignore[method-assign]
        return optimizer

    def _read(self) -> dict[int, Reading]:
        found = ((each, own_numbers(each)) for each in self.weights if each.requires_grad)
        return {id(each): self._buffer.put(_some_entries(own)) for each, own in found if own is not None}

    def _changes(self, present: dict[int, Reading], gradients: dict[int, Reading]) -> Changes:
        changes = {}
        for weight in (each for each in self.weights if id(each) in present and id(each) in self._first):
            key, shape = id(weight), (-1, 1) if weight.ndim > 1 else (-1,)
            now, before = (each[key].tensor.reshape(shape) for each in (present, self._first))
            if now.shape == before.shape and (key in self.used or not torch.equal(now, before)):
                now.grad = gradients[key].tensor.reshape(shape).to(now) if key in gradients else None
                changes[key] = now, before
        return changes

    def _note_first_update(self, read: "partial[Changes]", rates: tuple[float, ...]) -> None:
        changes = read()
        if self.unit_updates and all(before.any() for _, before in changes.values() if before.ndim > 1):
            return
        groups = [
            {"lr": rate, "params": [changes[id(each)][0] for each in group["params"] if id(each) in changes]}
            for group, rate in zip(self.groups, rates, strict=False)
        ]
        self.unit_updates = updates_by_group(changes.values(), groups, [float(bool(each)) for each in rates])


def _some_entries(tensor: Tensor) -> Tensor:
    return tensor if tensor.numel() <= _RUNS * RUN else spread_entries(tensor.detach(), _RUNS)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: _setting(each) for key, each in group.items()} | {"params": list(group["params"])}


def _setting(given: Any) -> Any:
    if isinstance(given, Tensor):
        return given.tolist()
    return tuple(map(_setting, given)) if isinstance(given, tuple) else given
