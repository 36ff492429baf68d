"""Reads the user's source code, to find where it builds or calls something. It runs none of it."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from skipscope._utils.global_state import isolated, paused_gc
from skipscope._utils.user_code import is_users_class, is_users_file, is_users_function, is_users_module
from skipscope.graph.nodes import Line

_MOST_SCOPES = 300
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef

Matches = Callable[[ast.AST], bool]


@dataclass(frozen=True, eq=False)
class Scope:
    """A piece of a file: a module's top level, a function, a statement or an expression."""

    origin: Line
    """Any line of its file."""
    tree: ast.AST
    names: Mapping[str, Any]
    """The globals of its module."""
    parent: Scope | None = None

    @property
    def line(self) -> Line:
        """For a call that starts with a long expression, that of the name which it calls."""
        called = self.tree.func if isinstance(self.tree, ast.Call) else None
        number = getattr(called, "end_lineno", None) or getattr(self.tree, "lineno", 1)
        return self.origin._replace(number=number)

    def walk(self) -> Iterator[Scope]:
        """All inside it, in the order of the text. A module's functions and classes are only run if named."""
        pending = [self]
        while pending:
            scope = pending.pop()
            yield from [scope] if scope is not self else ()
            is_definition = isinstance(scope.tree, (*_FUNCTIONS, ast.ClassDef))
            if not (is_definition and isinstance(self.tree, ast.Module)):
                inner = [
                    Scope(self.origin, each, self.names, scope) for each in ast.iter_child_nodes(scope.tree)
                ]
                pending += inner[::-1]

    def around(self, *kinds: type[ast.AST]) -> Iterator[Scope]:
        """Itself and what holds it, from the inside out, as far as they are of these kinds."""
        scope: Scope | None = self
        while scope:
            yield from [scope] if isinstance(scope.tree, kinds) else ()
            scope = scope.parent

    @property
    def statement(self) -> Scope:
        return next(self.around(ast.stmt), self)

    @property
    def assignment(self) -> Scope:
        """The statement or the keyword argument that holds it."""
        return next(self.around(ast.stmt, ast.keyword), self)

    @property
    def function(self) -> Scope:
        """Or else the module."""
        return next(self.around(*_FUNCTIONS, ast.Module), self)

    @property
    def targets(self) -> frozenset[str]:
        """The names to which its statement assigns, or else the items, as in `loaders["train"]`."""
        tree = self.statement.tree
        given = tree.targets if isinstance(tree, ast.Assign) else [getattr(tree, "target", None)]
        parts = (each for target in filter(None, given) for each in ast.walk(target))
        stored = (each for each in parts if isinstance(getattr(each, "ctx", None), ast.Store))
        return frozenset(name_of(each) or ast.unparse(each) for each in stored)

    def referred(self) -> Iterator[Scope]:
        """The user's functions that it names, and the methods of the classes that it names or lies in."""
        for each in self.walk():
            yield from scopes_of(self._value_of(each.tree))
        for owner in islice(self.around(ast.ClassDef), 1):
            yield from scopes_of(self.names.get(name_of(owner.tree)))

    def _value_of(self, tree: ast.AST) -> object:
        if isinstance(tree, ast.Attribute):
            owner = self._value_of(tree.value)
            return (
                vars(owner).get(tree.attr) if type(owner) is ModuleType and is_users_module(owner) else None
            )
        return self.names.get(tree.id) if isinstance(tree, ast.Name) else None


class Caller(NamedTuple):
    """A frame of the user's code, without its variables, which must not be kept alive."""

    line: Line
    names: Mapping[str, Any]

    @property
    def statement(self) -> Scope | None:
        return statement_at(self.line, self.names)


def line_at(file: str, number: int) -> Line:
    return Line(file, number, linecache.getlines(file))


def callers(outermost: CodeType | None = None, without: Container[CodeType] = ()) -> Iterator[Caller]:
    """The running calls of the user's code, from the innermost out to the call of `outermost`."""
    frame = sys._getframe().f_back
    while frame and (code := frame.f_code) is not outermost:
        if is_users_file(code.co_filename) and code not in without:
            line = line_at(code.co_filename, frame.f_lineno)
            yield from [Caller(line, frame.f_globals)] if line.source else ()  # generated code has no text
        frame = frame.f_back


