"""Training set-ups in a broken and a fixed form. Run `python -m benchmarks.pairs`.

Every broken form fails to learn and every fixed form learns, in a few seconds on one thread.
"""

import importlib
import pkgutil

from benchmarks.pairs.registry import Case

GROUPS = ("reported", "tuning", "development", "rare", "common", "varied", "everyday", "unseen")


def cases(group):
    """The group's cases by name, from its module or from every module of its package."""
    if group not in GROUPS:
        raise ValueError(f"There is no group {group!r}. Choose one of {', '.join(GROUPS)}.")
    root = importlib.import_module(f"{__name__}.{group}")
    children = pkgutil.iter_modules(getattr(root, "__path__", []), f"{root.__name__}.")
    found = {}
    for module in [root, *(importlib.import_module(child.name) for child in children)]:
        for name, value in vars(module).items():
            if isinstance(value, Case) and found.setdefault(name, value) is not value:
                raise ValueError(f"Two cases of the group {group!r} are named {name!r}.")
    return found
