"""Stock models that are known to train, each with a batch of inputs. Run `python -m benchmarks.stock`.

Every model is small, in training mode, and initialised as its library does by default. No architecture
occurs in two groups. The checks were built on the first five. The unseen one was first run after that.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

GROUPS = ("tuning", "development", "varied", "further", "related", "unseen")
FIELDS = ("vision", "language", "audio", "diffusion", "graphs", "reinforcement", "time_series", "multimodal")


@dataclass(frozen=True)
class Case:
    """A model and its inputs.

    Attributes:
        field: One of `FIELDS`.
        library: The import name of the package that defines the model.
        factory: Builds the model from the current torch seed.
        inputs: Returns a new copy of the same batch: a tensor, a tuple of positional arguments or a dict of
            keywords. It leaves the global random state alone.
    """

    field: str
    library: str
    factory: Callable[[], nn.Module]
    inputs: Callable[[], Any]


def cases(group: str) -> dict[str, Case]:
    """The cases of one group, by name."""
    if group not in GROUPS:
        raise ValueError(f"There is no group {group!r}. Choose one of {', '.join(GROUPS)}.")
    found = {}
    for field in FIELDS:
        for name, (factory, inputs) in importlib.import_module(f"{__name__}.{group}.{field}").CASES.items():
            if name in found:
                raise ValueError(f"Two cases of the group {group!r} are named {name!r}.")
            found[name] = Case(field, factory.library, factory, inputs)
    return found
