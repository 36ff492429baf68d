"""The backward passes that wait for an optimiser's step."""

from torch import Tensor
from torch.optim import Optimizer

from skipscope.capture.modules import parameters_of
from skipscope.capture.source import running_line
from skipscope.replay.backward_pass import BackwardPass, Clip, has_gradient
from skipscope.replay.device_buffer import Reading
from skipscope.watching.weight_sample import weights_of


class PendingPasses(list[BackwardPass]):
    def __init__(self) -> None:
        super().__init__()
        self.left_over: list[BackwardPass] = []
        """Those of other models, which the latest step has left for their own optimisers."""
        self._early_clip: Clip | None = None
        """The latest of those that no pass or step has followed."""
        self.lost_batches = 0
        """The batches whose gradients were cleared since the last step."""

    def add(self, current: BackwardPass) -> None:
        if self._early_clip:
            current.clips, self._early_clip = [self._early_clip], None
        self.append(current)

    def clipped(self, limit: float, weight: Tensor, norm: Reading | None) -> None:
        latest = next(reversed(self or self.left_over), None)
        is_scaled = latest is not None and latest.scaled is not None and not latest.is_unscaled
        clip = Clip(running_line(), limit, id(weight), norm, is_scaled, is_early=latest is None)
        if latest is None:
            self._early_clip = clip
        else:
            latest.clips.append(clip)

    def are_cleared(self, *, sees_zeros: bool) -> bool:
        """Whether their gradients are gone or, with `sees_zeros`, all zero. That reads the device."""
        modules = self[0].modes
        weights = (each for module in modules for each in parameters_of(module) if each.is_leaf)
        return bool(modules) and not any(
            has_gradient(each) if sees_zeros else each.grad is not None for each in weights
        )

    def take(self, optimizer: Optimizer) -> tuple[list[BackwardPass], int]:
        """Those for its step, and the lost batches. Several models may pass backward before any steps."""
        passes, lost_batches, self.lost_batches = [*self] or self.left_over, self.lost_batches, 0
        self.clear()
        self._early_clip = None
        if self.left_over or (passes[1:] and not passes[0].modes.keys() <= passes[-1].modes.keys()):
            trained = weights_of(optimizer)
            own = [each for each in passes if not each.modes or not trained.isdisjoint(map(id, each.weights))]
            own = own or ([] if self.left_over else passes)
            passes, self.left_over = own, [each for each in passes if each not in own]
        return passes, lost_batches
