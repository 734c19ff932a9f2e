"""Collects one figure's readings from a log: one per step, and only those of the training."""

import re
import time
from collections import deque
from dataclasses import dataclass, field

from raytuner.logs.figures import FigureReader, RateReader

_READINGS_KEPT = 20
_MOST_BARS = 32
_SAME_BURST_S = 0.05
_STEP = re.compile(r"\b(?:global_)?(?:step|iter|iteration)\W{1,10}(\d+)(?![\d.])", re.IGNORECASE)
_BAR = re.compile(r"\| *(?P<done>[\d.]+\w?)/(?P<total>[\d.]+\w?) \[(?P<elapsed>\d{1,4}(?::\d\d){1,2})<")


@dataclass(frozen=True)
class Series:
    count: int = 0
    recent: tuple[float, ...] = ()
    time_unit: str | None = None
    """The unit of the readings, if the log writes one after each, as in `950ms`."""


@dataclass
class _Track:
    count: int = 0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_READINGS_KEPT))
    elapsed_s: int = 0


class Recorder:
    """`ranks` is how many processes write to this log. Each of them may print every step."""

    def __init__(self, reader: FigureReader | RateReader, step_pattern: str | None = None, ranks: int = 1) -> None:
        self.reader = reader
        self._step_pattern = re.compile(step_pattern) if step_pattern else None
        self._ranks = ranks
        self._steps: deque[str] = deque(maxlen=_READINGS_KEPT)
        self._copies = 0
        self._counted_at = float("-inf")
        self._tracks: dict[str | None, _Track] = {}
        self._track = _Track()

    @property
    def count(self) -> int:
        return self._track.count

    def read(self, line: str) -> bool:
        needles = self.reader.needles
        if needles is not None and not any(needle in line for needle in needles):
            return False
        if (value := self.reader.read(line)) is None:
            return False
        bar = _BAR.search(line) if "%|" in line and self.reader.is_bar_rate else None
        if self._is_copy(line, bar) or (len(self._tracks) >= _MOST_BARS and (bar and bar["total"]) not in self._tracks):
            return False
        # Progress bars for evaluation or loading have the training's unit too. The one that runs longest counts.
        track = self._tracks.setdefault(bar["total"] if bar else None, _Track())
        track.count += 1
        track.recent.append(value)
        if bar:
            seconds = sum(int(part) * 60**power for power, part in enumerate(reversed(bar["elapsed"].split(":"))))
            track.elapsed_s = max(track.elapsed_s, seconds)
        if track.elapsed_s >= self._track.elapsed_s:
            self._track = track
        return track is self._track

    def series(self) -> Series:
        return Series(self._track.count, tuple(self._track.recent), self.reader.time_unit)

    def _is_copy(self, line: str, bar: re.Match[str] | None) -> bool:
        if self._step_pattern:
            step = self._step_pattern.search(line)
            is_copy = bool(step and step[1] in self._steps)
        elif self._ranks > 1 and isinstance(self.reader, FigureReader):
            step = bar or _STEP.search(line)
            is_alike = step[1] in self._steps if step else time.monotonic() - self._counted_at < _SAME_BURST_S
            is_copy = is_alike and self._copies < 2 * self._ranks
        else:
            return False
        self._copies = self._copies + 1 if is_copy else 0
        if not is_copy:
            self._counted_at = time.monotonic()
            self._steps.extend([step[1]] if step else [])
        return is_copy
