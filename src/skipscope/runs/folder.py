"""The files in a run folder, and the guards that keep one run from replacing another."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from skipscope._utils.files import atomic, unwritable, write_text
from skipscope.errors import OutputError
from skipscope.runs.checkpoint import STATE, Checkpoint, write_checkpoint
from skipscope.runs.manifest import FORMAT, MANIFEST, WEIGHTS, Manifest, is_run
from skipscope.runs.tensor_files import read_metadata, write_tensors

CHECKPOINT, METRICS, CONFIG, EVENTS = "checkpoint.safetensors", "metrics.csv", "config.toml", "tensorboard"
LOGS = (METRICS, "angles.csv", "curves.png", "report.html")
RESULTS = (CHECKPOINT, WEIGHTS, *LOGS)
FILES = (*RESULTS, CONFIG, MANIFEST)
BACKUP = "weights-before-resume.safetensors"
STAGING = ".overwrite"
"""Where a new run's files gather before they replace an earlier run's."""
STEP = "step"
"""The metadata key for the step at which the weights were saved."""
MOVE_SECONDS = 5.0
"""How long to wait for another process of the same launch, which needs only to rename a few files."""


def require_free(path: Path) -> None:
    """Refuse a folder in which a new run would replace something."""
    with wrap_write_errors(path):
        taken = [name for name in (*FILES, EVENTS) if (path / name).exists()]
    if MANIFEST in taken:
        raise OutputError(
            f"{path} already holds a run. Continue it with --resume, replace it with --overwrite, "
            "or choose another folder."
        )
    if taken:
        raise OutputError(f"A run in {path} would replace {taken[0]}. Choose another folder, or --overwrite.")


def require_outside_run(path: Path) -> None:
    """Refuse to replace a run's file, also where the run has lost its manifest."""
    if path.name.lower() in (*FILES, BACKUP) and (
        is_run(path.parent)
        or any(
            read_metadata(path.with_name(name)).keys() & {FORMAT, STATE}
            for name in (CHECKPOINT, WEIGHTS, BACKUP)
        )
    ):
        raise OutputError(
            f"{path} is part of the run in {path.parent}, and would be lost. Name another file."
        )


def saved_results(path: Path) -> dict[str, int]:
    """When each file that training has produced in the folder was last written."""
    with wrap_write_errors(path):
        return {name: (path / name).stat().st_mtime_ns for name in RESULTS if (path / name).exists()}


@contextmanager
def locked(path: Path, *, wait: float = 0) -> Iterator[None]:
    """Keep other trainers out. The system drops the lock if this process is killed."""
    lock = FileLock(path / ".lock", timeout=wait)
    with wrap_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise OutputError(
                f"Another process is training in {path}. Stop it, or choose another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()


def finish_overwrite(path: Path) -> None:
    """Put a new run in place if it was killed while it replaced an earlier one."""
    with wrap_write_errors(path):
        if (path / STAGING / MANIFEST).exists() and not (path / STAGING).is_symlink():
            with locked(path, wait=MOVE_SECONDS):
                if (path / STAGING / MANIFEST).exists():
                    move_staged(path)


def back_up_weights(path: Path) -> None:
    if not (path / BACKUP).exists():
        with atomic(path / BACKUP) as scratch:
            shutil.copyfile(path / WEIGHTS, scratch)


def remove_leftovers(path: Path) -> None:
    """Delete the unfinished files of a process that was killed."""
    shutil.rmtree(path / STAGING, ignore_errors=True)
    for leftover in path.glob(".partial-*"):
        leftover.unlink()


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_text(path / MANIFEST, manifest.model_dump_json(indent=2) + "\n")


def write_state(path: Path, checkpoint: Checkpoint, manifest: Manifest) -> None:
    """The checkpoint, and then the weights."""
    write_checkpoint(path / CHECKPOINT, checkpoint, manifest)
    metadata = {"format": "pt", FORMAT: manifest.model_dump_json(), STEP: str(checkpoint.state.step)}
    write_tensors(path / WEIGHTS, checkpoint.weights, metadata, checksum=True)


def stage_run(path: Path, checkpoint: Checkpoint, manifest: Manifest) -> None:
    """Write a new run beside an earlier one, which `move_staged` then replaces."""
    try:
        (path / STAGING).mkdir()
        write_state(path / STAGING, checkpoint, manifest)
        write_manifest(path / STAGING, manifest)
    except (OSError, KeyboardInterrupt):
        shutil.rmtree(path / STAGING, ignore_errors=True)
        raise


def move_staged(path: Path) -> None:
    """The staged manifest is written last and moved last, so while it exists this can be repeated."""
    for name in (*LOGS, CONFIG):
        (path / name).unlink(missing_ok=True)
    for name in (CHECKPOINT, WEIGHTS, MANIFEST):
        if (path / STAGING / name).exists():
            (path / STAGING / name).replace(path / name)
    shutil.rmtree(path / STAGING)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise unwritable(f"a run in {path}", error) from error
