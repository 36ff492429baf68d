"""Writes the run folder. The checkpoint is written first, and the other files are derived from it."""

import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from skipscope._utils.files import write_text
from skipscope.errors import InputError, OutputError
from skipscope.runs import folder
from skipscope.runs.checkpoint import Checkpoint, TrainingState
from skipscope.runs.integrity import fine_tuning_advice
from skipscope.runs.manifest import Manifest, is_run
from skipscope.runs.recipe import to_toml
from skipscope.training.csv_files import write_csv
from skipscope.training.monitor import log_angles

DRAW_EVERY = 120.0
"""Seconds between redrawings of the report."""


class RunWriter:
    """Writes a run as it goes, from the main process and under `locked`. Nothing changes before `save`."""

    def __init__(self, path: Path, manifest: Manifest, *, resumed: bool, back_up: bool) -> None:
        self.path, self.manifest, self.back_up = path, manifest, back_up
        self.holds_earlier_run = not resumed and bool(folder.saved_results(path))
        self.saved: TrainingState | None = None
        self._events: Any = None
        self._drawn, self._logged = time.monotonic(), (0, 0)

    def save(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        if self.holds_earlier_run and not state.step:
            return  # the earlier run stays until the new one has learnt something
        with folder.wrap_write_errors(self.path):
            if self.saved:
                folder.write_state(self.path, checkpoint, self.manifest)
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

    def add_next_step(self, error: BaseException) -> None:
        """Add to an error what has become of the run, and how to go on."""
        if self.holds_earlier_run:
            error.add_note(f"The earlier run in {self.path} is unchanged.")
        elif self.saved or (isinstance(error, KeyboardInterrupt | OutputError) and is_run(self.path)):
            error.add_note(f"The run in {self.path} goes on from its checkpoint with --resume.")
            if isinstance(error, InputError):
                advice = fine_tuning_advice(self.path)
                error.add_note(f"That needs the same examples, so it is refused if you remove one. {advice}")

    def _begin(self, checkpoint: Checkpoint) -> None:
        if self.back_up:
            folder.back_up_weights(self.path)
        folder.remove_leftovers(self.path)
        if self.holds_earlier_run:
            folder.stage_run(self.path, checkpoint, self.manifest)
            self.holds_earlier_run = False
            folder.move_staged(self.path)
        else:
            folder.write_manifest(self.path, self.manifest)
            folder.write_state(self.path, checkpoint, self.manifest)
        write_text(self.path / folder.CONFIG, to_toml(self.manifest.recipe))
        # The events are written again from the checkpoint, so that no step shows twice.
        if not (self.path / folder.EVENTS).is_symlink():
            for file in self.path.glob(f"{folder.EVENTS}/events.out.tfevents.*"):
                file.unlink()
        if self.manifest.recipe.tensorboard and find_spec("tensorboard"):
            from skipscope.training.tensorboard_events import EventFile

            self._events = EventFile(self.path / folder.EVENTS)

    def _log(self, state: TrainingState) -> None:
        for name, rows in ((folder.METRICS, state.history), ("angles.csv", list(map(asdict, state.angles)))):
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
