"""Keeps a run folder or a weights file from elsewhere from choosing code to run, or its options.

A manifest names its model's factory and the options for it, and `subprocess:call` is as good a factory
as any. So a call is trusted only once this user has made it, by naming the model and training it.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from skipscope.files import cache_folder
from skipscope.models.sources import locate_package

LIBRARIES = ("torchvision:", "timm:", "hf:")
SAFE_OPTIONS = {
    "pretrained",
    "num_classes",
    "num_labels",
    "in_chans",
    "in_channels",
    "num_channels",
    "img_size",
    "image_size",
}


def names_code(spec: str) -> bool:
    return ":" in spec and not spec.startswith(LIBRARIES)


def without_secrets(spec: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options that a run may store. Runs are passed around, and a token for the Hub must not be."""
    return {
        name: value for name, value in options.items() if name != "token" or not spec.startswith(LIBRARIES)
    }


def add_to_allowlist(spec: str | None, options: dict[str, Any]) -> None:
    """Note that this user made this call. If that fails, they must name the model again to load the run."""
    if not _is_safe(spec, options):
        with suppress(OSError):
            _marker_path(spec, options).parent.mkdir(parents=True, exist_ok=True)
            _marker_path(spec, options).touch()


def trusted(spec: str | None, options: dict[str, Any]) -> bool:
    return _is_safe(spec, options) or _marker_path(spec, options).exists()


def is_numeric(value: Any) -> bool:
    """A number or a list of numbers, such as a width. Unlike text, it cannot name code, a file or a host."""
    return all(map(is_numeric, value)) if isinstance(value, list) else type(value) in (int, float)


def _is_safe(spec: str | None, options: dict[str, Any]) -> bool:
    return not spec or ":" not in spec or (spec.startswith(LIBRARIES) and set(options) <= SAFE_OPTIONS)


def _marker_path(spec: str | None, options: dict[str, Any]) -> Path:
    """A file is stored by its absolute path. A module's name can mean another file in another folder."""
    origin = (spec or "").rpartition(":")[0]
    is_module = names_code(spec or "") and not origin.endswith(".py")
    found = {"package": locate_package(origin)} if is_module else {}
    call = json.dumps({"model": spec, "options": options, **found}, sort_keys=True)
    return cache_folder() / "trusted" / hashlib.sha256(call.encode()).hexdigest()
