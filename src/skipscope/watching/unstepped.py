"""The check for backward passes of a model for which no optimiser ever steps."""

import torch
from torch import Tensor

from skipscope.watching.backward_pass import BackwardPass
from skipscope.watching.ledger import Ledger
from skipscope.watching.loop_checks import finding
from skipscope.watching.weight_sample import is_plain

_MANY_PASSES = 256
"""Hardly anyone accumulates more gradients for one step."""


class Unstepped:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._passes, self._is_scaled = 0, False

    @property
    def is_overdue(self) -> bool:
        return self._passes >= _MANY_PASSES

    def add(self, current: BackwardPass) -> None:
        """Passes whose inputs want a gradient are for those, as in a saliency map, and are no training."""
        given = (value for call in current.calls for value in call.inputs if value.node is None)
        if not current.calls or any(value.requires_grad for value in given):
            return
        if not self._passes:
            weights = [each for module in current.modules for each in module.parameters() if is_plain(each)]
            self._weights = [(each, _first_entries(each).clone()) for each in weights if each.requires_grad]
        self._passes, self._is_scaled = self._passes + 1, current.scale is not None
        if self._passes == _MANY_PASSES:
            self.judge()

    def judge(self) -> None:
        if self._passes < 2 or not self._weights:
            return
        is_unchanged = all(torch.equal(_first_entries(now).to(first), first) for now, first in self._weights)
        self._weights = []
        if not is_unchanged:
            self._ledger.skip(
                "Weights change, but no optimiser of torch.optim steps, so they were not followed."
            )
            return
        message = (
            f"After {self._passes:,} backward passes, no optimiser has stepped, and no weight has changed."
        )
        remedy = "Call optimizer.step() after backward()."
        if self._is_scaled:
            remedy = (
                "Call scaler.step(optimizer) and scaler.update(). A scaler skips steps whose gradient is NaN."
            )
        self._ledger.replace("loop", [finding("not_updated", "failing", message, remedy)], 0)

    def reset(self) -> None:
        """An optimiser has stepped after all."""
        self._weights, self._passes = [], 0
        self._ledger.replace("loop", [], 0)


def _first_entries(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:1024]
