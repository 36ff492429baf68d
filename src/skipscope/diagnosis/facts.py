"""What is known of one training set-up."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import NoneType
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from skipscope.errors import CannotRunError

Fact = TypeVar("Fact")
Collector = TypeVar("Collector", bound=Callable[..., Any])

_COLLECTORS: dict[type, Callable[..., Any]] = {}


def collector(function: Collector) -> Collector:
    """Declare how to find the fact that a function returns, from those that its parameters name.

    One that needs a costly fact only in some cases takes the `Facts`, and asks for it then.
    """
    _COLLECTORS[_need(get_type_hints(function)["return"]).kind] = function
    return function


class Facts:
    """Holds one fact of each class, and never replaces it. One that is missing is collected on demand."""

    def __init__(self, *given: object) -> None:
        self._known: dict[type, Any] = {}
        self.add(*given)

    def add(self, *facts: object) -> None:
        """A None among them is passed over."""
        for fact in facts:
            if fact is not None:
                assert type(fact) not in self._known, f"{type(fact).__name__} was already known or asked for."
                self._known[type(fact)] = fact

    def get(self, kind: type[Fact]) -> Fact | None:
        """None if there is no such fact, or if its collector lacks another."""
        if kind not in self._known and kind in _COLLECTORS:
            found = None
            with suppress(CannotRunError):
                found = self.call(_COLLECTORS[kind])
            self._known[kind] = found
        return self._known.get(kind)

    def __contains__(self, kind: type) -> bool:
        return self.get(kind) is not None

    def __getitem__(self, kind: type[Fact]) -> Fact:
        if (fact := self.get(kind)) is None:
            raise CannotRunError(f"There is no {kind.__name__}.")
        return fact

    def call(self, function: Callable[..., Fact], *first: object) -> Fact | None:
        """Give a function the facts that its further parameters name. None if it cannot do without one."""
        given = list(first)
        for kind, is_optional in needs(function)[len(first) :]:
            if (fact := self if kind is Facts else self.get(kind)) is None and not is_optional:
                return None
            given.append(fact)
        return function(*given)


class Need(NamedTuple):
    kind: type
    is_optional: bool


@cache
def needs(function: Callable[..., Any]) -> list[Need]:
    """From the annotations of its parameters, each of which is `Kind` or `Kind | None`."""
    hints = get_type_hints(function)
    return [_need(hints[name]) for name in inspect.signature(function).parameters]


def _need(annotation: Any) -> Need:
    options = get_args(annotation) or (annotation,)
    return Need(options[0], NoneType in options)
