"""Finds the call in the user's source that has built a module inside a model."""

import ast
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import NamedTuple

from torch import nn

from skipscope._utils.user_code import is_users_class
from skipscope.capture.modules import CONTAINERS, unwrapped
from skipscope.capture.source import Matches, Scope, assigns, calls, name_of, scopes_of, search

_LOOPS = ast.For, ast.While, ast.ListComp, ast.GeneratorExp


class Child(NamedTuple):
    name: str
    """Its name in its parent."""
    module: nn.Module


def lineage(model: nn.Module, path: str) -> Iterator[Child]:
    """The modules from the model to the one at this path, for as far as the path still leads."""
    module = unwrapped(model)
    yield Child("", module)
    for name in filter(None, path.split(".")):
        if (child := dict(module.named_children()).get(name)) is None:
            return
        yield Child(name, module := unwrapped(child))


def construction(modules: list[Child], start: Scope | None, scopes: list[Scope]) -> Scope | None:
    """Each module of a lineage is looked for in the code that builds the one before it.

    Args:
        start: The code that has built the first.
        scopes: Where else to look.
    """
    best = start
    is_call = best is not None and calls(type(modules[0].module).__name__)(best.tree)
    for (_, parent), (name, child) in pairwise(modules):
        if is_users_class(type(parent)):
            methods = list(scopes_of(type(parent)))
            scopes = [*methods, *scopes]
            if assigned := search([*methods, *filter(None, [best])], assigns(name)):
                best = assigned[0].assignment
        elif not ((is_call and isinstance(parent, CONTAINERS)) or _is_block(child)):
            is_call = False  # a library builds its own layers, but may be given whole blocks
            continue
        scopes = [best, best.function, *scopes] if best else scopes
        call = _call_of(child, parent, best, scopes)
        best, is_call = call or best, call is not None
    return best


def _is_block(module: nn.Module) -> bool:
    return bool(list(module.children())) and not isinstance(module, CONTAINERS)


def _call_of(module: nn.Module, parent: nn.Module, code: Scope | None, scopes: list[Scope]) -> Scope | None:
    """An activation's class may be no more than a function's default. The layer before it then stands in."""
    is_activation = isinstance(parent, nn.Sequential) and not list(module.parameters())
    earlier = list(takewhile(lambda each: each is not module, parent.children())) if is_activation else []
    for each in (module, *earlier[-1:]):
        if found := _uses(type(each).__name__, code, scopes):
            return _in_turn(found, each, parent)
    return None


def _uses(name: str, code: Scope | None, scopes: list[Scope]) -> list[Scope]:
    """The calls of a class or, where it is passed to a function that calls it, the keywords that name it."""

    def is_used(tree: ast.AST) -> bool:
        return calls(name)(tree) or (isinstance(tree, ast.keyword) and name_of(tree.value) == name)

    return (list(_through_names(code, calls(name))) if code else []) or search(scopes, is_used)


def _through_names(code: Scope, matches: Matches) -> Iterator[Scope]:
    """What matches in the code, and in the earlier statements that fill the variables which it reads."""
    statements = [
        each for each in code.function.walk() if isinstance(each.tree, ast.Assign | ast.AugAssign | ast.Expr)
    ]
    earlier = [each for each in statements if each.line.number < code.statement.line.number]
    for part in code.walk():
        if matches(part.tree):
            yield part
        elif isinstance(part.tree, ast.Name) and part.tree.id != "self":
            filling = (
                each for each in earlier if part.tree.id in each.targets or _extends(each.tree, part.tree.id)
            )
            yield from (inner for each in filling for inner in each.walk() if matches(inner.tree))


def _extends(statement: ast.AST, name: str) -> bool:
    """Whether it calls a method of the variable, as `layers.append(...)` does."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner)))):
            return owner == name
    return False


def _in_turn(found: list[Scope], module: nn.Module, parent: nn.Module) -> Scope:
    """The call that has built a module, of all those of its class.

    The calls before a loop have built the first modules, those after it the last, and the loop all others.
    """
    alike = [each for each in parent.modules() if type(each) is type(module) and each is not parent]
    index = next((index for index, each in enumerate(alike) if each is module), 0)
    repeated = next((place for place, each in enumerate(found) if any(each.around(*_LOOPS))), len(found) - 1)
    from_end = len(found) - (len(alike) - index)
    return found[index if index <= repeated else max(from_end, repeated)]
