"""Writes TensorBoard's event files."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from jaxagents.support.files import writing


class Board:
    """Writes one launch's events.

    It is no `SummaryWriter`, whose thread would die on a full disk and leave the run waiting.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder
        with writing(folder):
            folder.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(folder / "events"))
        # This hides what an earlier launch logged from that step on.
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def plot(self, prefix: str, line: Mapping[str, Any]) -> None:
        """Writes the numbers of one line of a log."""
        values = [
            Summary.Value(tag=prefix + name, simple_value=value)
            for name, value in line.items()
            if isinstance(value, int | float) and name != "step"
        ]
        self._write(line["step"], summary=Summary(value=values))

    def close(self) -> None:
        """Closes the file."""
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        with writing(self._folder):
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            self._writer.flush()
