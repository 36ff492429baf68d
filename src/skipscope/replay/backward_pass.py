"""What is known of one backward pass. Its numbers are known once the buffers have been fetched."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skipscope.capture.modules import parameters_of
from skipscope.graph.nodes import Line
from skipscope.measurement.angles import as_real
from skipscope.replay.device_buffer import Reading, own_numbers
from skipscope.replay.examples import Examples
from skipscope.replay.recording import Recording

_LEAST_SCALE = 2**-12


class Glimpse(NamedTuple):
    """A tensor that went into or came out of a pass: all of it, or else a sum for each example."""

    reading: Reading
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_whole: bool


class Clip(NamedTuple):
    """A call that clips gradients."""

    line: Line | None
    limit: float
    weight: int
    """The id of the last of those that it was given."""
    norm: Reading | None
    is_scaled: bool
    is_early: bool
    """It came before the pass, and after the step before that."""


@dataclass(eq=False)
class BackwardPass:
    modes: dict[nn.Module, bool] = field(default_factory=dict)
    """For each model that was called with gradients, whether it was in train mode. Emptied at its step."""
    run: int | None = None
    """The number of the run whose step has used it."""
    returns_gradients: bool = False
    """As `torch.autograd.grad` does, which leaves none on the weights."""
    shows_calls: bool = True
    """False where its models were found from its graph, since none was called."""
    has_loss: bool = True
    """False where it is given the gradient of a model's outputs, as a pipeline's earlier stage is."""
    is_repeat: bool = False
    """Another pass of the same step has gone before it, and was cleared, as under SAM."""
    is_in_vain: bool = False
    """It is one of very many of its model that no step has used."""
    count: int = 0
    """The number of examples."""
    wants_input_gradient: bool = False
    inputs: list[Glimpse] = field(default_factory=list)
    outputs: list[Glimpse] = field(default_factory=list)
    targets: list[Glimpse] = field(default_factory=list)
    """Whatever the loss read beside the outputs."""
    examples: Examples | None = None
    labels: Examples | None = None
    """Of the first model's main input, and of the first of the `targets` that has as many."""
    has_one_input: bool = False
    losses: list[Reading | float] = field(default_factory=list)
    """Without a GradScaler's factor."""
    scaled: Reading | None = None
    """With that factor, if there is one."""
    is_unscaled: bool = False
    """The scaler has taken that factor out of the gradients."""
    clips: list[Clip] = field(default_factory=list)
    gradients: list[Reading] = field(default_factory=list)
    """Sums of a few of them."""
    record: Callable[[], Recording | None] | None = None
    operations: int = 0
    """How many were recorded."""

    @cached_property
    def loss(self) -> float:
        return sum(map(float, self.losses))

    @cached_property
    def scale(self) -> float | None:
        if self.scaled is None:
            return None
        ratio = float(self.scaled) / (self.loss or math.inf)
        return ratio if 0 < ratio < math.inf else 1.0

    @cached_property
    def recording(self) -> Recording | None:
        record, self.record = self.record, None
        return record() if record else None

    @property
    def is_finite(self) -> bool:
        """A GradScaler skips a step whose gradient is not, and lowers its scale, which may be in vain."""
        if self.scale is not None:
            return math.isfinite(self.loss) and self.scale > _LEAST_SCALE
        return math.isfinite(self.loss + sum(map(float, self.gradients)))

    @property
    def weights(self) -> list[Tensor]:
        return [each for module in self.modes for each in parameters_of(module)]

    def for_the_record(self) -> "BackwardPass":
        """Without the user's modules, and without the buffers' memory."""
        kept = BackwardPass(losses=[self.loss], operations=self.operations, is_repeat=self.is_repeat)
        kept.recording, kept.scale = self.recording, self.scale
        return kept

    def repeats(self, other: "BackwardPass") -> bool:
        """Whether it is about the same batch, as in a line search, or an attack that changes the inputs."""
        if other.wants_input_gradient or not (self.inputs and other.inputs):
            return True
        return torch.equal(self.inputs[0].reading.tensor, other.inputs[0].reading.tensor)


def has_gradient(weight: Tensor) -> bool:
    """One that is not all zeros. This reads from the device."""
    gradient = weight.grad if weight.is_leaf else None
    if gradient is None:
        return False
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    numbers = own_numbers(as_real(gradient))
    return bool(gradient.numel()) if numbers is None else bool(numbers.any())


def is_made_from(loss: Tensor, source: Tensor) -> bool:
    """Whether it is `source`, perhaps scaled or reduced, with no other term that has a gradient."""
    step = loss.grad_fn
    while step is not None and step is not source.grad_fn:
        earlier = [each for each, _ in step.next_functions if each is not None]
        step = earlier[0] if len(earlier) == 1 else None
    return loss is source or step is not None
