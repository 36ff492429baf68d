"""Tells an agent, which makes its own data, by how often it is asked about a few observations."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_FEW_OBSERVATIONS, _MANY_ACTIONS = 16, 20
"""An agent acts on at most so many observations at once, at least so often before the checks."""


class Actions:
    def __init__(self) -> None:
        self._calls = weakref.WeakKeyDictionary[nn.Module, Counter[int]]()
        """By the number of observations."""
        self._batch_sizes = weakref.WeakKeyDictionary[nn.Module, int]()
        """The largest with gradients."""

    def called(self, module: nn.Module, args: Sequence[Any]) -> None:
        """A call in eval mode is more probably a validation, and one with gradients a small batch.

        A bare number is the time of a differential equation.
        """
        given = args[0] if args and module.training else None
        if (
            isinstance(given, Tensor)
            and given.ndim
            and (given.is_floating_point() or given.dtype == torch.uint8)
        ):
            count = 1 if given.ndim < 2 else len(given)
            if torch.is_grad_enabled():
                self._batch_sizes[module] = max(self._batch_sizes.get(module, 0), count)
            if count <= (1 if torch.is_grad_enabled() else _FEW_OBSERVATIONS):
                self._calls.setdefault(module, Counter())[count] += 1

    def are_many(self, is_own: Callable[[nn.Module], bool], examples: int) -> bool:
        """Whether a run's modules have often been called on far fewer inputs than it trains on."""
        own = [counts for module, counts in self._calls.items() if is_own(module)]
        sizes = (size for module, size in self._batch_sizes.items() if is_own(module))
        examples = min(examples, max(sizes, default=examples))
        few = (calls for counts in own for count, calls in counts.items() if 2 * count < examples)
        return sum(few) >= _MANY_ACTIONS
