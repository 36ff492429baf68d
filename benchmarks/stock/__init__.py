"""Stock models that are known to train, each with a batch of inputs. Run `python -m benchmarks.stock`.

Every model is small, in training mode, and initialised as its library does by default. No architecture of
the unseen half occurs in the tuning half.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

HALVES = ("tuning", "unseen")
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


def cases(half: str) -> dict[str, Case]:
    """The cases of one half, by name."""
    if half not in HALVES:
        raise ValueError(f"There is no half {half!r}. Choose one of {', '.join(HALVES)}.")
    found = {}
    for field in FIELDS:
        for name, (factory, inputs) in importlib.import_module(f"{__name__}.{half}.{field}").CASES.items():
            if name in found:
                raise ValueError(f"Two cases of the half {half!r} are named {name!r}.")
            found[name] = Case(field, factory.library, factory, inputs)
    return found
