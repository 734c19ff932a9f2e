"""Collects one metric's logged values from a log: one per optimizer step, and only those of the training."""

import re
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

from raytuner.logs.logged_values import RateReader, ValueReader

_READINGS_KEPT = 500
_STEPS_REMEMBERED = 20
_MOST_BARS = 32
_MOST_SUMMARY_LINES = 3
_SAME_BURST_S = 0.05
STEP = re.compile(
    r"(?<![\w/])(?<!per )(?:global_)?(?:step|iter|iteration)(?:/max_steps)?\W{1,10}"
    r"(\d{1,12})(?![\d.])(?: ?/ *(\d{1,12}))?",
    re.IGNORECASE,
)
"""Its groups are the step, and the total number of steps if the line gives one."""
_BAR = re.compile(r"[|:━╸╺] *(?P<done>[\d.]+\w?)/(?P<total>[\d.]+\w?) \[?(?P<elapsed>\d{1,4}(?::\d\d){1,2})(?:<| •)")
"""As tqdm draws it, or Rich."""
_RANK = re.compile(r"\[(?:rank|default)[ :=]?(\d{1,6})\]", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z_]{2,}")


@dataclass(frozen=True)
class Series:
    count: int = 0
    recent: tuple[float, ...] = ()
    steps_so_far: tuple[int, ...] = ()
    """For each recent value, the steps of this run up to it. Where the log numbers none, a value is one step."""
    steps_before_recent: int = 0
    time_unit: str | None = None
    """The unit of the logged values, if the log writes one after each, as in `950ms`."""
    has_reached_total: bool = False
    """The latest logged value is of the last step, as in `step 20/20`."""

    @property
    def steps(self) -> int:
        return self.steps_so_far[-1] if self.steps_so_far else 0


@dataclass
class _Track:
    count: int = 0
    recent: deque[tuple[float, int | None]] = field(default_factory=lambda: deque(maxlen=_READINGS_KEPT))
    """Each logged value with the number of its step."""
    first_steps: list[int | None] = field(default_factory=list)
    elapsed_s: int = 0

    def add(self, value: float, step: int | None) -> None:
        self.count += 1
        self.recent.append((value, step))
        self.first_steps += [step] * (self.count <= 2)

    def steps_so_far(self) -> list[int]:
        numbers = [step for _, step in self.recent if step is not None]
        first, second = (*self.first_steps, None, None)[:2]
        if len(numbers) < len(self.recent) or first is None or not all(a < b for a, b in pairwise(numbers)):
            return [*range(self.count - len(self.recent) + 1, self.count + 1)]
        # Steps may be numbered from 0 or from a checkpoint. The first logged value covers one logging interval at most.
        covered = max(min(first, second - first if second else first), 1)
        return [number - first + covered for number in numbers]


class Recorder:
    """`ranks` is how many processes are known to write to this log. Each of them may print every step."""

    def __init__(self, reader: ValueReader | RateReader, step_pattern: str | None = None, ranks: int = 1) -> None:
        self.reader = reader
        self._step_pattern = re.compile(step_pattern) if step_pattern else None
        self._ranks = ranks
        self._steps: deque[str] = deque(maxlen=_STEPS_REMEMBERED if step_pattern or ranks > 1 else 2)
        self._copies = 0
        self._first_rank: str | None = None
        self._counted_at = float("-inf")
        self._tracks: dict[str | None, _Track] = {}
        self._track = _Track()
        self._with_copies = _Track()
        """All logged values for as long as they bear one step number, which may then not be a step at all."""
        self._usual_words: set[str] = set()
        self._unusual: list[tuple[float, int | None]] = []
        """The latest values, while their lines look unlike those before. A closing summary stays here for good."""
        self._has_reached_total = False

    @property
    def count(self) -> int:
        return self._counting_track().count

    def may_read(self, text: str) -> bool:
        return self.reader.needles is None or any(needle in text for needle in self.reader.needles)

    def read(self, line: str, is_real_step: bool = True) -> bool:
        """Returns whether the line held a logged value of the training. It is kept only if `is_real_step`."""
        # Neither a speed nor a time of exactly 0 is a measurement.
        if isinstance(self.reader, RateReader) and "%|" in line and (drawn := _BAR.search(line)):
            self.reader.note_bar(drawn["done"], drawn["total"])
        if not (self.may_read(line) and (value := self.reader.read(line))):
            return False
        bar = _BAR.search(line) if self.reader.is_bar_rate else None
        match = self._step_pattern.search(line) if self._step_pattern else bar or STEP.search(line)
        label, total = (*match.groups(), None)[:2] if match else (None, None)
        step = int(label) if label and label.isdecimal() else None
        if label is None and (rank := _RANK.search(line)):
            # Without a step number, only the rank's label tells a step's copies apart.
            self._first_rank = self._first_rank or rank[1]
            if rank[1] != self._first_rank:
                return False
        if len(self._steps) < 2 and is_real_step:
            self._with_copies.add(value, None)
        if self._is_copy(label) or (len(self._tracks) >= _MOST_BARS and (bar and bar["total"]) not in self._tracks):
            return False
        # Progress bars for evaluation or loading have the training's unit too. The one that runs longest counts.
        track = self._tracks.setdefault(bar["total"] if bar else None, _Track())
        if bar:
            seconds = sum(int(part) * 60**power for power, part in enumerate(reversed(bar["elapsed"].split(":"))))
            track.elapsed_s = max(track.elapsed_s, seconds)
        if track.elapsed_s >= self._track.elapsed_s:
            self._track = track
            self._has_reached_total = label is not None and label == total
        if is_real_step:
            for reading in [(value, step)] if bar else self._unless_a_summary(line, value, step):
                track.add(*reading)
        return track is self._track

    def series(self) -> Series:
        track = self._counting_track()
        values, steps = tuple(value for value, _ in track.recent), tuple(track.steps_so_far())
        steps_before = steps[0] - 1 if track.count > len(values) else 0
        return Series(track.count, values, steps, steps_before, self.reader.time_unit, self._has_reached_total)

    def _counting_track(self) -> _Track:
        is_constant_number = self._ranks == 1 and not self._step_pattern and len(self._steps) == 1
        return self._with_copies if is_constant_number and self._with_copies.count > self._track.count else self._track

    def _unless_a_summary(self, line: str, value: float, step: int | None) -> list[tuple[float, int | None]]:
        """Holds back a value whose line is worded unlike the steps' lines, until it turns out not to be the end."""
        words = set(_WORD.findall(line))
        is_alike = 3 * len(words & self._usual_words) >= 2 * len(words | self._usual_words)
        self._unusual.append((value, step))
        if not is_alike and step is None and self._track.count >= 2 and len(self._unusual) <= _MOST_SUMMARY_LINES:
            return []
        readings, self._unusual, self._usual_words = self._unusual, [], words
        return readings

    def _is_copy(self, step: str | None) -> bool:
        if step is not None:
            # Steps may be numbered anew in each epoch, so where the ranks are counted, so are a step's copies.
            is_copy = step in self._steps and (
                self._ranks == 1 or bool(self._step_pattern) or self._copies < 2 * self._ranks
            )
        elif self._ranks > 1 and not self._step_pattern and isinstance(self.reader, ValueReader):
            is_copy = time.monotonic() - self._counted_at < _SAME_BURST_S and self._copies < 2 * self._ranks
        else:
            return False
        self._copies = self._copies + 1 if is_copy else 0
        if not is_copy:
            self._counted_at = time.monotonic()
            self._steps.extend([step] if step is not None else [])
        return is_copy
