"""Where a watch's numbers go: files that are rewritten as the run goes, TensorBoard and a callback."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from skipscope.errors import SkipscopeError, error_text
from skipscope.global_state import fork_rng, paused_gc
from skipscope.records import Finding, Sample
from skipscope.report import WatchReport
from skipscope.report.heat_maps import scalars
from skipscope.report.phrases import finding_heading

Callback = Callable[[dict[str, Any]], object]

_LEAST_SECONDS, _PATIENCE = 5.0, 300
"""The files are rewritten after so many seconds, or so many times as long as writing them took."""


class Outputs:
    """Whichever of them fails is reported once, and the others go on."""

    def __init__(
        self, folder: Path | None, callback: Callback | None, on_fault: Callable[[str, Exception], None]
    ) -> None:
        self._folder, self._callback, self._on_fault = folder, callback, on_fault
        self._due, self._writes = 0.0, 0
        self._events = None
        if folder and find_spec("tensorboard"):
            from skipscope.training.tensorboard_events import EventFile

            self._events = EventFile(folder / "tensorboard")

    def log(self, model: str, step: int, loss: float, samples: list[Sample]) -> None:
        """`model` is empty for the first."""
        prefix = f"skipscope/{model}/" if model else "skipscope/"
        values = {f"{prefix}loss": loss} | {prefix + tag: value for tag, value in scalars(samples)}
        for tag, value in values.items() if self._events else ():
            assert self._events
            self._events.add_scalar(tag, value, step)
        self._call({f"{prefix}step": step, **values})

    def found(self, finding: Finding) -> None:
        self._due = 0.0
        self._call({"skipscope/finding": f"{finding_heading(finding)}: {finding.message}"})

    def write(self, report: Callable[[], WatchReport], *, now: bool = False) -> None:
        began = time.monotonic()
        if self._folder is None or not (now or began >= self._due):
            return
        try:
            with fork_rng(), paused_gc():
                latest = report()
                latest.save(self._folder / "watch.json")
                latest.save(self._folder / "watch.html")
                if self._events:
                    self._events.flush()
        except Exception as error:  # it is tried again, since a full disk may be cleared
            self._events = None
            cause = str(error) if isinstance(error, SkipscopeError) else f"{error_text(error)}."
            self._on_fault(f"The watch's files were not written. {cause}", error)
        seconds = time.monotonic() - began if self._writes else 0.0  # the first also loads the templates
        self._due, self._writes = (
            time.monotonic() + max(_LEAST_SECONDS, _PATIENCE * seconds),
            self._writes + 1,
        )

    def _call(self, values: dict[str, Any]) -> None:
        if self._callback is None:
            return
        try:
            with fork_rng():
                self._callback(values)
        except Exception as error:
            self._callback = None
            self._on_fault(f"The callback raised {error_text(error)}, and is not called again.", error)
