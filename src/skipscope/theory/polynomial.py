"""Sums of products of independent variables: `GaussianState`s, or the fused path's `Moments`.

In T·H + (1 − T)·h the two summands are not independent, though T, H and h are. Arithmetic is therefore
kept as a polynomial in independent variables, and moments are taken of the whole.
"""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from operator import add, mul
from typing import Any, TypeVar

Variable = TypeVar("Variable")

Terms = dict[tuple[Any, ...], float]
"""The coefficient of each product. The empty product is 1."""


def plus(first: Terms, second: Terms) -> Terms:
    return _collected([*first.items(), *second.items()])


def times(first: Terms, second: Terms) -> Terms:
    """The product of polynomials that share no variable."""
    return _collected([(left + right, a * b) for left, a in first.items() for right, b in second.items()])


def substitute(terms: Terms, variable: Any, replacement: Terms) -> Terms:
    factor, rest = _split(terms, variable)
    return plus(times(factor, replacement), rest)


def variables(terms: Terms) -> Iterator[Any]:
    return (variable for product in terms for variable in product if not variable.fixed)


def share_variables(first: Terms, second: Terms) -> bool:
    return not set(variables(first)).isdisjoint(variables(second))


def evaluate(terms: Terms, one: Variable) -> Variable:
    """The polynomial's moments. `one` is the variable that is 1 at every point.

    For a variable x = m + x̃ that occurs twice, x·A + B = x̃·A + (m·A + B), and these parts are uncorrelated.
    """
    shared = next((each for each, count in Counter(variables(terms)).most_common(1) if count > 1), None)
    if shared is None:
        products = (reduce(mul, product or (one,)).times(factor) for product, factor in terms.items())
        return reduce(add, products)
    factor, rest = _split(terms, shared)
    rest = plus(times(factor, {(shared.expectation(),): 1}), rest)
    return shared.centred() * evaluate(factor, one) + evaluate(rest, one)


def _split(terms: Terms, variable: Any) -> tuple[Terms, Terms]:
    """A and B, where the polynomial is variable·A + B."""
    factor = {
        tuple(each for each in product if each is not variable): coefficient
        for product, coefficient in terms.items()
        if variable in product
    }
    return factor, {product: coefficient for product, coefficient in terms.items() if variable not in product}


def _collected(entries: list[tuple[tuple[Any, ...], float]]) -> Terms:
    ordering: dict[frozenset[Any], tuple[Any, ...]] = {}
    terms: Terms = {}
    for product, coefficient in entries:
        product = ordering.setdefault(frozenset(product), product)
        terms[product] = terms.get(product, 0) + coefficient
    return terms
