"""Makes this process one rank of a large job, prints its peak after each optimizer step, and ends it after a few."""

from __future__ import annotations

import atexit
import json
import os
import sys
from importlib import import_module
from typing import Any


class Rehearsal:
    def __init__(self, place: dict[str, Any]) -> None:
        meters = import_module("raytuner_rehearsal_meters")
        self._meter = meters.CpuMeter() if place["on_cpu"] else meters.GpuMeter()
        self._place, self._pid = place, os.getpid()
        self._steps, self._has_joined = 0, False

    def joined(self) -> None:
        self._has_joined = True

    def stepped(self, record: dict[str, Any]) -> None:
        self._steps = record["step"]
        self.report()
        if self._steps >= self._place["steps"]:
            # What follows the training, such as saving the model, would need the peers.
            sys.stdout.flush()
            os._exit(0)

    def report(self) -> None:
        if os.getpid() == self._pid and (self._steps or self._has_joined or self._meter.peak_bytes):
            found = {"steps": self._steps, "peak_bytes": self._meter.peak_bytes, "has_joined": self._has_joined}
            os.write(2, f"\n{self._place['marker']}{json.dumps(found)}\n".encode())


def begin(place: dict[str, Any]) -> None:
    rehearsal = Rehearsal(place)
    import_module("raytuner_rehearsal_peers").fake_peers(place["rank"], place["world_size"], rehearsal.joined)
    watcher = import_module("raytuner_step_watcher").StepWatcher
    watcher(
        rehearsal.stepped, place["steps"], lambda error: print(f"raytuner cannot count the steps: {error}")
    ).install()
    atexit.register(rehearsal.report)
