"""Stock models that are known to train, each with a batch of inputs. Run `python -m benchmarks.stock`.

Every model is small, in training mode, and initialised as its library does by default. Some held-out models
are close relatives of development models: `pi05` has nearly the configuration of `pi0`.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from benchmarks import PARTS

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


def cases(part: str = "development") -> dict[str, Case]:
    """The cases of one part, by name."""
    if part not in PARTS:
        raise ValueError(f"There is no part {part!r}. Choose one of {', '.join(PARTS)}.")
    found = {}
    for field in FIELDS:
        for name, (factory, inputs) in importlib.import_module(f"{__name__}.{part}.{field}").CASES.items():
            if name in found:
                raise ValueError(f"Two cases of the part {part!r} are named {name!r}.")
            found[name] = Case(field, factory.library, factory, inputs)
    return found
