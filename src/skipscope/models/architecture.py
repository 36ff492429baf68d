"""What builds a model, and how the user's own code becomes that."""

import copy
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from skipscope._utils.files import expand_user
from skipscope.data.preprocessing import Preprocessing
from skipscope.errors import ModelError, wrap_user_errors
from skipscope.models.registry import suggest
from skipscope.models.repository import Repository

SCRIPT_ERRORS = (Exception, SystemExit)
"""A file that was written as a script may parse the command line, and exit."""


@dataclass(frozen=True, slots=True)
class Restored:
    """A model with the weights that its library loaded."""

    model: nn.Module
    notes: tuple[str, ...] = ()
    keeps_classes: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """What a model's name stands for: how to build it, and any weights that come with it."""

    build: Callable[..., nn.Module]
    """From options to a freshly initialised model."""
    shape: tuple[int, ...] | None = None
    """The shape of its usual input."""
    sizes: Mapping[str, str] = field(default_factory=dict)
    """Its own names for the options in_features, in_channels and num_classes, where it has them."""
    imagenet: Callable[[Path | None], Preprocessing] | None = None
    """From a file of its ImageNet weights to their preprocessing."""
    weights: Repository | None = None
    """The weights that the name stands for."""
    restore: Callable[..., Restored] | None = None
    """From options to the model with those weights."""
    select: Callable[..., dict[str, Tensor]] | None = None
    """From a checkpoint and options to the model's own tensors, where it is part of a larger model."""
    preprocessing: Preprocessing | None = None
    """That of the named weights, if no config comes with them."""
    untrained_note: str | None = None
    """For a name that stands for weights which cannot be fetched."""
    source: object = None
    """The user's function or class that builds the model, or the module that holds a finished one."""


def from_code(origin: str, attribute: str) -> Architecture:
    folder = _neighbours_of(origin)
    with _importing_from(folder), wrap_user_errors(f"Cannot import {origin}", catches=SCRIPT_ERRORS):
        module = _run_file(expand_user(origin)) if origin.endswith(".py") else importlib.import_module(origin)
    try:
        target: Any = reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        names = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
        defined = f" It defines {', '.join(names[:12])}." if names else ""
        raise ModelError(
            f"{origin} has no {attribute!r}.{suggest(attribute, dir(module)) or defined} "
            "Name a function or class that builds the model."
        ) from error

    def build(**options: Any) -> nn.Module:
        if isinstance(target, nn.Module) and options:
            raise ModelError(
                f"{attribute} is a finished model, so it takes no options. Name its class instead."
            )
        with _importing_from(folder):
            model = copy.deepcopy(target) if isinstance(target, nn.Module) else target(**options)
        if not isinstance(model, nn.Module):
            raise ModelError(
                f"{origin}:{attribute} returned {type(model).__name__}. Return a torch.nn.Module."
            )
        return model

    return Architecture(build=build, source=module if isinstance(target, nn.Module) else target)


def locate_package(module: str) -> list[str]:
    """The file or folders from which a module's top-level package would be imported. Nothing is run."""
    with _importing_from(Path.cwd()):
        try:
            spec = importlib.util.find_spec(module.partition(".")[0])
        except ValueError:  # `__main__` has no spec
            return []
        return sorted({*(spec.submodule_search_locations or [spec.origin or ""])}) if spec else []


def _neighbours_of(origin: str) -> Path | None:
    """None for an installed module, whose imports must not be found in someone else's folder."""
    if origin.endswith(".py"):
        return expand_user(origin).resolve().parent
    places = [Path(place).parent for place in locate_package(origin)]
    return Path.cwd() if Path.cwd() in places or not places else None


@contextmanager
def _importing_from(folder: Path | None) -> Iterator[None]:
    """Let the code import its neighbours, as it could if it were run as a script."""
    if folder:
        sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        if folder and str(folder) in sys.path:
            sys.path.remove(str(folder))


def _run_file(path: Path) -> ModuleType:
    """importlib would write bytecode beside the file, and reuse it after an edit within the same second."""
    if not os.path.isfile(path):
        raise ModelError(f"There is no file {path}. Give the path of the Python file that builds the model.")
    name = f"_skipscope_model_{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)  # dataclasses and pickle look it up there
    module.__file__ = str(path.resolve())
    exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    return module
