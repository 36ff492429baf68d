"""`run.json`: what a run trained, on what, and how."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from skipscope._utils.files import expand_user
from skipscope.data.preprocessing import Preprocessing
from skipscope.errors import ModelError
from skipscope.models.detectors import names_detector
from skipscope.runs.recipe import MAY_CHANGE, Recipe
from skipscope.runs.tensor_files import CHECKSUM, read_metadata

MANIFEST, WEIGHTS = "run.json", "weights.safetensors"
FORMAT, VERSION = "skipscope-run", 1
MAX_BYTES = 2**26


class Manifest(BaseModel):
    """Enough to rebuild the model, feed it and name its outputs. Each tensor file carries a copy."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format: Literal["skipscope-run"] = "skipscope-run"
    version: Literal[1] = 1
    id: str | None = None
    """Chosen at random when the run starts. A run of release 0.1.0 has none."""
    model: str | None
    """The MODEL, or None where a module was passed from Python."""
    options: dict[str, Any] = Field(default_factory=dict)
    outputs: int | None = Field(None, ge=1, le=10_000_000)
    """The size of the head, which fine-tuning may have replaced."""
    classes: tuple[str, ...]
    class_ids: tuple[str, ...] | None = None
    preprocessing: Preprocessing
    data: str
    fingerprint: str
    recipe: Recipe
    verdict: str | None = None
    notes: tuple[str, ...] = ()
    held_out: str = ""
    """The `identities` of the examples that it is validated on, unless the data has a test split."""

    @field_validator("preprocessing")
    @classmethod
    def _usable(cls, given: Preprocessing) -> Preprocessing:
        if not (
            given.shape
            and min(given.shape) > 0
            and math.prod(given.shape) <= 2**28
            and {len(given.mean), len(given.std)} <= {0, 1, given.shape[0]}
            and all(std > 0 for std in given.std)
            and 0.1 <= given.crop <= 2
            and given.interpolation in ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
        ):
            raise ValueError("no input can be prepared in this way")
        return given

    @model_validator(mode="after")
    def _one_id_for_each_class(self) -> Self:
        if self.class_ids and len(self.class_ids) != len(self.classes):
            raise ValueError("class_ids must be as long as classes")
        if names_detector(self.model) and not all(re.fullmatch(r"-?\d+", i) for i in self.class_ids or ()):
            raise ValueError("a detector's class_ids must be whole numbers")
        return self

    def first_difference(self, other: "Manifest") -> str | None:
        """A field that differs, among those that stay the same for the whole life of a run."""
        mine, theirs = self._fixed_fields(), other._fixed_fields()
        return next((name for name in mine if mine[name] != theirs[name]), None)

    def _fixed_fields(self) -> dict[str, Any]:
        fields = self.model_dump(exclude={"data", "verdict", "notes", "recipe"})
        return fields | self.recipe.model_dump(exclude=set(MAY_CHANGE)) | {"model": model_name(self.model)}


def model_name(spec: str | None) -> str:
    """A MODEL without its folder, which may move."""
    return Path(spec or "").name.lower()


def is_run(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isfile(expand_user(source) / MANIFEST)


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    path = expand_user(folder) / MANIFEST
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_BYTES), path)
    except OSError as error:
        raise ModelError(
            f"Cannot read {path}: {error.strerror}. Give the folder that train wrote."
        ) from error


def find_manifest(source: object) -> Manifest | None:
    """The manifest of a run folder, or of a weights file that came from one."""
    if not isinstance(source, str | os.PathLike):
        return None
    if is_run(source):
        return read_manifest(source)
    text = read_metadata(source).get(FORMAT)
    return _parse(text, source) if text else None


def stored_manifest(metadata: Mapping[str, str], path: Path) -> Manifest | None:
    """The copy in a tensor file's metadata. A run with an id writes no such file without a checksum."""
    manifest = _parse(metadata[FORMAT], path) if FORMAT in metadata else None
    if manifest and manifest.id and CHECKSUM not in metadata:
        raise ModelError(f"{path} is damaged, or was edited: it has lost its checksum.")
    return manifest


def _parse(text: str | bytes, source: object) -> Manifest:
    try:
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["loc"] == ("version",):
            raise ModelError(
                f"{source} describes a run of version {fault['input']!r}, and this release reads version "
                f"{VERSION}. Upgrade skipscope."
            ) from error
        place = ".".join(map(str, fault["loc"])) or "its top level"
        raise ModelError(
            f"{source} is damaged at {place}: {fault['msg']}. Restore it, or train again."
        ) from error
