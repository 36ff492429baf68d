"""Writes the run folder. The checkpoint is written first, and the other files are derived from it."""

import shutil
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from skipscope.files import write_text
from skipscope.runs.checkpoint import Checkpoint, State, write_checkpoint
from skipscope.runs.folder import (
    CHECKPOINT,
    CONFIG,
    EVENTS,
    METRICS,
    STAGING,
    STEP,
    move_staged,
    saved_results,
    wrap_write_errors,
)
from skipscope.runs.manifest import FORMAT, MANIFEST, WEIGHTS, Manifest
from skipscope.runs.recipe import to_toml
from skipscope.runs.tensor_files import write_tensors
from skipscope.training.csv_files import write_csv
from skipscope.training.monitor import log_angles

DRAW_EVERY = 120.0
"""Seconds between redrawings of the report."""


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
        with wrap_write_errors(self.path):
            if self.saved:
                self._write_tensors(self.path, checkpoint)
            else:
                self._begin(checkpoint)
            self.saved = state
            self._log(state)
        if time.monotonic() - self._drawn > DRAW_EVERY:
            self.draw()

    def draw(self, *notes: str) -> None:
        from skipscope.training.html_report import write_report  # matplotlib is slow to import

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
            from skipscope.training.tensorboard_events import EventFile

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
        move_staged(self.path)

    def _write_manifest(self, folder: Path) -> None:
        write_text(folder / MANIFEST, self.manifest.model_dump_json(indent=2) + "\n")

    def _write_tensors(self, folder: Path, checkpoint: Checkpoint) -> None:
        write_checkpoint(folder / CHECKPOINT, checkpoint, self.manifest)
        metadata = {"format": "pt", FORMAT: self.manifest.model_dump_json(), STEP: str(checkpoint.state.step)}
        write_tensors(folder / WEIGHTS, checkpoint.weights, metadata, checksum=True)

    def _log(self, state: State) -> None:
        for name, rows in ((METRICS, state.history), ("angles.csv", list(map(asdict, state.angles)))):
            if rows:
                write_csv(self.path / name, rows)
        if not self._events:
            return
        epochs, angles = self._logged
        for row in state.history[epochs:]:
            for name in row.keys() - {"epoch", "step", "seconds"}:
                self._events.add_scalar(f"metrics/{name}", row[name], row["step"])
        log_angles(self._events, state.angles[angles:])
        self._events.flush()
        self._logged = len(state.history), len(state.angles)
