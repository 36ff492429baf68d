"""Where a watch's numbers go: files that are rewritten as the run goes, a notebook, TensorBoard, a callback.

Other threads may be using the random generators, so nothing here draws from them or sets them.
"""

import inspect
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipscope._utils.files import unwritable
from skipscope.errors import SkipscopeError, error_text
from skipscope.report.format import printable
from skipscope.report.heat_maps import scalars
from skipscope.report.phrases import finding_heading
from skipscope.results import WatchReport
from skipscope.results.records import Finding, Sample
from skipscope.watching.side_watches import side_lock

if TYPE_CHECKING:
    from skipscope.training.tensorboard_events import EventFile

Callback = Callable[[dict[str, Any]], object]

_LEAST_SECONDS, _PATIENCE = 5.0, 1000
"""The files are rewritten after so many seconds, or so many times as long as writing them took."""
_EVENTS_SUFFIX = ".watch"
"""It tells our event files from a script's own in the same folder."""
_NUMBERED = re.compile(r"(?:watch|tensorboard)-(\d+)(?:\.json|\.html)?")

_group_rank: int | None = None


def is_first_process() -> bool:
    """Whether the rank is 0, in the latest process group that a call has seen, or else by the variables."""
    global _group_rank
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        _group_rank = distributed.get_rank()
    if _group_rank is not None:
        return _group_rank == 0
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


class Outputs:
    """Whichever of them fails is reported once, and the others go on. Only the first process uses them."""

    def __init__(
        self, folder: Path | None, callback: Callback | None, on_fault: Callable[[str, Exception], None]
    ) -> None:
        self._folder, self._callback, self._on_fault = folder, callback, on_fault
        self._defers_commit = callback is not None and _takes_commit(callback)
        self._findings: list[str] = []
        self._due, self._writes = 0.0, 0
        self._owns_folder, self._notebook = False, _notebook()
        self._uses_tensorboard = folder is not None and _has_tensorboard()
        self._events: EventFile | None = None
        self.is_up_to_date = False
        """Whether the latest attempt to write the page succeeded."""
        is_first_process()  # the group may be gone by the first write

    def log(self, model: str, step: int, loss: float, samples: list[Sample]) -> None:
        """`model` is empty for the first."""
        if not is_first_process():
            return
        prefix = f"skipscope/{model}/" if model else "skipscope/"
        values = {f"{prefix}loss": loss} | {prefix + tag: value for tag, value in scalars(samples)}
        if events := self._event_file():
            for tag, value in values.items():
                events.add_scalar(tag, value, step)
        self._call({f"{prefix}step": step, **values})

    def found(self, finding: Finding) -> None:
        self._due = 0.0
        self._findings.append(printable(f"{finding_heading(finding)}: {finding.message}"))
        # Until the script commits its step, a value replaces the one before it.
        shown = self._findings if self._defers_commit else self._findings[-1:]
        if is_first_process():
            self._call({"skipscope/finding": "\n".join(shown)})

    @property
    def is_due(self) -> bool:
        return bool(self._folder or self._notebook) and time.monotonic() >= self._due

    def write(self, report: Callable[[], WatchReport], *, is_last: bool = False) -> None:
        if (self._folder or self._notebook) and (is_last or self.is_due) and is_first_process():
            with side_lock():
                self._write(report)

    def _write(self, report: Callable[[], WatchReport]) -> None:
        began = time.monotonic()
        self.is_up_to_date = False
        try:
            latest = report()
            if self._notebook:
                self._notebook(latest)
            if folder := self._folder:
                if not self._owns_folder:
                    _number_earlier_files(folder)
                    self._owns_folder = True
                latest.save(folder / "watch.json")
                latest.save(folder / "watch.html")
            self.is_up_to_date = True
            if self._events:
                self._events.flush()
        except Exception as error:  # it is tried again, since a full disk may be cleared
            self._events, self._uses_tensorboard = None, False
            cause = str(error) if isinstance(error, SkipscopeError) else f"{error_text(error)}."
            self._on_fault(f"The watch's files were not written. {cause}", error)
        seconds = time.monotonic() - began if self._writes else 0.0  # the first also loads the templates
        self._due, self._writes = (
            time.monotonic() + max(_LEAST_SECONDS, _PATIENCE * seconds),
            self._writes + 1,
        )

    def _event_file(self) -> "EventFile | None":
        """TensorBoard is slow to import, so that waits for the first sample in the process that writes."""
        if self._folder and self._uses_tensorboard and self._events is None:
            try:
                from skipscope.training.tensorboard_events import EventFile
            except Exception as error:
                self._uses_tensorboard = False
                self._on_fault(f"TensorBoard could not be imported: {error_text(error)}.", error)
                return None
            self._events = EventFile(self._folder / "tensorboard")
            self._events.path = self._events.path.with_name(self._events.path.name + _EVENTS_SUFFIX)
        return self._events

    def _call(self, values: dict[str, Any]) -> None:
        if self._callback is None:
            return
        try:
            self._callback(values, **({"commit": False} if self._defers_commit else {}))
        except Exception as error:
            self._callback = None
            self._on_fault(f"The callback raised {error_text(error)}, and is not called again.", error)


def _notebook() -> Callable[[WatchReport], None] | None:
    """In a Jupyter kernel, a function that shows a report in the running cell, in place of the last one."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    handles: list[Any] = []

    def show(report: WatchReport) -> None:
        page = ipython.display.HTML(report._repr_html_())
        if handles:
            handles[0].update(page)
        else:
            handles.append(ipython.display.display(page, display_id=True))

    return show


def _takes_commit(callback: Callback) -> bool:
    """By default `wandb.log` ends the current step, and then drops what a script logs for an earlier one."""
    if isinstance(callback, partial) and "commit" in callback.keywords:  # the user has chosen
        return False
    try:
        commit = inspect.signature(callback).parameters.get("commit")
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    return commit is not None and commit.kind in (commit.POSITIONAL_OR_KEYWORD, commit.KEYWORD_ONLY)


def _has_tensorboard() -> bool:
    """A project's tensorboard.py, or a folder of logs with that name, is not it."""
    spec = find_spec("tensorboard")
    return bool(spec and spec.has_location and spec.submodule_search_locations)


def _number_earlier_files(folder: Path) -> None:
    """Rename an earlier watch's files to watch-1.json, watch-1.html and tensorboard-1/, and so on."""
    try:
        reports = [each for each in (folder / "watch.json", folder / "watch.html") if each.is_file()]
        events = list(folder.glob(f"tensorboard/events.*{_EVENTS_SUFFIX}"))
        taken = [int(match[1]) for each in folder.glob("*-*") if (match := _NUMBERED.fullmatch(each.name))]
        number = max(taken, default=0) + 1
        for file in reports:
            file.rename(file.with_stem(f"watch-{number}"))
        for file in events:
            (folder / f"tensorboard-{number}").mkdir(exist_ok=True)
            file.rename(folder / f"tensorboard-{number}" / file.name)
    except OSError as error:
        raise unwritable(folder, error) from error
