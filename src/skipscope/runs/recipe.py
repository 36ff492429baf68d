"""Every setting of a training run, the presets, and how they combine with a TOML file."""

import json
import os
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from skipscope.errors import InputError

AUTO = "auto"

Fraction = Annotated[float, Field(ge=0, lt=1)]


class Recipe(BaseModel):
    """How to train. `docs/training.md` describes each setting."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: int = Field(10, ge=1, le=1_000_000)
    batch_size: int = Field(128, ge=1)
    """Examples per step, over all processes together."""
    seed: int = Field(0, ge=0, lt=2**63)

    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    lr: float = Field(1e-3, gt=0)
    momentum: Fraction = 0.9
    nesterov: bool = True
    weight_decay: float = Field(0.01, ge=0)
    decay_on: Literal["weights", "all"] = "weights"
    """With "weights", the scales and shifts of norms and all biases are not decayed."""
    clip: float | None = Field(None, gt=0)
    schedule: Literal["linear", "cosine", "steps", "constant"] = "linear"
    warmup: Fraction = 0.05
    milestones: tuple[Fraction, ...] = (0.5, 0.75)
    """With the schedule "steps", the fractions of training at which the learning rate falls tenfold."""

    label_smoothing: Fraction = 0.0
    flip: bool = False
    shift: int = Field(0, ge=0)
    random_crop: bool = False
    start_scale: float = Field(1.0, ge=0.25, le=1)
    """Images start at this fraction of their side, and grow to full size."""

    label: str | None = None
    """The column of a table that holds the classes."""
    labels_per_class: int | None = Field(None, ge=1)
    validation: Fraction = 0.1
    """The fraction that is held out of data that has no test split."""
    repair: bool = False
    head_only: bool = False
    fit_head: bool = False
    """The head starts as a logistic regression on the features."""
    freeze_norms: bool = False
    """Norms that have running statistics keep those, and their gains and shifts."""

    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    layout: Literal["auto", "channels_last", "contiguous"] = "auto"
    device: str = "auto"
    workers: int = Field(0, ge=0, le=256)
    validate_every: int = Field(1, ge=1)
    checkpoint_seconds: float = Field(60.0, ge=0)
    snapshots: int = Field(20, ge=0, le=1000)
    """How many times the angles between classes are measured."""
    tensorboard: bool = True

    @field_validator("optimizer", "decay_on", "schedule", "precision", "layout", "device", mode="before")
    @classmethod
    def _any_case(cls, choice: object) -> object:
        return str(choice).lower() if isinstance(choice, str | torch.device) else choice


MAY_CHANGE = frozenset(
    {"epochs", "precision", "layout", "device", "workers", "validate_every", "checkpoint_seconds"}
    | {"snapshots", "tensorboard"}
)
"""The settings that a resumed run may change."""

LEARNING_RATES = {"adamw": 3e-3, "adam": 3e-3, "sgd": 0.05, "muon": 0.02}
"""The defaults for a classifier of up to ten layers."""

_PAPER = {
    "optimizer": "sgd",
    "lr": 0.1,
    "nesterov": False,
    "weight_decay": 1e-4,
    "decay_on": "all",
    "schedule": "steps",
    "warmup": 0.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "cifar-fast": {
        "epochs": 30,
        "batch_size": 128,
        "optimizer": "muon",
        "lr": 0.02,
        "weight_decay": 0.04,
        "warmup": 0.02,
        "label_smoothing": 0.1,
        "flip": True,
        "shift": 3,
        "start_scale": 0.625,
        "validate_every": 5,
    },
    "cifar-paper": _PAPER | {"epochs": 164, "batch_size": 128, "flip": True, "shift": 4},
    "imagenet-paper": _PAPER
    | {"epochs": 120, "batch_size": 256, "milestones": (0.25, 0.5, 0.75), "random_crop": True},
    "mnist-fast": {
        "epochs": 4,
        "batch_size": 128,
        "optimizer": "muon",
        "lr": 0.02,
        "weight_decay": 0.04,
        "label_smoothing": 0.1,
        "shift": 2,
    },
    "finetune": {"batch_size": 32, "lr": 3e-4, "warmup": 0.1, "label_smoothing": 0.1},
}


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a TOML file, at its top level or in a `[train]` table."""
    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(
            f"The config {path} is not TOML in UTF-8: {error}. Write a setting a line, like epochs = 20."
        ) from error
    if isinstance(document.get("train"), dict):
        document = document.pop("train") | document
    return {key.lower().replace("-", "_"): value for key, value in document.items()}


def gather_settings(
    preset: str | None, config: str | os.PathLike[str] | None, overrides: dict[str, Any]
) -> dict[str, Any]:
    """What the user asked for: the preset, under the file, under the overrides. None means "not given"."""
    stored = read_settings(config) if config else {}
    named = stored.pop("preset", None)
    name = str(preset or named or "").lower().replace("_", "-")
    if name and name not in PRESETS:
        raise InputError(f"There is no preset {name!r}. Choose one of {', '.join(PRESETS)}.")
    given = {key: value for key, value in overrides.items() if value is not None}
    settings = PRESETS.get(name, {}) | stored | given
    searched = {"lr": AUTO} if wants_search(settings) else {}
    return make_recipe(settings).model_dump(include=set(settings)) | searched


def default_settings(optimizer: str, *, examples: int, depth: int) -> dict[str, Any]:
    """Small sets need more steps an epoch, and each layer of a deep network must move less."""
    rate = LEARNING_RATES[optimizer] / min(30, max(1, depth / 10))
    return {
        "batch_size": min(32, max(8, examples // 16)) if examples < 10_000 else 128,
        "lr": float(f"{rate:.1e}"),
        "weight_decay": {"sgd": 5e-4, "adam": 0.0}.get(optimizer, 0.01),
    }


def wants_search(settings: dict[str, Any]) -> bool:
    """Whether the learning rate is left to `find_lr`."""
    return isinstance(settings.get("lr"), str) and settings["lr"].strip().lower() == AUTO


def make_recipe(settings: dict[str, Any]) -> Recipe:
    """A rate that is still to be searched for has the default value."""
    if wants_search(settings):
        settings = {name: value for name, value in settings.items() if name != "lr"}
    try:
        return Recipe(**settings)
    except ValidationError as error:
        raise InputError(" ".join(map(_error_message, error.errors()))) from error


def to_toml(recipe: Recipe) -> str:
    settings = recipe.model_dump(exclude_none=True)
    return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items())


def _error_message(fault: Any) -> str:
    name = fault["loc"][0]
    if fault["type"] != "extra_forbidden":
        return f"The setting {name} cannot be {fault['input']!r}. {fault['msg']}."
    if close := get_close_matches(name, [*Recipe.model_fields, *_SYNONYMS], 1):
        return f"There is no setting {name!r}. Did you mean {_SYNONYMS.get(close[0], close[0])!r}?"
    return f"There is no setting {name!r}. The settings are {', '.join(Recipe.model_fields)}."


_SYNONYMS = {"learning_rate": "lr", "num_workers": "workers", "mixed_precision": "precision"}
