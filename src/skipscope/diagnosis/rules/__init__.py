"""A file for each code, in a folder for each subject. Each declares a `CHECK`, and is found by its name."""

import importlib
from functools import cache
from graphlib import TopologicalSorter

from skipscope.codes import all_codes
from skipscope.diagnosis.check import Check


@cache
def checks() -> dict[str, Check]:
    """By their codes, with causes before their effects."""
    found = {
        code: importlib.import_module(f"{__name__}.{subject}.{code}").CHECK
        for code, subject in all_codes().items()
    }
    order = TopologicalSorter[str]()
    for code, check in found.items():
        order.add(code, *filter(None, [check.after]))
        for effect in check.explains:
            order.add(effect, code)
    return {code: found[code] for code in sorted(order.static_order(), key=lambda code: found[code].stage)}
