"""Scalars for TensorBoard. `SummaryWriter` has a thread, which prints a traceback when the disk is full."""

import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    """Collects scalars as a `SummaryWriter` does, and appends them to one file when it is flushed."""

    def __init__(self, folder: Path) -> None:
        now = time.time()
        self.path = folder / f"events.out.tfevents.{now:.0f}.{os.getpid()}"
        # A start at step 0 makes a running TensorBoard forget what it read before a resume.
        start = Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START))
        version = Event(wall_time=now, file_version="brain.Event:2")
        self._pending: list[bytes] = [version.SerializeToString(), start.SerializeToString()]

    def add_scalar(self, tag: str, value: float, step: float) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        event = Event(wall_time=time.time(), step=int(step), summary=summary)
        self._pending.append(event.SerializeToString())

    def flush(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab") as file:
            records = RecordWriter(file)
            for event in self._pending:
                records.write(event)
        self._pending = []
