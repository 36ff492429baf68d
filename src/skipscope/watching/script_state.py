"""The variables of a script that a model's code can reach without going through the model."""

import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType
from typing import Any

from torch import nn

from skipscope._torch import forward_hooks
from skipscope.capture.snapshot import GENERATORS, Snapshot

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CHANGEABLE = (dict, list, set, *GENERATORS)


@contextmanager
def script_state_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo what the modules' methods and hooks do to globals and closures, such as a dict of activations."""
    functions = _own_functions(modules)
    names = [(each.__globals__, name) for each in functions for name in each.__code__.co_names]
    variables = [(table, name, table[name]) for table, name in names if name in table]
    cells = [
        (cell, cell.cell_contents)
        for each in functions
        for cell in each.__closure__ or ()
        if cell != CellType()
    ]
    held = [value for *_, value in (*variables, *cells) if isinstance(value, _CHANGEABLE)]
    try:
        with Snapshot(held):
            yield
    finally:
        for table, name, value in variables:
            table[name] = value
        for cell, value in cells:
            cell.cell_contents = value


def _own_functions(modules: Iterable[nn.Module]) -> set[FunctionType]:
    """With the global functions that they call."""
    members = [each for module in modules for each in module.modules()]
    pending: list[Any] = [each for kind in set(map(type, members)) for each in vars(kind).values()]
    pending += [hook for each in members for hooks in forward_hooks(each) for hook in hooks.values()]
    found: set[FunctionType] = set()
    while pending:
        each = pending.pop()
        if type(each) is FunctionType and each not in found and _is_own(each):
            found.add(each)
            pending += [each.__globals__.get(name) for name in each.__code__.co_names]
    return found


def _is_own(function: FunctionType) -> bool:
    is_ours = (function.__module__ or "").partition(".")[0] == "skipscope"
    return not (is_ours or function.__code__.co_filename.startswith(_LIBRARIES))
