"""Notes which data a loss reads, at every step. It records nothing else, so that it costs little."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skipscope._utils._torch import unobserved
from skipscope.capture.calls import all_keywords, only_fetches
from skipscope.errors import raise_if_from_signal
from skipscope.graph.ops import op_name

_MOST_OPERATIONS = 60
"""A loss of more operations is not followed from then on."""


class LossInputs(TorchFunctionMode):
    """It is active from a model's return to the backward pass."""

    def __init__(self, note: Callable[[Tensor], None], listens: Callable[[], bool]) -> None:
        super().__init__()
        self.is_wanted = True
        self.scalar: Tensor | None = None
        """The latest that has a gradient. A loop may stop at a loss of NaN, before its backward pass."""
        self._note, self._listens = note, listens
        self._seen: set[int] = set()
        self._operations = 0

    def end_pass(self) -> None:
        self.is_wanted &= self._operations <= _MOST_OPERATIONS
        self._seen, self._operations, self.scalar = set(), 0, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        kwargs = all_keywords(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and self._listens():
            try:
                with unobserved():
                    self._follow(func, args, kwargs, result)
            except Exception as error:
                raise_if_from_signal(error)
                self._operations += _MOST_OPERATIONS
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            return
        if result.requires_grad:
            if not result.ndim:
                self.scalar = result.detach()
        elif args and isinstance(args[0], Tensor) and only_fetches(op_name(func), args, result):
            if args[0].requires_grad or id(args[0]) in self._seen:
                self._seen.add(id(result))
            return
        for each in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(each, Tensor) and not each.requires_grad and id(each) not in self._seen:
                self._seen.add(id(each))
                self._note(each)
        if not result.requires_grad:
            self._seen.add(id(result))
