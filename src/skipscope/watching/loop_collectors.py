"""Follows a run's gradients, rates and weights from step to step, and makes facts of them."""

from torch import Tensor

from skipscope.diagnosis.collectors.loop import VANISHED_RATE, GradientLog, Standstill, VanishedRate
from skipscope.replay.backward_pass import has_gradient
from skipscope.watching.weight_sample import StepSizes


class Gradients:
    """Those of the optimisers' weights. It reads the device, so it is used in the first steps only."""

    def __init__(self) -> None:
        self.weights: list[Tensor] = []
        self.ever_had_gradient = False
        self._uncleared: list[Tensor] = []
        self._had_gradient = self._is_cleared = False
        self._log = GradientLog(0, 0, None, 0, 0, 0)

    def before_backward(self) -> None:
        self._uncleared = list(filter(has_gradient, self._uncleared))

    def after_backward(self) -> None:
        """A gradient of zeros, as a saturated loss gives, is one too, but cannot be seen to be cleared."""
        if any(each.grad is not None for each in self.weights):
            self._had_gradient, self.ever_had_gradient = any(map(has_gradient, self.weights)), True

    def before_step(self) -> None:
        self._is_cleared = not any(map(has_gradient, self.weights))

    def after_step(self, lost_batches: int, names: dict[int, str]) -> GradientLog:
        """`lost_batches` were passed backward, and their gradients cleared, since the last step."""
        stale, self._uncleared = self._uncleared, [each for each in self.weights if each.grad is not None]
        are_few, log = len(stale) < len(self._uncleared) / 2, self._log
        self._log = GradientLog(
            steps=log.steps + 1,
            stale=log.stale + bool(stale),
            stale_names=tuple(names[id(each)] for each in stale if are_few and id(each) in names)
            if stale
            else None,
            cleared=log.cleared + (self._had_gradient and self._is_cleared),
            wasteful=log.wasteful + bool(lost_batches),
            lost_batches=lost_batches,
        )
        self._had_gradient = self._is_cleared = False
        return self._log


class Rates:
    def __init__(self) -> None:
        self._peak = self._total = 0.0
        self._steps = self._useful_steps = 0

    def after_step(self, rate: float) -> VanishedRate | None:
        self._peak, self._total, self._steps = max(self._peak, rate), self._total + rate, self._steps + 1
        if rate < VANISHED_RATE * self._peak:
            return VanishedRate(self._steps, self._useful_steps, rate, self._peak, self._total)
        self._useful_steps = self._steps
        return None


class Motion:
    def __init__(self) -> None:
        self._has_moved, self._still = False, 0

    def after_sizes(self, sizes: StepSizes) -> Standstill | None:
        self._has_moved |= bool(sizes.update.any())
        self._still = self._still + 1 if sizes.lack_gradients and self._has_moved else 0
        return Standstill(self._still) if self._still else None
