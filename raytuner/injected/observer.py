"""Writes each optimizer step of a trial to a file, and holds the trainer once it has made the steps asked for."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from importlib import import_module
from typing import Any


def begin(settings: dict[str, Any]) -> None:
    def write(record: dict[str, Any]) -> None:
        name = f"{int(os.environ.get('RANK') or 0):08d}-{os.getpid()}"
        with contextlib.suppress(OSError), open(f"{settings['folder']}/{name}", "a") as file:  # noqa: PTH123
            file.write(json.dumps(record) + "\n")

    def stepped(record: dict[str, Any]) -> None:
        write(record)
        if record["step"] == settings["last_step"]:
            _wait_to_be_killed()

    write({"imports_torch": True})
    watcher = import_module("raytuner_step_watcher").StepWatcher
    watcher(
        stepped, settings["last_step"], lambda error: write({"failure": repr(error)}), settings["is_interleaved"]
    ).install()


def _wait_to_be_killed() -> None:
    """SystemExit would run `finally: save()`. Any other exit fails the slower ranks, and lets a launch script go on."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    while True:
        time.sleep(60)
