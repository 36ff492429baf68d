"""Notices backward passes of a model for which no optimiser ever steps."""

import torch
from torch import Tensor

from skipscope.diagnosis.collectors.loop import UnusedGradients
from skipscope.diagnosis.facts import Facts
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.device_buffer import own_numbers, spread_entries
from skipscope.watching.finding_log import FindingLog

MANY_PASSES = 256
"""Hardly anyone accumulates more gradients for one step."""


class Unstepped:
    def __init__(self, log: FindingLog) -> None:
        self._log = log
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._passes, self._is_scaled = 0, False

    @property
    def is_overdue(self) -> bool:
        return self._passes >= MANY_PASSES

    def add(self, current: BackwardPass) -> None:
        """Passes whose inputs want a gradient are for those, as in a saliency map, and are no training."""
        if not current.modes or current.wants_input_gradient or current.returns_gradients:
            return
        if not self._passes:
            weights = (own_numbers(each) for each in current.weights if each.requires_grad)
            self._weights = [(each, _some_entries(each).clone()) for each in weights if each is not None]
        self._passes, self._is_scaled = self._passes + 1, current.scaled is not None
        if self._passes == MANY_PASSES:
            self.judge()

    def judge(self) -> None:
        if self._passes < 2 or not self._weights:
            return
        is_unchanged = all(torch.equal(_some_entries(now).to(first), first) for now, first in self._weights)
        self._weights = []
        if not is_unchanged:
            self._log.skip(
                "Some weights have changed, but not after a backward pass, so that was not followed."
            )
            return
        self._log.observe("loop", UnusedGradients(self._passes, self._is_scaled), 0)

    def reset(self) -> None:
        """An optimiser has stepped after all."""
        self._weights, self._passes = [], 0
        self._log.replace("loop", [], Facts(), 0)


def _some_entries(weight: Tensor) -> Tensor:
    return spread_entries(weight.detach(), 64)
