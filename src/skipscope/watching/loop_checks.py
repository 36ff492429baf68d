"""Checks for the mistakes that only a running loop shows."""

from collections.abc import Iterator

from torch import Tensor

from skipscope.diagnosis.fault import Severity
from skipscope.diagnosis.trial import FIRST_TRIAL
from skipscope.errors import first_few
from skipscope.records import Finding
from skipscope.report.format import number, plural
from skipscope.watching.backward_pass import has_gradient
from skipscope.watching.weight_sample import StepSizes

OFTEN = 3
"""What happens in so many steps is the loop's habit, and no accident."""
_VANISHED, _EARLY = 0.02, 100
"""A rate has vanished early if it is this fraction of its peak before it has made so many full steps."""


def finding(code: str, severity: Severity, message: str, remedy: str, layer: str = "") -> Finding:
    return Finding(code=code, severity=severity, layer=layer, message=message, remedy=remedy)


class GradientChecks:
    """Follows the gradients of the optimisers' weights through the first steps."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.ever_had_gradient = False
        self._steps = 0
        self._uncleared: list[Tensor] = []
        self._had_gradient = self._is_cleared = False
        self._stale = self._cleared = self._wasteful = 0

    @property
    def is_done(self) -> bool:
        return self._steps >= FIRST_TRIAL

    def before_backward(self) -> None:
        self._uncleared = list(filter(has_gradient, self._uncleared))

    def after_backward(self) -> None:
        self._had_gradient = self._had_gradient or any(map(has_gradient, self.weights))
        self.ever_had_gradient |= self._had_gradient

    def before_step(self) -> None:
        self._is_cleared = not any(map(has_gradient, self.weights))

    def after_step(self, lost_batches: int, names: dict[int, str]) -> Iterator[Finding]:
        """`lost_batches` were passed backward, and their gradients cleared, since the last step."""
        stale, self._uncleared = self._uncleared, [each for each in self.weights if each.grad is not None]
        self._steps += 1
        self._stale += bool(stale)
        self._cleared += self._had_gradient and self._is_cleared
        self._wasteful += bool(lost_batches)
        self._had_gradient = self._is_cleared = False
        if stale and self._stale == OFTEN:
            named = [names[id(each)] for each in stale if id(each) in names]
            whose = f" of {first_few(named, 3)}" if named and len(stale) < len(self._uncleared) / 2 else ""
            yield finding(
                "stale_gradients",
                "failing" if self._steps <= OFTEN + 1 else "at_risk",
                f"The gradients{whose} are not cleared after an optimiser's step, so the next step applies "
                "the old ones again, with the new added.",
                "Call optimizer.zero_grad() once for each optimizer.step(), after it or before the next "
                "backward().",
            )
        if self._cleared == OFTEN:
            yield finding(
                "not_updated",
                "failing",
                "The gradients are cleared between backward() and optimizer.step(), so the step has "
                "nothing to apply.",
                "Call optimizer.zero_grad() after optimizer.step(), or before backward().",
            )
        if lost_batches and self._wasteful == self._steps >= 2:
            yield finding(
                "not_updated",
                "at_risk",
                f"Only 1 of {lost_batches + 1:,} batches reaches each step: the others' gradients are "
                "cleared before optimizer.step().",
                "Step after each batch or, to accumulate gradients, call optimizer.zero_grad() only after "
                "a step.",
            )


class ScheduleCheck:
    """A schedule that counts epochs, and is stepped after each batch, ends almost at once."""

    def __init__(self) -> None:
        self._peak = self._total = 0.0
        self._steps = self._last_useful = 0

    def after_step(self, rate: float) -> Finding | None:
        self._peak, self._total, self._steps = max(self._peak, rate), self._total + rate, self._steps + 1
        if rate >= _VANISHED * self._peak:
            self._last_useful = self._steps
        if self._steps != max(3 * self._last_useful, 20) or self._total >= _EARLY * self._peak:
            return None
        return finding(
            "lr_too_low",
            "at_risk",
            f"The learning rate fell from {self._peak:.3g} to almost nothing within "
            f"{plural(self._last_useful, 'step')}, and is now {number(rate)}.",
            "If the schedule counts epochs, call scheduler.step() once in each epoch, and not after each "
            "batch. Otherwise stretch it over the run.",
        )


class StandstillCheck:
    """Weights that have been trained get no gradient any more."""

    def __init__(self) -> None:
        self._has_moved, self._still = False, 0

    def after_sizes(self, sizes: StepSizes) -> Finding | None:
        self._has_moved |= bool(sizes.update.any())
        self._still = self._still + 1 if sizes.lack_gradients and self._has_moved else 0
        if self._still != OFTEN:
            return None
        return finding(
            "not_updated",
            "failing",
            "The optimiser's weights no longer get a gradient, and have stopped changing. The model has "
            "probably been given other weights since the optimiser was built.",
            "Build the optimiser again after replacing the model or its weights, or load them in place.",
        )


def never_backward(steps: int) -> Finding:
    message = (
        f"The optimiser has taken {plural(steps, 'step')} without a gradient: backward() is never called."
    )
    return finding("not_updated", "failing", message, "Call loss.backward() before optimizer.step().")


def cut_off() -> Finding:
    return finding(
        "stuck",
        "failing",
        "backward() gives none of the model's weights a gradient: autograd cannot trace the loss to the "
        "model's output.",
        "Compute the loss from the output with PyTorch's operators, without detach(), no_grad, item(), "
        "NumPy or torch.tensor().",
    )
