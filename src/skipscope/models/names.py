"""Each form of a model's name, resolved to a function that builds it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from skipscope._utils.files import expand_user
from skipscope.data.preprocessing import IMAGENET
from skipscope.errors import ModelError, wrap_user_errors
from skipscope.models.architecture import Architecture, from_code
from skipscope.models.libraries import from_hub, from_timm, from_torchvision, torchvision_preprocessing
from skipscope.models.registry import create_model, find
from skipscope.models.repository import HUB_OPTIONS


def names_library(spec: str) -> bool:
    return spec.lower().startswith(("torchvision:", "timm:", "hf:"))


def names_code(spec: str) -> bool:
    return ":" in spec and not names_library(spec)


def absolute_spec(spec: str) -> str:
    """The same MODEL from any working directory."""
    file, colon, factory = spec.rpartition(":")
    return f"{expand_user(file).resolve()}{colon}{factory}" if file.endswith(".py") else spec


def take_hub_options(spec: str, options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the options that choose a repository's files. A user's factory keeps its own."""
    if not spec.lower().startswith(("timm:", "hf:")):
        return {}
    taken = {name: value for name in HUB_OPTIONS if (value := options.pop(name, None)) is not None}
    return taken | {"revision": str(taken["revision"])} if "revision" in taken else taken


def resolve(spec: str, hub_options: Mapping[str, Any]) -> Architecture:
    origin, colon, name = spec.partition(":")
    libraries = {
        "torchvision": partial(from_torchvision, name),
        "timm": partial(from_timm, name, hub_options),
        "hf": partial(from_hub, name, hub_options),
    }
    if names_library(spec):
        with wrap_user_errors(f"Cannot find {spec}"):
            return libraries[origin.lower()]()
    if spec.endswith(".py"):
        raise ModelError(f"Name the function or class that builds the model, as in {spec}:build.")
    if colon:
        return from_code(*spec.rsplit(":", 1))
    if spec.endswith((".pt", ".pth", ".bin", ".ckpt", ".safetensors")):
        raise ModelError(f"{spec} holds weights only. Name their architecture, and add --weights {spec}.")
    family, _ = find(spec)
    return Architecture(
        build=partial(create_model, spec),
        shape=family.shape,
        sizes={
            size: size for size in ("in_features", "in_channels", "num_classes") if size in family.options
        },
        imagenet=partial(torchvision_preprocessing, spec) if family.shape == IMAGENET.shape else None,
    )
