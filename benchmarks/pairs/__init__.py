"""Training set-ups in a broken and a fixed form. Run `python -m benchmarks.pairs`.

Every broken form fails to learn and every fixed form learns, in a few seconds on one thread. A case lies in
the file of its first finding code. Add one only for a mechanism that no other case has.
"""

import importlib
import pkgutil

from benchmarks import PARTS
from benchmarks.pairs.registry import Case


def cases(part="development"):
    """The part's cases by name, from every module of its package."""
    if part not in PARTS:
        raise ValueError(f"There is no part {part!r}. Choose one of {', '.join(PARTS)}.")
    package, found = importlib.import_module(f"{__name__}.{part}"), {}
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if isinstance(value, Case) and found.setdefault(name, value) is not value:
                raise ValueError(f"Two cases of the part {part!r} are named {name!r}.")
    return found
