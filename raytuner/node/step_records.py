"""Follows the files into which the observer writes each process's optimizer steps."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

Records = dict[str, list[dict[str, Any]]]
"""By the name of the process, which begins with its rank."""


class RecordFiles:
    def __init__(self, folder: Path | None) -> None:
        self._folder, self._read_bytes = folder, dict[str, int]()
        self._waiting: Records = {}
        self.steps = 0
        """The most that any process has made."""

    def read(self) -> None:
        # The trial itself may have removed them.
        with contextlib.suppress(OSError):
            for entry in [*os.scandir(self._folder)] if self._folder else ():
                if entry.stat().st_size > (start := self._read_bytes.get(entry.name, 0)):
                    self._read_file(entry, start)

    def take(self) -> Records:
        """Those that have come since the last call."""
        taken, self._waiting = self._waiting, {}
        return taken

    def _read_file(self, entry: os.DirEntry[str], start: int) -> None:
        with Path(entry).open("rb") as file:
            file.seek(start)
            *lines, unfinished = file.read().split(b"\n")
            self._read_bytes[entry.name] = file.tell() - len(unfinished)
        for line in lines:
            with contextlib.suppress(ValueError):
                self._waiting.setdefault(entry.name, []).append(record := json.loads(line))
                self.steps = max(self.steps, record.get("step", 0))
