"""Arguments and options that several commands share."""

import ast
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from skipscope.cli.outputs import output_check
from skipscope.codes import known_codes
from skipscope.errors import InputError
from skipscope.results.reports import IMAGE_SUFFIXES

MODEL_FORMS = (
    "A built-in name (see 'skipscope models'), file.py:factory, package.module:factory, "
    "torchvision:NAME, timm:NAME, hf:NAME or a run folder."
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_FORMS, show_default=False)]
Weights = Annotated[
    str | None,
    typer.Option("--weights", metavar="W", help="Weights to load: a file, hf:REPO or a run folder."),
]
ModelOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        "-o",
        metavar="KEY=VALUE",
        help="Passed to the model's factory: -o width=256. Repeatable.",
    ),
]
_DATA = typer.Option(
    "--data",
    metavar="D",
    help="A data set's name, or the path of arrays, a table, a folder of images, a text or token ids.",
)
Data = Annotated[str, _DATA]
OptionalData = Annotated[str | None, _DATA]
Label = Annotated[str | None, typer.Option("--label", metavar="COLUMN", help="A table's column of classes.")]
BATCH_SIZE = typer.Option("--batch-size", min=1, metavar="N", help="Inputs in a batch.")
BatchSize = Annotated[int, BATCH_SIZE]
Seed = Annotated[
    int, typer.Option("--seed", min=0, max=2**32 - 1, metavar="N", help="Seeds the weights and the batch.")
]
InputShape = Annotated[
    str | None,
    typer.Option(
        "--input-shape",
        metavar="SHAPE",
        help="The shape of one input, such as 3x224x224, or its number of tokens.",
    ),
]
Memory = Annotated[
    str | None, typer.Option("--memory", metavar="SIZE", help="The theory's memory budget, such as 2GB.")
]
Seeds = Annotated[
    int | None,
    typer.Option(
        "--seeds",
        min=2,
        max=10_000,
        metavar="N",
        help="Also initialise the weights N times, and count failures.",
    ),
]


def _present_device(name: str | None) -> str | None:
    if name not in (None, "auto", "cpu"):
        from skipscope._utils.devices import resolve_device  # torch is slow to import

        resolve_device(name or "")
    return name


DEVICE = typer.Option(
    "--device",
    callback=_present_device,
    metavar="NAME",
    help="Such as cpu, cuda:1 or mps. auto is an accelerator, if there is one.",
)
Device = Annotated[str, DEVICE]
PlannedSteps = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The length of the run that you plan; 1,000 by default."),
]
NoPredict = Annotated[
    bool, typer.Option("--no-predict", help="Leave out the theory's rows. The verdict stays the same.")
]
NoWeights = Annotated[
    bool, typer.Option("--no-weights", help="Never allocate the weights: for a model too large for memory.")
]
SaveScores = Annotated[
    list[Path] | None,
    typer.Option(
        "--save",
        metavar="FILE",
        help="Write the .json, or the plot as .png, .svg or .pdf. Repeatable.",
        callback=output_check(".json", *IMAGE_SUFFIXES),
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the summary.")]


@dataclass
class CheckFlags:
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CODE", help="Leave out the findings with this code, such as chaos. Repeatable."
        ),
    ] = None
    check: Annotated[bool, typer.Option("--check", help="Exit with status 1 if the verdict is failing.")] = (
        False
    )
    strict: Annotated[bool, typer.Option("--strict", help="With --check, do so if it is at risk too.")] = (
        False
    )

    def __post_init__(self) -> None:
        if self.strict and not self.check:
            raise InputError("--strict changes what --check lets pass. Pass --check --strict.")
        self.ignored = known_codes(self.ignore)

    def status(self, *verdicts: str | None) -> int:
        failed = ("failing", "at_risk") if self.strict else ("failing",)
        return int(self.check and any(each in failed for each in verdicts))


def parse_options(pairs: list[str] | None) -> dict[str, Any]:
    """Read `key=value` pairs. A value is a Python literal where it can be, and otherwise a string."""
    options = {}
    for pair in pairs or ():
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or not key:
            raise InputError(f"The option {pair!r} is not KEY=VALUE. Write it like -o width=256.")
        options[key.replace("-", "_")] = _literal(value)
    return options


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    """Read "3x224x224", "3,224,224" or "(3, 224, 224)"."""
    if text is None:
        return None
    sizes = re.split(r"[x×*,\s]+", text.lower().strip("()[], "))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise InputError(
            f"Cannot read the shape {text!r}. Give the sizes of one input, like 3x224x224 or 784."
        )
    return tuple(map(int, sizes))


def parse_memory(text: str | None) -> int | None:
    """Read 500MB, 2G or 1.5 GiB as bytes, in powers of 1,024."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt])i?b?", text.strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"Cannot read the size {text!r}. Give a number and a unit, like 500MB or 2GB.")
    return math.ceil(float(match[1]) * 1024 ** ("kmgt".index(match[2]) + 1))


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of its dataclass arguments, which Typer cannot do itself."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def grouped(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{member: flags.pop(member) for member in members[name]})
        command(**flags)

    flat = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for name, each in parameters.items()
        for flag in members.get(name, {name: each}).values()
    ]
    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {flag.name: flag.annotation for flag in flat}
    return grouped
