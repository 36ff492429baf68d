"""Reads in the user's source what it calls an object.

A function's variables are never read: that would keep them alive, and change what its `locals()` has given.
"""

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from traceback import walk_stack
from types import CodeType
from typing import Any, NamedTuple

from skipscope._utils.user_code import PACKAGE, is_users_file
from skipscope.capture.source import line_at, statement_at
from skipscope.graph.nodes import Line

_DEPTH, _MOST_ITEMS = 30, 1000


class CallSite(NamedTuple):
    """A frame without its variables."""

    code: CodeType
    instruction: int
    names: Mapping[str, Any]
    """The globals of its module."""

    @property
    def call(self) -> ast.Call | None:
        """That which it was making, if it is the user's."""
        first, last, _, column = next(islice(self.code.co_positions(), self.instruction // 2, None))
        if not (first and is_users_file(self.code.co_filename)):
            return None
        calls = _calls_at(line_at(self.code.co_filename, first))
        return next(
            (each for each in calls if (each.end_lineno, each.end_col_offset) == (last, column)), None
        )


def running_sites() -> list[CallSite]:
    """From the innermost that is not skipscope's."""
    frames = (each for each, _ in walk_stack(sys._getframe()))
    others = (each for each in frames if not each.f_code.co_filename.startswith(PACKAGE))
    return [CallSite(each.f_code, each.f_lasti, each.f_globals) for each in islice(others, _DEPTH)]


def global_variables(sites: Sequence[CallSite]) -> Iterator[tuple[str, Any]]:
    """Those of the script and of the user's running modules, and then the items of their lists and dicts."""
    scopes = [each.names for each in sites if is_users_file(each.code.co_filename)]
    scopes = list({id(each): each for each in (*scopes, vars(sys.modules["__main__"]))}.values())
    found = [pair for each in scopes for pair in list(each.items()) if not pair[0].startswith("_")]
    yield from found
    for name, held in found:
        if type(held) in (list, tuple, dict) and len(held) <= _MOST_ITEMS:
            items = list(held.items() if type(held) is dict else enumerate(held))
            yield from ((f"{name}[{key!r}]", item) for key, item in items if type(key) in (int, str))


def variables_by_id() -> dict[int, str]:
    return {id(each): name for name, each in reversed(list(global_variables(running_sites())))}


def name_of_called(sites: Sequence[CallSite]) -> str | None:
    """Of what the innermost calls, as `critic` in `self.critic(x)`."""
    call = sites[0].call if sites else None
    return _followed(call.func, sites) if call else None


def name_of_receiver(kind: type, sites: Sequence[CallSite]) -> str | None:
    """Of the instance whose methods are running, as `actor` in `actor.get_action(x)`."""
    classes = {each.__qualname__ for each in kind.__mro__}
    for index, site in enumerate(sites[:-1], 1):
        call = sites[index].call if site.code.co_qualname.rpartition(".")[0] in classes else None
        if (
            call
            and isinstance(call.func, ast.Attribute)
            and (name := _followed(call.func.value, sites[index:]))
        ):
            return name
    return None


def names_of_trained(line: Line) -> list[str]:
    """In a line that builds an optimiser, as in `Adam(critic.parameters())` or `Adam([log_alpha])`."""
    calls = list(_calls_at(line))
    methods = (each.func for each in calls if isinstance(each.func, ast.Attribute))
    models = [each.value for each in methods if each.attr == "parameters"]
    lists = (each.elts for call in calls for each in call.args if isinstance(each, ast.List | ast.Tuple))
    return [name for each in models or next(lists, []) if (name := _text(each))]


def _calls_at(line: Line) -> Iterator[ast.Call]:
    """Those of all statements on the line."""
    statement = statement_at(line, {})
    siblings = ast.iter_child_nodes(statement.parent.tree) if statement and statement.parent else ()
    for each in (each for each in siblings if isinstance(each, ast.stmt)):
        if each.lineno <= line.number <= (each.end_lineno or 0):
            yield from (one for one in ast.walk(each) if isinstance(one, ast.Call))


def _followed(expression: ast.expr, sites: Sequence[CallSite]) -> str | None:
    """A function's parameter is called what its caller calls it."""
    name, code = _text(expression), sites[0].code
    parameters = [each for each in code.co_varnames[: code.co_argcount] if each != "self"]
    call = sites[1].call if isinstance(expression, ast.Name) and name in parameters and sites[1:] else None
    if call is None or _text(call.func) != code.co_name:
        return name
    given = dict(zip(parameters, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
    return (name in given and _followed(given[name], sites[1:])) or name


def _text(expression: ast.expr) -> str | None:
    match expression:
        case ast.Name(id=name) | ast.Attribute(attr=name) if name != "self":
            return name
        case ast.Subscript(value=value, slice=ast.Constant(value=key)) if _text(value):
            return f"{_text(value)}[{key!r}]"
        case ast.Subscript(value=value):
            return _text(value)
    return None
