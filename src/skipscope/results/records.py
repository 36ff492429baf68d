"""Plain rows and findings. Angles are in radians; a field that does not apply is None."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["healthy", "at_risk", "failing"]
Severity = Literal["note", "at_risk", "failing"]
Subject = Literal["data", "loss", "optimiser", "network", "loop"]
FixKind = Literal[
    "lr", "warmup", "weights", "add_skip", "add_gate", "add_norm", "pre_norm", "scale_branches", "edit"
]
Source = Literal["measured", "exact", "approximate", "resumed", "unreliable"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    """The signal after one operation."""

    name: str
    angle: float
    """The mean, over pairs of distinct inputs, of the angle between their flattened features."""
    rms: float
    grad_rms: float
    """The root mean square of the loss's gradient with respect to this signal."""

    op: str = ""
    """The operator, such as "linear", "relu" or "add"."""
    block: str = ""
    """The path of the repeated module that holds the operation, such as "layer1.0"."""
    shape: tuple[int, ...] = ()
    trunk: bool = True
    """Whether all of the signal passes through this row, rather than some of it around it."""
    source: Source = "measured"
    """Where the numbers come from. A predicted row is "exact" at infinite width, "approximate" from the
    first approximate rule on, "measured" at an operator with no rule, and "resumed" after one. It is
    "unreliable" where the theory expects its own angle to be over 6° off."""

    angle_std: float | None = None
    angle_within: float | None = None
    angle_between: float | None = None
    token_angle: float | None = None
    """The mean angle between the tokens of one sequence."""

    channel_mean: float | None = None
    """The root mean square, over channels, of each channel's mean over inputs and positions."""
    channel_var: float | None = None
    """The mean, over channels, of each channel's variance over inputs and positions."""
    effective_rank: float | None = None
    dead: float | None = None
    """The fraction of channels that no input switches on."""
    saturated: float | None = None
    """The fraction of values on the flat ends of a bounded activation."""
    gate: float | None = None
    """The mean value of a gate: 0 is closed and 1 is open."""
    finite: bool = True
    """False where the real pass overflowed or gave NaN."""

    log10_rms: float | None = None
    """Predicted scales as logarithms, which stay finite where `rms` and `grad_rms` leave a float's range."""
    log10_grad_rms: float | None = None
    finite_angle: float | None = None
    """The predicted median angle over seeds at the model's real widths."""
    angle_low: float | None = None
    """With `angle_high`, the band that is predicted to hold 90% of seeds."""
    angle_high: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Location:
    """A line of the user's own code."""

    file: str
    line: int
    text: str = ""
    """What stands there, without its indentation."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Fix:
    """One change that may cure a fault. Its losses are None if it was not tried."""

    kind: FixKind
    value: float | None = None
    """The peak rate for "lr", and the branch's factor for "add_skip" and "scale_branches"."""
    loss_before: float | None = None
    """The loss without the change, after as many steps on the user's batches as the fix was tried for."""
    loss_after: float | None = None
    group_lrs: tuple[float, ...] = ()
    """The peak rate of each parameter group, where the fix sets them or was tried at them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One fault: where it starts, what causes it and what to do."""

    code: str
    severity: Severity
    layer: str
    """The row at which it starts. It is only nominal unless the subject is the network."""
    message: str
    remedy: str
    step: int | None = None
    """In a watched run, the step at which it was seen. Steps are counted from 0."""
    subject: Subject = "network"
    location: Location | None = None
    """The line to look at."""
    fixes: tuple[Fix, ...] = ()
    """The best first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One layer at one step of a run."""

    step: int
    layer: str
    angle: float | None = None
    """As in a `Layer`, like `token_angle`, `rms`, `dead` and `gate`."""
    token_angle: float | None = None
    rms: float | None = None
    dead: float | None = None
    gate: float | None = None
    attention_logit: float | None = None
    """The largest score that goes into an attention's softmax."""
    update: float | None = None
    """For a parameter, the size of one step's change relative to its own size."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Separation:
    """The mean angles, in radians, between inputs of one class and of different classes."""

    step: int
    layer: str
    within: float
    between: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """A few steps of the user's optimiser, which were undone afterwards."""

    verdict: Verdict | None
    """The forecast for the whole run. None where so few steps cannot tell."""
    lr: tuple[float, ...]
    """The rate of each parameter group."""
    new_weights: bool = False
    """It started from repaired weights."""
    losses: tuple[float, ...]
    """The loss at each step."""
    constant_losses: tuple[float, ...] = ()
    """The loss, on the same batches, of the best output that ignores the input. Empty if there is none."""
    updates: dict[str, float]
    """For each parameter, the size of its whole change relative to its size at the start."""
    angles: dict[str, tuple[float, float]]
    """For each row of the trunk, the mean angle between inputs before and after."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """One parameter that a repair sets."""

    parameter: str
    action: str
    reason: str