def running_line(outermost: CodeType | None = None) -> Line | None:
    return next((each.line for each in callers(outermost)), None)


def building_line(instance: object) -> Line | None:
    """The running line that builds an object. Call it from inside one of its constructors."""
    constructors = (vars(kind).get("__init__") for kind in type(instance).__mro__)
    own = [each.__code__ for each in constructors if type(each) is FunctionType]
    return next((each.line for each in callers(without=own)), None)


def earlier_cells(caller: Caller) -> Iterator[Scope]:
    """Those of a notebook, the latest first. Their text is known, but lies in no file."""
    if "__file__" not in caller.names:
        entries = reversed(list(linecache.cache.items()))
        files = [file for file, entry in entries if entry[1:2] == (None,) and is_users_file(file)]
        yield from (_module_scope(line_at(file, 1), caller.names) for file in files)


def statement_at(line: Line, names: Mapping[str, Any]) -> Scope | None:
    """The innermost that holds the line. None if the file cannot be read."""
    scope = _module_scope(line, names)
    while inner := next((each for each in _statements(scope.tree) if _holds(each, line.number)), None):
        scope = Scope(line, inner, names, scope)
    return scope if scope.parent else None


def scopes_of(item: Any) -> Iterator[Scope]:
    """That of a function or a module of the user's, or those of the methods of such a class."""
    if issubclass(type(item), type):  # `isinstance` would run the code of a lazy object
        own = filter(is_users_class, inspect.getmro(item))
        methods = (each for kind in own for each in vars(kind).values() if type(each) is FunctionType)
        yield from (scope for each in methods for scope in scopes_of(each))
    elif type(item) is FunctionType and is_users_function(function := inspect.unwrap(item)):
        line = line_at(function.__code__.co_filename, function.__code__.co_firstlineno)
        yield from filter(None, [statement_at(line, function.__globals__)])
    elif type(item) is ModuleType and is_users_module(item):
        yield _module_scope(line_at(getattr(item, "__file__", ""), 1), vars(item))


def search(scopes: Iterable[Scope], matches: Matches) -> list[Scope]:
    """What matches in the first of the scopes that has any, or else in the nearest that they refer to."""
    pending, seen = deque(scopes), set[ast.AST]()
    while pending and len(seen) < _MOST_SCOPES:
        if (scope := pending.popleft()).tree not in seen:
            seen.add(scope.tree)
            if found := [each for each in scope.walk() if matches(each.tree)]:
                return found
            pending += scope.referred()
    return []


def name_of(tree: ast.AST) -> str:
    """The last word of a name, or of what a call calls. Empty for anything else."""
    tree = tree.func if isinstance(tree, ast.Call) else tree
    return next(filter(None, (getattr(tree, field, "") for field in ("attr", "id", "name"))), "")


def calls(*names: str) -> Matches:
    return lambda tree: isinstance(tree, ast.Call) and name_of(tree) in names


def assigns(name: str) -> Matches:
    """To a variable, an attribute or a keyword."""

    def matches(tree: ast.AST) -> bool:
        is_stored = isinstance(getattr(tree, "ctx", None), ast.Store)
        return name_of(tree) == name if is_stored else isinstance(tree, ast.keyword) and tree.arg == name

    return matches


def _module_scope(line: Line, names: Mapping[str, Any]) -> Scope:
    return Scope(line, _parsed("".join(line.source)), names)


@lru_cache(maxsize=32)
@paused_gc()
def _parsed(text: str) -> ast.Module:
    """Python 3.11 raises a SystemError if a collection gives another thread the chance to parse meanwhile."""
    try:
        return isolated(lambda: ast.parse(text))  # where it does not repeat the compiler's warnings
    except (SyntaxError, ValueError, RecursionError, SystemError):  # it has been edited since it was run, say
        return ast.Module([], [])


def _statements(tree: ast.AST) -> Iterator[ast.stmt]:
    for each in ast.iter_child_nodes(tree):
        if isinstance(each, ast.stmt):
            yield each
        elif isinstance(each, ast.ExceptHandler | ast.match_case):
            yield from _statements(each)


def _holds(statement: ast.stmt, number: int) -> bool:
    first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
    return first <= number <= (statement.end_lineno or first)
