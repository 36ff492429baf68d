"""A function mode that only looks at the operations of the user's own code."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from skipscope._utils._torch import unobserved
from skipscope.capture.calls import all_keywords
from skipscope.errors import raise_if_from_signal


class FollowingMode(TorchFunctionMode):
    """It follows at most so many operations of a pass, and no more after a fault of its own."""

    def __init__(self, listens: Callable[[], bool], most_operations: int) -> None:
        super().__init__()
        self._listens, self._most_operations, self._operations = listens, most_operations, 0

    @property
    def is_exhausted(self) -> bool:
        return self._operations > self._most_operations

    def end_pass(self) -> None:
        self._operations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        kwargs = all_keywords(func, args, kwargs)
        result = func(*args, **kwargs)
        if self._is_of_interest(func, result) and self._listens():
            self._operations += 1
            try:
                with unobserved():
                    if not self.is_exhausted:
                        self._follow(func, args, kwargs, result)
            except Exception as error:
                raise_if_from_signal(error)
                self._operations += self._most_operations
        return result

    def _is_of_interest(self, func: Any, result: Any) -> bool:
        return isinstance(result, torch.Tensor)

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        raise NotImplementedError
