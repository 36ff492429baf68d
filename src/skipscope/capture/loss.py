"""Calls a user's loss function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from skipscope.errors import InputError, wrap_user_errors

Loss = Callable[[Any, Any], Tensor]
"""Takes what the model returned and the targets, or None, and gives one number."""

ADVICE = "Pass a function loss(output, labels) that returns one number as a tensor."


def call_loss(loss: Loss, result: Any, targets: Any) -> Tensor:
    advice = f"{ADVICE} Its labels must fit the output, with classes numbered from 0."
    with wrap_user_errors("The loss failed", advice, raises=InputError):
        value = loss(result, targets)
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"The loss returned {got}. {ADVICE}")
    return value
