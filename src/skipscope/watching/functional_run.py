"""Follows a loop that makes new tensors of its weights at each step, as those of `torch.func` do.

No pass of such a model can be recorded, so the run is known only by its loss.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from torch import Tensor

from skipscope._utils._torch import outside_transforms, untransformed
from skipscope.diagnosis.collectors.loop import OFTEN
from skipscope.replay import budget
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_plain
from skipscope.results.reports import WatchedModel
from skipscope.trials.loss_curve import CLEAR_IMPROVEMENT, has_fallen, still_falls
from skipscope.watching.history import History
from skipscope.watching.summary import Summary

_UNCHECKED = "The weights are new tensors at each step, so only the loss was followed."
_INNER_STEPS = 1024
"""So many may belong to an inner loop, and come before an optimiser's first step."""


class FunctionalRun:
    def __init__(self) -> None:
        self._buffer, self._history, self._steps = DeviceBuffer(budget.READ_EVERY * 16), History(), 0
        self._shapes: list[tuple[int, ...]] = []
        self._latest: list[weakref.ref[Tensor]] = []
        self._loss: Callable[[], Tensor | None] = lambda: None

    @property
    def sure_steps(self) -> int:
        return self._steps if self._steps > _INNER_STEPS else 0

    def gradient_taken(self, loss: Tensor, weights: Sequence[Tensor]) -> None:
        """That for a single tensor is more probably an input's."""
        if loss.ndim or len(weights) < 2 or (self._steps > OFTEN and self._shapes != _shapes(weights)):
            return
        if self._loss() is loss:  # a function mode has passed the call on
            return
        are_new = all(earlier() is not each for earlier, each in zip(self._latest, weights, strict=False))
        if not (are_new and self._shapes == _shapes(weights)):
            self._buffer.fetch()
            self._history, self._steps, self._shapes = History(), 0, _shapes(weights)
        self._loss, self._latest = weakref.ref(loss), list(map(weakref.ref, weights))
        with outside_transforms():
            if is_plain(numbers := untransformed(loss)):
                self._steps += 1
                self._buffer.then(partial(self._add, self._buffer.put_sum(numbers), numbers.numel()))
            if self._steps % budget.READ_EVERY == 0:
                self._buffer.fetch()

    def _add(self, total: Reading, count: int) -> None:
        self._history.add_loss(float(total) / count)

    def finish(self) -> None:
        self._buffer.fetch()

    def summary(self) -> Summary:
        if len(losses := [mean for _, mean, _ in self._history.losses]) <= OFTEN:
            return Summary()
        last = losses[-1 - len(losses) // 10 :]
        has_lost = fmean(last) < losses[0] - CLEAR_IMPROVEMENT * abs(losses[0]) / (
            3 if still_falls(losses) else 1
        )
        learns = has_lost and has_fallen(losses)
        model = WatchedModel(
            name="weights",
            steps=self._steps,
            verdict="healthy" if learns else None,
            losses=self._history.losses,
        )
        return Summary(
            (model,), (), ("the fall of the loss",) * learns, (_UNCHECKED,), lacks_checks=not learns
        )


def _shapes(weights: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in weights]
