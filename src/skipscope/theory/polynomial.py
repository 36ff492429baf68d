"""Sums of products of independent states.

In T·H + (1 − T)·h the two summands are not independent, though T, H and h are. Arithmetic is therefore
kept as a polynomial in independent states, and moments are taken of the whole.
"""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from operator import add, mul

from skipscope.theory.state import GaussianState

Terms = dict[tuple[GaussianState, ...], float]
"""The coefficient of each product. The empty product is 1."""


def plus(first: Terms, second: Terms) -> Terms:
    return _collected([*first.items(), *second.items()])


def times(first: Terms, second: Terms) -> Terms:
    """The product of polynomials that share no state."""
    return _collected([(left + right, a * b) for left, a in first.items() for right, b in second.items()])


def variables(terms: Terms) -> Iterator[GaussianState]:
    return (state for product in terms for state in product if not state.fixed)


def share_variables(first: Terms, second: Terms) -> bool:
    return not set(variables(first)).isdisjoint(variables(second))


def evaluate(terms: Terms, one: GaussianState) -> GaussianState:
    """The polynomial's moments. `one` is the state that is 1 at every point.

    For a state x = m + x̃ that occurs twice, x·A + B = x̃·A + (m·A + B), and these parts are uncorrelated.
    """
    shared = next((state for state, count in Counter(variables(terms)).most_common(1) if count > 1), None)
    if shared is None:
        products = (reduce(mul, product or (one,)).times(factor) for product, factor in terms.items())
        return reduce(add, products)
    factor = {
        tuple(state for state in product if state is not shared): coefficient
        for product, coefficient in terms.items()
        if shared in product
    }
    rest = {product: coefficient for product, coefficient in terms.items() if shared not in product}
    rest = plus(times(factor, {(shared.expectation(),): 1}), rest)
    return shared.centred() * evaluate(factor, one) + evaluate(rest, one)


def _collected(entries: list[tuple[tuple[GaussianState, ...], float]]) -> Terms:
    ordering: dict[frozenset[GaussianState], tuple[GaussianState, ...]] = {}
    terms: Terms = {}
    for product, coefficient in entries:
        product = ordering.setdefault(frozenset(product), product)
        terms[product] = terms.get(product, 0) + coefficient
    return terms
