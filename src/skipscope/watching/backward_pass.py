"""What is known of one backward pass until an optimiser steps."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from skipscope.graph import Node, Value
from skipscope.watching.recording import Recording, module_of
from skipscope.watching.weight_sample import is_plain


@dataclass
class BackwardPass:
    loss: float
    """Without a GradScaler's factor."""
    scale: float | None = None
    """That factor, if there is one."""
    value: Value | None = None
    calls: list[Node] = field(default_factory=list)

    @cached_property
    def recording(self) -> Recording | None:
        """With copies of its data."""
        if recording := Recording.of(self.value, self.calls):
            recording.copy_data()
        return recording

    @property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(map(module_of, self.calls)))

    @property
    def has_gradients(self) -> bool:
        """Whether any weight of its modules has one now."""
        return any(has_gradient(each) for module in self.modules for each in module.parameters())

    def repeats(self, other: "BackwardPass") -> bool:
        """Whether it is about the same batch, as in a line search, or an attack that changes the inputs."""
        mine, theirs = (next((v for call in each.calls for v in call.inputs), None) for each in (self, other))
        if mine is None or theirs is None or mine.tensor is None or theirs.tensor is None:
            return True
        return theirs.requires_grad or torch.equal(
            mine.tensor.cpu().to_dense(), theirs.tensor.cpu().to_dense()
        )


def has_gradient(weight: Tensor) -> bool:
    """One that is not all zeros."""
    gradient = weight.grad if weight.is_leaf else None
    if gradient is None or not is_plain(gradient):
        return gradient is not None
    return bool(gradient.flatten()[:64].any() or gradient.any())
