"""Keeps a run folder or a weights file from elsewhere from choosing code to run, or its options.

A manifest names its model's factory and the options for it, and `subprocess:call` is as good a factory
as any. So a call is trusted only once this user has made it, by naming the model and training it.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from skipscope._utils.files import cache_folder
from skipscope.errors import ModelError
from skipscope.models.architecture import locate_package
from skipscope.models.names import absolute_spec, names_code, names_library
from skipscope.runs.manifest import Manifest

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


def without_secrets(spec: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options that a run may store. Runs are passed around, and a token for the Hub must not be."""
    return {name: value for name, value in options.items() if name != "token" or not names_library(spec)}


def add_to_allowlist(spec: str | None, options: dict[str, Any]) -> None:
    """Note that this user made this call. If that fails, they must name the model again to load the run."""
    if not _is_safe(spec, options):
        with suppress(OSError):
            _marker_path(spec, options).parent.mkdir(parents=True, exist_ok=True)
            _marker_path(spec, options).touch()


def trusted(spec: str | None, options: dict[str, Any]) -> bool:
    return _is_safe(spec, options) or _marker_path(spec, options).exists()


def allowed_options(manifest: Manifest, spec: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The run's options that may be passed to the model that the user named, and a note on the others."""
    stored = manifest.model or ""
    is_same = absolute_spec(spec) == stored
    if not (is_same or (names_code(spec) and names_code(stored))):
        return {}, []
    if not (is_same or _same_factory_name(spec, stored)):
        unused = {name: value for name, value in manifest.options.items() if name not in given}
        note = f"The weights are from {stored} with the options {unused}, which {spec} was not given."
        return {}, [note] if unused else []
    file = stored.rpartition(":")[0]
    has_moved = file.endswith(".py") and not os.path.exists(file)
    if (is_same or has_moved) and trusted(stored, manifest.options):
        return manifest.options, []
    safe = {
        name: value
        for name, value in manifest.options.items()
        if (_is_numeric(value) if names_code(spec) else name in SAFE_OPTIONS)
    }
    unsafe = {name: value for name, value in manifest.options.items() if name not in safe | given}
    if not unsafe:
        return safe, []
    advice = "Give each one yourself, with -o NAME=VALUE or `options`, if you trust it."
    if names_code(spec):
        raise ModelError(f"The weights come from elsewhere, and would call {spec} with {unsafe}. {advice}")
    return safe, [f"The weights come from elsewhere, so their options {unsafe} were left out. {advice}"]


def _same_factory_name(first: str, second: str) -> bool:
    """Whether two MODELs may be one factory: in a copy of its file, or as a file and as a module."""

    def ending(spec: str) -> tuple[str, str]:
        origin, _, factory = spec.rpartition(":")
        return re.split(r"[./\\]", origin.removesuffix(".py"))[-1], factory

    return ending(first) == ending(second) and (".py:" in first or ".py:" in second)


def _is_numeric(value: Any) -> bool:
    """A number or a list of numbers, such as a width. Unlike text, it cannot name code, a file or a host."""
    return all(map(_is_numeric, value)) if isinstance(value, list) else type(value) in (int, float)


def _is_safe(spec: str | None, options: dict[str, Any]) -> bool:
    return not spec or ":" not in spec or (names_library(spec) and set(options) <= SAFE_OPTIONS)


def _marker_path(spec: str | None, options: dict[str, Any]) -> Path:
    """A file is stored by its absolute path. A module's name can mean another file in another folder."""
    origin = (spec or "").rpartition(":")[0]
    is_module = names_code(spec or "") and not origin.endswith(".py")
    found = {"package": locate_package(origin)} if is_module else {}
    call = json.dumps({"model": spec, "options": options, **found}, sort_keys=True)
    return cache_folder() / "trusted" / hashlib.sha256(call.encode()).hexdigest()
