"""Finds the state that the user's code keeps outside its objects: globals, closures and class attributes."""

import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

MISSING = object()

CACHED_FUNCTION = type(cache(int))
_NOT_THE_USERS = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen"


class Variable(NamedTuple):
    """An attribute, a slot or a cell. Where it is not set, its value is `MISSING`."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    delete: Callable[[], None]

    @classmethod
    def attribute(cls, owner: Any, name: str) -> "Variable":
        return cls(lambda: vars(owner)[name], partial(setattr, owner, name), partial(delattr, owner, name))

    @classmethod
    def entry(cls, table: dict[str, Any], name: str) -> "Variable":
        return cls(*(partial(each, name) for each in (table.__getitem__, table.__setitem__, table.pop)))

    @classmethod
    def descriptor(cls, descriptor: Any, owner: Any) -> "Variable":
        methods = descriptor.__get__, descriptor.__set__, descriptor.__delete__
        return cls(*(partial(each, owner) for each in methods))

    def read(self) -> Any:
        with suppress(AttributeError, KeyError, ValueError):
            return self.get()
        return MISSING

    def write(self, value: Any) -> None:
        if self.read() is not value:
            self.delete() if value is MISSING else self.set(value)


def variables_of(objects: Iterable[Any]) -> list[Variable]:
    """Those that these functions and these objects' methods can reach by name, and so on from there."""
    found, seen = [], set()
    pending = [each if isinstance(each, FunctionType) else type(each) for each in objects]
    while pending:
        if id(code := pending.pop()) in seen:
            continue
        seen.add(id(code))
        for variable in _of_class(code) if isinstance(code, type) else _of_function(code):
            value = variable.read()
            pending += _code_in(value)
            if not isinstance(value, type | FunctionType | ModuleType):
                found.append(variable)
    return found


def is_users_class(kind: type) -> bool:
    return _is_users_module(sys.modules.get(kind.__module__))


def _is_users_module(module: Any) -> bool:
    """A notebook's has no file."""
    held = getattr(module, "__dict__", {})
    return held.get("__name__") == "__main__" or _is_users_file(held.get("__file__") or "<frozen")


def _is_users_file(path: str) -> bool:
    return not (path.startswith(_NOT_THE_USERS) or "site-packages" in path or "dist-packages" in path)


def _of_class(kind: type) -> Iterator[Variable]:
    for each in filter(is_users_class, kind.__mro__):
        yield from (Variable.attribute(each, name) for name in vars(each))


def _of_function(function: FunctionType) -> Iterator[Variable]:
    if not _is_users_file(function.__code__.co_filename):
        return
    for cell in function.__closure__ or ():
        yield Variable.descriptor(type(cell).cell_contents, cell)
    yield Variable.descriptor(FunctionType.__dict__["__defaults__"], function)
    names, tables = _names_in(function.__code__), [function.__globals__]
    used = (tables[0].get(name) for name in names)
    tables += [vars(each) for each in used if isinstance(each, ModuleType) and _is_users_module(each)]
    yield from (Variable.entry(table, name) for table in tables for name in names if name in table)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )


def _code_in(value: Any) -> list[Any]:
    """A class or a function, or those that a decorator has wrapped."""
    if isinstance(value, type):
        return [value]
    if isinstance(value, property):
        return _code_in(value.fget)
    if isinstance(value, staticmethod | classmethod | MethodType):
        return _code_in(value.__func__)
    if isinstance(value, FunctionType | CACHED_FUNCTION):
        return [value] * isinstance(value, FunctionType) + _code_in(vars(value).get("__wrapped__"))
    return [type(value)]
