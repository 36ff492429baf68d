"""The files of a run. The checkpoint is written first, and the other files are derived from it."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from skipscope.errors import OutputError
from skipscope.files import atomic, unwritable, write_text
from skipscope.training.checkpoint import Checkpoint, State, write_checkpoint
from skipscope.training.manifest import FORMAT, MANIFEST, WEIGHTS, Manifest
from skipscope.training.monitor import Separation, log_angles
from skipscope.training.recipe import to_toml
from skipscope.training.tables import write_csv
from skipscope.training.tensor_files import write_tensors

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
DRAW_EVERY = 120.0
"""Seconds between redrawings of the report."""


def require_free(path: Path) -> None:
    """Refuse a folder in which a new run would replace something."""
    with _writing(path):
        taken = [name for name in (*FILES, EVENTS) if (path / name).exists()]
    if MANIFEST in taken:
        raise OutputError(
            f"{path} already holds a run. Continue it with --resume, replace it with --overwrite, "
            "or choose another folder."
        )
    if taken:
        raise OutputError(f"A run in {path} would replace {taken[0]}. Choose another folder, or --overwrite.")


def saved_results(path: Path) -> dict[str, int]:
    """When each file that training has produced in the folder was last written."""
    with _writing(path):
        return {name: (path / name).stat().st_mtime_ns for name in RESULTS if (path / name).exists()}


@contextmanager
def locked(path: Path, *, wait: float = 0) -> Iterator[None]:
    """Keep other trainers out. The system drops the lock if this process is killed."""
    lock = FileLock(path / ".lock", timeout=wait)
    with _writing(path):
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
    with _writing(path):
        if (path / STAGING / MANIFEST).exists() and not (path / STAGING).is_symlink():
            with locked(path, wait=MOVE_SECONDS):
                if (path / STAGING / MANIFEST).exists():
                    _move_staged(path)


def back_up_weights(path: Path) -> None:
    if not (path / BACKUP).exists():
        with atomic(path / BACKUP) as scratch:
            shutil.copyfile(path / WEIGHTS, scratch)


class RunFolder:
    """Writes a run as it goes, from the main process and under `locked`. Nothing changes before `save`."""

    def __init__(self, path: Path, manifest: Manifest, *, resumed: bool) -> None:
        self.path, self.manifest = path, manifest
        self.holds_earlier_run = not resumed and bool(saved_results(path))
        self.saved: State | None = None
        self._events: Any = None
        self._drawn, self._logged = time.monotonic(), (0, 0)

    def save(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        if self.holds_earlier_run and not state.step:
            return  # the earlier run stays until the new one has learnt something
        with _writing(self.path):
            if self.saved:
                self._write_tensors(self.path, checkpoint)
            else:
                self._begin(checkpoint)
            self.saved = state
            self._log(state)
        if time.monotonic() - self._drawn > DRAW_EVERY:
            self.draw()

    def draw(self, *notes: str) -> None:
        from skipscope.training.page import write_report  # matplotlib is slow to import

        if self.saved:
            write_report(self.path, self.manifest, self.saved, notes)
        self._drawn = time.monotonic()

    def _begin(self, checkpoint: Checkpoint) -> None:
        shutil.rmtree(self.path / STAGING, ignore_errors=True)
        for leftover in self.path.glob(".partial-*"):
            leftover.unlink()
        if self.holds_earlier_run:
            self._replace_earlier_run(checkpoint)
        else:
            self._write_manifest(self.path)
            self._write_tensors(self.path, checkpoint)
        write_text(self.path / CONFIG, to_toml(self.manifest.recipe))
        # The events are written again from the checkpoint, so that no step shows twice.
        if not (self.path / EVENTS).is_symlink():
            for file in self.path.glob(f"{EVENTS}/events.out.tfevents.*"):
                file.unlink()
        if self.manifest.recipe.tensorboard and find_spec("tensorboard"):
            from skipscope.training.events import EventFile

            self._events = EventFile(self.path / EVENTS)

    def _replace_earlier_run(self, checkpoint: Checkpoint) -> None:
        staging = self.path / STAGING
        try:
            staging.mkdir()
            self._write_tensors(staging, checkpoint)
            self._write_manifest(staging)
        except (OSError, KeyboardInterrupt):
            shutil.rmtree(staging, ignore_errors=True)
            raise
        self.holds_earlier_run = False
        _move_staged(self.path)

    def _write_manifest(self, folder: Path) -> None:
        write_text(folder / MANIFEST, self.manifest.model_dump_json(indent=2) + "\n")

    def _write_tensors(self, folder: Path, checkpoint: Checkpoint) -> None:
        write_checkpoint(folder / CHECKPOINT, checkpoint, self.manifest)
        metadata = {"format": "pt", FORMAT: self.manifest.model_dump_json(), STEP: str(checkpoint.state.step)}
        write_tensors(folder / WEIGHTS, checkpoint.weights, metadata, checksum=True)

    def _log(self, state: State) -> None:
        for name, rows in ((METRICS, state.history), ("angles.csv", state.angles)):
            if rows:
                write_csv(self.path / name, rows)
        if not self._events:
            return
        epochs, angles = self._logged
        for row in state.history[epochs:]:
            for name in row.keys() - {"epoch", "step", "seconds"}:
                self._events.add_scalar(f"metrics/{name}", row[name], row["step"])
        log_angles(self._events, [Separation(**row) for row in state.angles[angles:]])
        self._events.flush()
        self._logged = len(state.history), len(state.angles)


def _move_staged(path: Path) -> None:
    """The staged manifest is written last and moved last, so while it exists this can be repeated."""
    for name in (*LOGS, CONFIG):
        (path / name).unlink(missing_ok=True)
    for name in (CHECKPOINT, WEIGHTS, MANIFEST):
        if (path / STAGING / name).exists():
            (path / STAGING / name).replace(path / name)
    shutil.rmtree(path / STAGING)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise unwritable(f"a run in {path}", error) from error
