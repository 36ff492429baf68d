"""The facts that only a running loop shows. `watching` collects them, and has each judged as it comes."""

from typing import NamedTuple

from skipscope.graph import Node
from skipscope.graph.nodes import Line
from skipscope.results.records import Sample
from skipscope.trials.objective_kind import ObjectiveKind

OFTEN = 3
"""What happens in so many steps is the loop's habit, and no accident."""
VANISHED_RATE = 0.02
"""A rate under this fraction of its peak does next to nothing."""


class GradientLog(NamedTuple):
    """What has become of the gradients in a run's first steps. The numbers count steps."""

    steps: int
    stale: int
    """Those that applied the last step's gradients again."""
    stale_names: tuple[str, ...] | None
    """If the latest step did: the weights, unless they are most of the model's."""
    cleared: int
    """Those whose gradients were cleared after the backward pass."""
    wasteful: int
    """Those before which the gradients of some batches were cleared."""
    lost_batches: int
    """How many that was for the latest step."""


class Clipping(NamedTuple):
    """A call has clipped the gradients of so many of a run's first steps."""

    line: Line | None
    limit: float
    steps: int
    kept: float | None
    """The fraction of the gradient that it usually leaves. None if its norm could not be read."""
    scale: float | None
    """That of a GradScaler, if it was still in the gradients."""


class IdleClipping(NamedTuple):
    """In so many steps in a row, the only clipping has come before the backward pass."""

    line: Line | None
    limit: float
    steps: int


class NoGradient:
    """Backward passes give none of the model's weights a gradient."""


class EmptySteps(NamedTuple):
    """An optimiser steps, but nothing has been passed backward."""

    steps: int


class UnusedGradients(NamedTuple):
    """After some backward passes, no optimiser has stepped and no weight has changed."""

    passes: int
    is_scaled: bool
    model: str
    """Its name, if optimisers have stepped for other models."""


class Standstill(NamedTuple):
    samples: int
    """So many in a row have found no gradient on weights that used to move."""


class VanishedRate(NamedTuple):
    """The rates of a run, at a step where they are under `VANISHED_RATE` of their peak."""

    steps: int
    useful_steps: int
    """How many had been taken when they last were not."""
    rate: float
    peak: float
    total: float


class WrongMode(NamedTuple):
    """A model trains in eval mode, or is evaluated in train mode."""

    model: str
    is_training: bool
    layers: tuple[str, ...]
    """Those that compute otherwise in the other mode."""
    line: Line | None


class SameSide(NamedTuple):
    """A generator's loss moves the scores of its samples the way that its critic's own loss does."""

    node: Node | None
    """The operation that takes the generator's loss."""
    is_raised: bool


class LoweredValues(NamedTuple):
    """An actor's loss lowers the values that all its critics give to its actions."""

    node: Node | None


class Movement(NamedTuple):
    """A quantity of a layer has left the value that it had while the loss was at its best."""

    step: int
    size: float
    layer: str
    quantity: str
    before: str
    after: str


class RisingLoss(NamedTuple):
    best: float
    smoothed: float
    risk: float
    """The rise, as a fraction of the loss's fall, times the typical update."""
    certain_rise: float
    """That part of the rise which noise never reaches."""
    typical_update: float
    largest_update: tuple[str, float]
    first_movement: Movement | None


class LayerTrends(NamedTuple):
    """A sample of each layer, and by their names the soundest values that they have had."""

    samples: tuple[Sample, ...]
    first_logits: dict[str, float]
    least_dead: dict[str, float]
    widest_angles: dict[str, float]
    widest_spreads: dict[str, float]
    """The angle times the scale, which is about the distance between inputs."""
    kind: ObjectiveKind
    beats_constant: bool
    """Whether the loss now lies clearly below that of a constant guess."""


class Recovery(NamedTuple):
    """How a run stands, some time after a warning."""

    rise: float
    calm_steps: int
    layers_have_failed: bool
