"""What each variable of a polynomial is made from, which tells whether two of them are independent.

A layer of weights gives units that are independent of all earlier ones: a new *source*. Any other operation
gives a function of its operands' sources.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import combinations, product
from operator import or_

import torch
from torch import Tensor

from skipscope.graph.elementwise import Function
from skipscope.theory import polynomial
from skipscope.theory.gaussian.quadrature import EVEN_NODES
from skipscope.theory.polynomial import Terms
from skipscope.theory.state import GaussianState

Move = tuple[int, int] | None
"""The start and the length of a slice of units, their negatives for a part of a concatenation, or None for a
move to unknown places."""
Path = tuple[Move, ...]

_MOST_PATHS = 32  # further ones count as unknown
_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Lineage:
    sources: dict[Path, int] = field(default_factory=dict)
    """For each way in which units have come here, a bit for each source."""
    gaussian: bool = True
    uneven: bool = False
    """Whether some units vary far more over the batch than others."""
    function: tuple[GaussianState, Function] | None = None
    """The state of which the variable is an elementwise function, and that function."""

    @classmethod
    def joint(cls, parts: Iterable[Lineage]) -> Lineage:
        """That of a linear function of the parts."""
        sources: dict[Path, int] = {}
        gaussian, uneven = True, False
        for part in parts:
            for path, bits in part.sources.items():
                path = path if path in sources or len(sources) < _MOST_PATHS else (None,)
                sources[path] = sources.get(path, 0) | bits
            gaussian, uneven = gaussian and part.gaussian, uneven or part.uneven
        return cls(sources, gaussian, uneven)

    def moved(self, move: Move, units: Tensor) -> Lineage:
        """After a move of the units that this map numbers. A part that is put back is recognised again."""
        if has_copies(units):  # then any of them may be anywhere
            return replace(self, sources={(None,): reduce(or_, self.sources.values(), 0)}, function=None)
        in_order = bool((_first_head(units).diff() > 0).all())

        def after(path: Path) -> Path:
            if path[-1:] == (None,):
                return path
            if move and not in_order:
                return (*path, move, None)
            return path[:-1] if move and path[-1:] == ((-move[0], -move[1]),) else (*path, move)

        parts = [Lineage({after(path): bits}) for path, bits in self.sources.items()]
        return self.joint([replace(self, sources={}), *parts])

    def overlaps(self, other: Lineage) -> bool:
        """Whether a source's unit may lie at the same place in both."""
        pairs = product(self.sources.items(), other.sources.items())
        return any(a & b and (x == y or _covers(x, y) or _covers(y, x)) for (x, a), (y, b) in pairs)

    @property
    def repeats(self) -> bool:
        """Whether a source's unit may lie at several places."""
        return any(first & second for first, second in combinations(self.sources.values(), 2))

    @property
    def in_order(self) -> bool:
        """Whether each source's units lie in one known order."""
        return not self.repeats and all(path[-1:] != (None,) for path in self.sources)


def _covers(path: Path, other: Path) -> bool:
    """Whether `path` ends at unknown places, and the two go the same way as far as both are known."""
    return path[-1:] == (None,) and all(a == b for a, b in zip(path[:-1], other, strict=False))


def has_copies(units: Tensor) -> bool:
    """Whether a map of units repeats some within a head. Whole heads repeat in grouped-query attention."""
    return len(_first_head(units).unique()) < len(_first_head(units))


def _first_head(units: Tensor) -> Tensor:
    return units.flatten()[: next((size for size in reversed(units.shape) if size > 1), 1)]


Lineages = dict[GaussianState, Lineage]


def of_polynomial(terms: Terms, lineages: Lineages) -> Lineage:
    lineage = Lineage.joint(lineages[each] for each in polynomial.variables(terms))
    linear = all(sum(not each.fixed for each in factors) < 2 for factors in terms)
    return lineage if linear else replace(lineage, gaussian=False)


def dependent_pairs(first: Terms, second: Terms, lineages: Lineages) -> Iterator[tuple[GaussianState, ...]]:
    """The variables of two polynomials that are not the same, and not independent either."""
    for x, y in product(*(dict.fromkeys(polynomial.variables(each)) for each in (first, second))):
        if x is not y and lineages[x].overlaps(lineages[y]):
            yield x, y


def unified(first: Terms, second: Terms, lineages: Lineages) -> Terms:
    """`second`, written in the variables of `first` where it can be, as sigmoid(−z) is 1 − sigmoid(z)."""
    for x, y in list(dependent_pairs(first, second, lineages)):
        ours, theirs = lineages[x].function, lineages[y].function
        if ours and theirs and ours[0] is theirs[0] and (line := linear_fit(ours[1], theirs[1])):
            second = polynomial.substitute(second, y, {(x,): line[0], (): line[1]})
    return second


def linear_fit(first: Function, second: Function) -> tuple[float, float] | None:
    """The slope and the offset with which `second` is a linear function of `first`, if it is."""
    z = torch.cat([EVEN_NODES / 100, EVEN_NODES, EVEN_NODES * 10])
    x, y = first(z.clone()), second(z.clone())
    slope = ((x - x.mean()) @ (y - y.mean()) / (x - x.mean()).square().sum()).item()
    offset = (y - slope * x).mean().item()
    error = (y - slope * x - offset).abs().max().item()
    return (slope, offset) if error <= _ROUNDING * y.abs().max().item() else None


def are_correlated(first: Terms, second: Terms, lineages: Lineages) -> bool:
    """Whether dependent variables add to the variance of a sum.

    They do not where they are multiplied by an independent variable of mean zero.
    """

    def cancels(own: tuple[GaussianState, ...], other: tuple[GaussianState, ...]) -> bool:
        rest = [each for each in (*own, *other) if not each.fixed]
        return any(
            not (x.fixed or x in other or x.mean.any())
            and not any(y is not x and lineages[x].overlaps(lineages[y]) for y in rest)
            for x in own
        )

    return any(
        any(dependent_pairs({x: 1}, {y: 1}, lineages)) and not (cancels(x, y) or cancels(y, x))
        for x, y in product(first, second)
    )
