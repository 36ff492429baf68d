"""The backward passes that wait for an optimiser's step."""

from torch.optim import Optimizer

from skipscope.capture.modules import parameters_of
from skipscope.replay.backward_pass import BackwardPass, has_gradient
from skipscope.watching.model_run import weights_of


class PendingPasses(list[BackwardPass]):
    def __init__(self) -> None:
        super().__init__()
        self.left_over: list[BackwardPass] = []
        """Those of other models, which the latest step has left for their own optimisers."""
        self.lost_batches = 0
        """The batches whose gradients were cleared since the last step."""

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
        if self.left_over or (passes[1:] and not passes[0].modes.keys() <= passes[-1].modes.keys()):
            trained = weights_of(optimizer)
            own = [each for each in passes if not each.modes or not trained.isdisjoint(map(id, each.weights))]
            own = own or ([] if self.left_over else passes)
            passes, self.left_over = own, [each for each in passes if each not in own]
        return passes, lost_batches
