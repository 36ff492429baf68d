"""Built-in names, and the factories behind them."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError, validate_call
from torch import nn

from skipscope._utils.global_state import fork_rng
from skipscope.errors import ModelError

MAX_DEPTH = 20_000

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])


@dataclass(frozen=True, slots=True)
class Family:
    """Names of one pattern. The pattern's groups become the factory's positional arguments."""

    pattern: str
    factory: Callable[..., nn.Module]
    listed: tuple[str, ...]
    shape: tuple[int, ...] | None
    summary: str

    @property
    def options(self) -> list[str]:
        parameters = inspect.signature(self.factory).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


FAMILIES: list[Family] = []


def register(
    pattern: str, *, listed: Iterable[str] = (), shape: tuple[int, ...] | None = None, summary: str = ""
) -> Callable[[Factory], Factory]:
    """Make the names that match `pattern` reach a factory, whose annotations check its options.

    `listed` names appear in the catalogue, and `shape` is that of one usual input.
    """

    def add(factory: Factory) -> Factory:
        FAMILIES.append(Family(pattern, factory, tuple(listed), shape, summary))
        return factory

    return add


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing."""
    near = difflib.get_close_matches(name.lower(), list(known), n=3)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def find(name: str) -> tuple[Family, tuple[str, ...]]:
    for family in FAMILIES:
        if match := re.fullmatch(family.pattern, str(name).strip().lower()):
            return family, match.groups()
    names = [listed for family in FAMILIES for listed in family.listed]
    raise ModelError(
        f"Unknown model {name!r}.{suggest(str(name), names)} `skipscope models` lists the built-in names; "
        "name others as file.py:factory, package.module:factory, torchvision:NAME, timm:NAME or hf:NAME."
    )


def create_model(name: str, *, seed: int | None = None, **options: Any) -> nn.Module:
    """Build a freshly initialised built-in network, such as "highway-100" or "cifar-resnet20".

    Dense networks take `in_features`, `width` and `num_classes`; convolutional ones take `in_channels`
    and `num_classes`. Without a `seed`, the weights come from torch's global generator.
    """
    family, groups = find(name)
    for option in options:
        if option not in family.options:
            raise ModelError(
                f"{name} has no option {option!r}.{suggest(option, family.options)} "
                f"Its options are {', '.join(family.options)}."
            )
    if any(group and group.isdigit() and not 0 < float(group) <= MAX_DEPTH for group in groups):
        raise ModelError(f"Cannot build {name}: choose a depth from 1 to {MAX_DEPTH:,}.")
    checked = validate_call(config={"arbitrary_types_allowed": True})(family.factory)
    try:
        with nullcontext() if seed is None else fork_rng(seed):
            return checked(*groups, **options)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(
            f"{name} cannot take {fault['loc'][0]}={fault['input']!r}. {fault['msg']}."
        ) from error
    except (RuntimeError, MemoryError) as error:
        raise ModelError(f"Cannot build {name}: {error}. Choose smaller sizes.") from error
