"""Shows that a whole model is fresh by drawing its numbers again from the process's seed.

Half precision and tiny layers have no last digits that tell. But if every number of every parameter is the
rounding of what the generator drew, nothing has been learned. The global generator is only read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from skipscope.initialisation.initial_values import NORMAL_BLOCK, is_dense_float

_MOST_DRAWS = 2**24
_CHUNK = 2**16
_SIGNS = 64
"""So many signs of a tensor are enough to find its place among the draws."""
_MOST_PLACES = 8
_FEWEST_TO_FIND = 4
"""Fewer numbers might match one of many places by chance."""
_ARITHMETIC = 2.0**-22
"""The error of scaling a draw in float32, as a fraction of the largest number."""


class _Draw(NamedTuple):
    """A parameter that was drawn again."""

    scale: float
    """The bound or the standard deviation."""
    state: Tensor
    """The generator's, afterwards."""


def are_initial_draws(parameters: Iterable[Tensor]) -> bool:
    """Whether each is a round constant, or a uniform or normal draw of the CPU since it was last seeded.

    They should come in the order of their creation, since a small one is found only next to its neighbours.
    """
    tensors = [each.detach() for each in parameters]
    if sum(each.numel() for each in tensors) > _MOST_DRAWS or not all(map(is_dense_float, tensors)):
        return False
    history = _History()
    draws = [_Draw(0, history.state_at(0))]
    constants = {0.0}
    for before, tensor in zip([None, *tensors], tensors, strict=False):
        values = tensor.flatten().cpu()
        constant = _round_constant(values)
        if constant is not None and (len(values) > 1 or constant in constants):
            constants.add(constant)
        elif draw := _next_draw(values, before, draws[-2:]) or history.find(values, draws):
            draws.append(draw)
        else:
            return False
    return len(draws) > 1


def _round_constant(values: Tensor) -> float | None:
    constant = _to_one_digit(float(values[0]))
    return constant if (values == constant).all() or (values.float() == constant).all() else None


def _to_one_digit(number: float) -> float:
    return float(f"{number:.1g}")


def _next_draw(values: Tensor, before: Tensor | None, latest: Sequence[_Draw]) -> _Draw | None:
    """Right after one of the latest draws, or after the default values that `before` has since lost."""
    scales = [_to_one_digit(latest[0].scale)]
    if before is not None and before.ndim > 1:
        scales.append(before[0].numel() ** -0.5)
    gaps = [0] if before is None else [0, before.numel()]
    states = (_advanced(draw.state, gap) for gap in gaps for draw in reversed(latest))
    return _first_match(values, states, scales)


def _first_match(values: Tensor, states: Iterable[Tensor], scales: Sequence[float] = ()) -> _Draw | None:
    """A single number fits any draw at some scale, so it has to have one of `scales`."""
    for state in states:
        for is_normal in False, True:
            generator, draws = _generator(state), torch.empty_like(values, dtype=torch.float32)
            if is_normal:
                draws.normal_(generator=generator)
            else:
                draws.uniform_(-1, 1, generator=generator)
            low, high = _scale_range(values, draws)
            if 0 < low <= high and (len(values) > 1 or any(low <= each <= high for each in scales)):
                return _Draw((low + high) / 2, generator.get_state())
    return None


def _scale_range(values: Tensor, draws: Tensor) -> tuple[float, float]:
    """The lowest and the highest scale at which all the draws round to the values."""
    precision, exact = torch.finfo(values.dtype), values.double()
    spacing = precision.eps * exact.abs().clamp(min=precision.tiny).log2().floor().exp2()
    error = spacing / 2 + _ARITHMETIC * exact.abs().max()
    ends = (exact - error) / draws, (exact + error) / draws
    return float(torch.minimum(*ends).max()), float(torch.maximum(*ends).min())


class _History:
    """What the global generator has drawn since it was last seeded."""

    def state_at(self, place: int) -> Tensor:
        return _advanced(torch.Generator("cpu").manual_seed(torch.initial_seed()).get_state(), place)

    def find(self, values: Tensor, earlier: Sequence[_Draw]) -> _Draw | None:
        """By its signs or, if it has too few, after any of the `earlier` draws."""
        if len(values) < _FEWEST_TO_FIND:
            return None
        found = _first_match(values, map(self.state_at, self._places(values)))
        return found or _first_match(values, (each.state for each in earlier if len(values) < _SIGNS))

    def _places(self, values: Tensor) -> Iterator[int]:
        """Those whose draws give the signs of the first values.

        A uniform number is positive if its draw from [0, 1) is in the upper half. In the second half of a
        block of normal numbers, which holds the sines, it is the other way round.
        """
        signs = list(enumerate((values[:_SIGNS] > 0).tolist()))
        blocks = len(values) if len(values) % NORMAL_BLOCK == 0 else max(len(values) - NORMAL_BLOCK, 0)
        sines = [(at, not sign) for at, sign in signs[:blocks] if at % NORMAL_BLOCK >= NORMAL_BLOCK // 2]
        upper = self._upper_halves
        count = max(len(upper) - len(values) + 1, 0)
        for expected in signs, sines:
            fits = upper.new_ones(count)
            for at, is_upper in expected:
                fits &= upper[at : at + count] == is_upper
            if fits.count_nonzero() <= _MOST_PLACES:
                yield from fits.nonzero().flatten().tolist()

    @cached_property
    def _upper_halves(self) -> Tensor:
        """For each draw from [0, 1), up to those that the global generator would make next."""
        upcoming = _uniform(_generator(torch.get_rng_state()), 2)
        generator, chunks = _generator(self.state_at(0)), []
        for _ in range(_MOST_DRAWS // _CHUNK):
            draws = _uniform(generator, _CHUNK)
            chunks.append(draws > 0.5)
            if ((draws[:-1] == upcoming[0]) & (draws[1:] == upcoming[1])).any():
                break
        return torch.cat(chunks)


def _generator(state: Tensor) -> torch.Generator:
    return torch.Generator("cpu").set_state(state)


def _uniform(generator: torch.Generator, count: int) -> Tensor:
    return torch.rand(count, generator=generator, dtype=torch.float32, device="cpu")


def _advanced(state: Tensor, count: int) -> Tensor:
    _uniform(generator := _generator(state), count)
    return generator.get_state()
