"""The run that is resumed, and what must stay the same for it to go on."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from skipscope.errors import InputError
from skipscope.loading.model import ModelSource, rebuild, spec_of
from skipscope.models.building import Loaded
from skipscope.runs.allowlist import without_secrets
from skipscope.runs.checkpoint import read_checkpoint
from skipscope.runs.folder import CHECKPOINT, saved_results
from skipscope.runs.integrity import fine_tuning_advice, verify_checkpoint
from skipscope.runs.manifest import Manifest, model_name, read_manifest
from skipscope.runs.recipe import MAY_CHANGE, wants_search


@dataclass(frozen=True)
class Resumed:
    folder: Path
    manifest: Manifest
    has_checksum: bool

    def rebuild(self, model: ModelSource, options: dict[str, Any], fingerprint: str) -> Loaded | None:
        """Refuse other data or another model. Returns the run's network, unless `model` is already built."""
        earlier, spec = self.manifest, spec_of(model)
        if fingerprint != earlier.fingerprint:
            raise InputError(
                f"The run to resume was trained on other data: {earlier.data}, as it was then. It resumes "
                "only on the same examples, so put back any that were removed; a damaged image may be "
                f"replaced under its own name. {fine_tuning_advice(self.folder)}"
            )
        if spec and earlier.model:  # otherwise only the checkpoint's names and shapes can be compared
            if model_name(spec) != model_name(earlier.model):
                raise _refusal(f"trains {earlier.model}, not {spec}")
            for name, value in without_secrets(spec, options).items():
                if to_jsonable_python(value, fallback=repr) != earlier.options.get(name):
                    raise _refusal(f"did not build its model with {name}={value}")
        if not (spec and isinstance(model, str | Path)):
            return None
        checkpoint, _ = read_checkpoint(path := self.folder / CHECKPOINT)
        return rebuild(earlier, spec, options, dict(checkpoint.weights), path)


def open_run(folder: Path, asked: dict[str, Any]) -> tuple[Resumed | None, dict[str, Any]]:
    """The run in `folder`, or None if it was killed before its first checkpoint, and the settings to use."""
    manifest = read_manifest(folder)
    if not saved_results(folder):
        return None, _resumed_settings(manifest, asked)
    stored = verify_checkpoint(folder, manifest)
    manifest = stored or manifest  # only the checkpoint's copy is under a checksum
    return Resumed(folder, manifest, bool(stored)), _resumed_settings(manifest, asked)


def _resumed_settings(earlier: Manifest, asked: dict[str, Any]) -> dict[str, Any]:
    """The run's own settings, with those changes that leave its finished steps valid."""
    settings = earlier.recipe.model_dump()
    settings["workers"] = min(settings["workers"], os.cpu_count() or 1)  # it may come from a larger machine
    for name, value in asked.items():
        if name == "lr" and wants_search(asked):
            continue  # the run keeps the rate that it began with
        shortened = name == "epochs" and value < settings[name]
        if shortened or (value != settings[name] and name not in MAY_CHANGE):
            raise _refusal(f"has {name} = {settings[name]}, not {value}")
    return settings | {name: value for name, value in asked.items() if value != "auto" or name == "device"}


def _refusal(reason: str) -> InputError:
    return InputError(
        f"The run to resume {reason}. Resume it as it was started, or train into another folder."
    )
