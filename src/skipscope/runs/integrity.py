"""Checks that a run's files are whole and belong together, before any is used or replaced."""

import csv
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from skipscope._utils.files import expand_user
from skipscope.errors import ModelError
from skipscope.runs.checkpoint import Checkpoint, read_checkpoint
from skipscope.runs.folder import CHECKPOINT, METRICS, STEP
from skipscope.runs.manifest import (
    FORMAT,
    MANIFEST,
    WEIGHTS,
    Manifest,
    is_run,
    read_manifest,
    stored_manifest,
)
from skipscope.runs.tensor_files import CHECKSUM, as_bytes, read_metadata, read_tensors


def verify_weights(source: str | os.PathLike[str]) -> list[str]:
    """Refuse a run's weights if they are damaged or another run's. Returns a note if that is in doubt."""
    path, manifest = expand_user(source), None
    if is_run(source):
        path, manifest = path / WEIGHTS, read_manifest(source)
    elif not read_metadata(path).keys() & {CHECKSUM, FORMAT}:
        return []  # not from a run
    try:
        weights, metadata = _read_weights(path, manifest)
    except ModelError as error:
        advice = "Restore the run's own files, or name the model and give the weights file as --weights."
        raise ModelError(f"{error} {advice if manifest else 'Fetch or save it again.'}") from error
    if manifest and CHECKSUM not in metadata:
        with suppress(ModelError):  # only resuming needs a checkpoint
            if _count_changed(weights, read_checkpoint(path.with_name(CHECKPOINT))[0]):
                return [f"{path} has no checksum and differs from {CHECKPOINT}, so either may be damaged."]
    return []


def verify_checkpoint(folder: Path, manifest: Manifest) -> Manifest | None:
    """Refuse a checkpoint from which the run cannot safely go on. Returns its copy of the manifest."""
    path = folder / CHECKPOINT
    try:
        if not path.exists():
            raise ModelError(f"{path} is missing.")
        checkpoint, stored = read_checkpoint(path)
        _require_same_run(path, stored, manifest)
        if not stored:
            _require_finite(path, checkpoint)
    except ModelError as error:
        raise ModelError(
            f"Cannot resume. {error} Restore the run's own files. {fine_tuning_advice(folder)}"
        ) from error

    if not (folder / WEIGHTS).exists():
        if not manifest.id:
            _require_logged_history(folder, checkpoint)
        return stored
    rewrite = f"To go on from the checkpoint, move {WEIGHTS} out of the folder and resume."
    try:
        weights, metadata = _read_weights(folder / WEIGHTS, manifest)
    except ModelError as error:
        raise ModelError(f"Cannot resume. {error} Restore the run's own files. {rewrite}") from error
    changed = _count_changed(weights, checkpoint)
    if changed and not _is_newer(checkpoint, metadata, changed, folder):
        raise ModelError(
            f"Cannot resume. {path} does not lead on from {WEIGHTS}: one is damaged, older or another "
            f"run's. {rewrite} {fine_tuning_advice(folder)}"
        )
    if changed and not manifest.id:
        _require_logged_history(folder, checkpoint)
    return stored


def fine_tuning_advice(folder: Path) -> str:
    return (
        f"To go on from the run's weights, leave out --resume, and give --weights {folder} "
        "and a new folder as --out."
    )


def _read_weights(path: Path, manifest: Manifest | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    weights, metadata = read_tensors(path)
    stored = stored_manifest(metadata, path)
    if manifest:
        _require_same_run(path, stored, manifest)
    return weights, metadata


def _require_same_run(path: Path, stored: Manifest | None, manifest: Manifest) -> None:
    """A file without a manifest can belong only to a run without an id."""
    field = manifest.first_difference(stored) if stored else manifest.id and "id"
    if field:
        raise ModelError(
            f"{path} and {MANIFEST} disagree on the run's {field}: one is damaged, edited or another run's."
        )


def _require_finite(path: Path, checkpoint: Checkpoint) -> None:
    """A buffer may be a mask of −inf, or hold NaN in the weights file too. Any other such value is damage."""
    moments = [
        value for each in checkpoint.slots.values() for slots in each.values() for value in slots.values()
    ]
    with_nan = _names_with_nan(checkpoint.weights)
    if with_nan and path.with_name(WEIGHTS).exists():
        with_nan -= _names_with_nan(read_tensors(path.with_name(WEIGHTS))[0])
    if with_nan or not all(moment.isfinite().all() for moment in moments):
        raise ModelError(f"{path} is damaged: it holds NaN or infinity.")


def _names_with_nan(tensors: Mapping[str, Tensor]) -> set[str]:
    return {name for name, tensor in tensors.items() if tensor.isnan().any()}


def _is_newer(checkpoint: Checkpoint, metadata: dict[str, str], changed: int, folder: Path) -> bool:
    """Whether the run may have been killed between writing this checkpoint and its weights."""
    state = checkpoint.state
    if metadata.get(STEP, "").isdecimal():
        return state.step > int(metadata[STEP])
    # Release 0.1.0 stored no step with the weights, but wrote metrics.csv just after them.
    unlogged = len(state.history) - len(_logged_seconds(folder))
    trained = sum(map(len, checkpoint.slots.values()))
    # A step changes nearly every trained tensor, and damage few.
    return (unlogged == 1 or (unlogged == 0 and bool(state.sums))) and changed > trained / 2


def _require_logged_history(folder: Path, checkpoint: Checkpoint) -> None:
    """Without an id, the times of its epochs tell a run from others of the same recipe."""
    logged = _logged_seconds(folder)
    if logged != [str(row["seconds"]) for row in checkpoint.state.history[: len(logged)]]:
        raise ModelError(
            f"Cannot resume. {folder / CHECKPOINT} and {METRICS} record different runs. Restore the "
            f"checkpoint or, if it is the right one, move {METRICS} out of the folder."
        )


def _logged_seconds(folder: Path) -> list[str | None]:
    try:
        with (folder / METRICS).open(newline="", encoding="utf-8", errors="replace") as file:
            return [row.get("seconds") for row in csv.DictReader(file)]
    except (OSError, csv.Error):
        return []


def _count_changed(weights: dict[str, Tensor], checkpoint: Checkpoint) -> int:
    names = weights.keys() | checkpoint.weights.keys()
    return sum(not _same(weights.get(name), checkpoint.weights.get(name)) for name in names)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return as_bytes(first).equal(as_bytes(second))  # NaN equals nothing, not even itself
