"""Follows one process's output in constant memory."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from raytuner.core.secrets import hide_secrets
from raytuner.logs import trouble
from raytuner.logs.completion import ProgressWatch
from raytuner.logs.formats import LogFormat, LogStyle
from raytuner.logs.logged_values import ValueReader, parse_logged_number, speed_labels
from raytuner.logs.series import Recorder, Series
from raytuner.logs.training_health import Health, HealthWatch
from raytuner.logs.trouble import Sign

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\n]{0,200}\x07)?")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")
_LONGEST_LINE_CHARS = 16_384
_LONGEST_CAUSE_CHARS = 500
_CHARS_KEPT, _MOST_LABELS = 8000, 4


@dataclass(frozen=True)
class Clue:
    sign: Sign
    line: str
    readings_before: int


@dataclass(frozen=True)
class Findings:
    metric: Series
    step_time: Series
    clues: tuple[Clue, ...]
    """One line for each kind of sign: the first one since the last logged value that came before such a sign."""
    launcher_failed: bool
    has_fresh_traceback: bool
    """A traceback began, and no logged value has come since."""
    last_line: str
    health: Health
    says_it_finished: bool
    """The log shows that all that is left for the trainer to do is to exit."""
    peak_memory_mib: float | None = None
    """The most that the trainer reported."""
    speed_labels: tuple[str, ...] = ()
    """While the metric has not appeared, the labels near the log's end that sound like a speed."""
    progress: int = 0
    """The logged values so far, or the observer's steps where those give the metric."""
    refused_write: str | None = None
    """The latest line about a write that the fence may have refused."""


class LogFollower:
    def __init__(
        self, log_format: LogFormat, encoding: str = "utf-8", ranks: int = 1, shown_path: Callable[[str], str] = str
    ) -> None:
        """`shown_path` rewrites the paths in a line that is quoted."""
        self._format, self._shown_path = log_format, shown_path
        self._observed_steps = 0
        self._refused_write: str | None = None
        self._follows_last_error = False
        self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        self._style = log_format.style or LogStyle(log_format.metric)
        self._metric = Recorder(log_format.metric_reader(), self._style.step_pattern, ranks)
        self._peak_memory_mib = 0.0
        self._step_time = Recorder(ValueReader(log_format.step_time)) if log_format.step_time else None
        self._recorders = [recorder for recorder in (self._metric, self._step_time) if recorder]
        self._oom_patterns = [re.compile(pattern) for pattern in log_format.oom_patterns]
        self._unfinished = ""
        self._clues: dict[Sign, Clue] = {}
        self._launcher_failed = False
        self._has_fresh_traceback = False
        self._last_line = ""
        self._health = HealthWatch()
        self._progress_watch = ProgressWatch()
        self._is_pinning = False
        self._latest_text = ""

    @property
    def is_out_of_memory(self) -> bool:
        return Sign.GPU_OOM in self._clues or Sign.HOST_OOM in self._clues

    @property
    def has_readings(self) -> bool:
        return self._metric.count > 0

    @property
    def _progress(self) -> int:
        return self._observed_steps if self._format.is_observed else self._metric.count

    def note_observed_steps(self, steps: int) -> None:
        self._observed_steps, self._has_fresh_traceback = steps, False
        self._progress_watch.note_step()

    def feed(self, data: bytes) -> None:
        # Zeros carry no text. A network file system can leave runs of them in a log.
        text = self._unfinished + self._decoder.decode(data).replace("\r", "\n").replace("\0", "")
        end = text.rfind("\n") + 1
        if len(text) - end > _LONGEST_LINE_CHARS:
            # An endless line is cut at a space, which keeps a number whole.
            end = (text.rfind(" ", len(text) - 200) + 1) or len(text)
        self._unfinished = text[end:]
        self._scan(text[:end])

    def look_at_unfinished_line(self) -> None:
        """A process may print its last words without a line end, and then hang."""
        self._note_trouble(_ESCAPES.sub("", self._unfinished), needles=trouble.NEEDLES)

    def finish(self, line_is_whole: bool = True) -> None:
        """A process that we cut off may be halfway through a number."""
        if line_is_whole:
            self._scan(self._unfinished)
        else:
            self.look_at_unfinished_line()
        self._unfinished = ""

    def findings(self) -> Findings:
        metric, health = self._metric.series(), self._health.health()
        nan_line, drop_line = (
            line and self._shown(line) for line in (health.not_finite_line, health.dropped_batch_line)
        )
        return Findings(
            metric,
            self._step_time.series() if self._step_time else Series(),
            tuple(self._clues.values()),
            self._launcher_failed,
            self._has_fresh_traceback,
            self._last_line and self._shown(self._last_line),
            replace(health, not_finite_line=nan_line, dropped_batch_line=drop_line),
            self._progress_watch.says_it_finished(metric.has_reached_total),
            self._peak_memory_mib or None,
            () if metric.count else speed_labels(self._latest_text)[:_MOST_LABELS],
            self._progress,
            self._refused_write,
        )

    def _scan(self, text: str) -> None:
        if "\x1b" in text:
            text = _ESCAPES.sub("", text)
        if last_line := text.rstrip().rpartition("\n")[2]:
            self._last_line = last_line
        self._latest_text = (self._latest_text + text[-_CHARS_KEPT:])[-_CHARS_KEPT:]
        if self._style.memory_pattern:
            for match in re.finditer(self._style.memory_pattern, text):
                used_mib = (parse_logged_number(match[1] or "") or 0) * self._style.memory_unit_mib
                self._peak_memory_mib = max(self._peak_memory_mib, round(used_mib))
        # Most output holds nothing of interest, and whole blocks can be passed over.
        lowered = text.lower()
        needles = tuple(needle for needle in trouble.NEEDLES if needle in lowered)
        recorders = [recorder for recorder in self._recorders if recorder.may_read(text)]
        watches_health = self._health.needs_to_see(lowered)
        if not (
            needles
            or recorders
            or self._oom_patterns
            or watches_health
            or self._has_fresh_traceback
            or self._follows_last_error
        ):
            self._progress_watch.look_at(text)
            return
        for line in text.split("\n"):
            if watches_health:
                self._health.look_at(line)
            is_real_step = self._health.next_reading_is_real
            for recorder in recorders:
                count = recorder.count
                if recorder.read(line, is_real_step) and recorder is self._metric:
                    self._health.note_reading()
                    self._has_fresh_traceback = False
                    if recorder.count > count:
                        self._progress_watch.note_step()
            self._progress_watch.look_at(line)
            if self._follows_last_error and line.strip():
                self._clues[Sign.NCCL_LAST_ERROR] = Clue(Sign.NCCL_LAST_ERROR, self._shown(line), self._progress)
            if line.strip():
                self._follows_last_error = line.rstrip().endswith("Last error:")
            if needles or self._oom_patterns:
                self._note_trouble(line, needles)
            if self._has_fresh_traceback and line.strip():
                self._note_traceback_line(line)

    def _note_traceback_line(self, line: str) -> None:
        """Only the innermost frame of a traceback says whether host memory was being pinned."""
        if 'File "' in line:
            self._is_pinning = False
        self._is_pinning |= bool(trouble.PINS_HOST_MEMORY.search(line))

    def _shown(self, line: str) -> str:
        return printable(hide_secrets(self._shown_path(line[:_LONGEST_LINE_CHARS]), self._format.secrets))

    def _note_trouble(self, line: str, needles: tuple[str, ...]) -> None:
        lowered = line.lower()
        if any(pattern.search(line) for pattern in self._oom_patterns):
            sign: Sign | None = Sign.GPU_OOM
        elif any(needle in lowered for needle in needles):
            sign = trouble.classify(line, self._format.builtin_oom_patterns)
            if sign is Sign.EXCEPTION and not (self._has_fresh_traceback or trouble.EXCEPTION_FIRST.match(line)):
                # Only mentioned, as when an optional import fails.
                sign = Sign.ERROR_TEXT
            if sign is Sign.GPU_OOM and self._is_pinning and self._has_fresh_traceback:
                sign = Sign.HOST_OOM
            if self._format.is_fenced and trouble.REFUSED_WRITE.search(line):
                self._refused_write = self._shown(line)
            self._launcher_failed |= bool(trouble.LAUNCHER_FAILURE.search(line))
            self._has_fresh_traceback |= "traceback (most recent call last)" in lowered
        else:
            return
        if sign is None:
            return
        earlier = self._clues.get(sign)
        # Of a peer's or a launcher's words, those about a lost connection say the most.
        has_lost_peer = trouble.LOST_PEER.search
        says_more = sign is Sign.ECHO and earlier and has_lost_peer(line) and not has_lost_peer(earlier.line)
        if earlier is None or earlier.readings_before != self._progress or says_more:
            self._clues[sign] = Clue(sign, self._shown(line), self._progress)
        elif earlier.line.endswith(":") and self._shown(line) != earlier.line:
            # Paddle puts an error's name on one line and its message on the next.
            self._clues[sign] = Clue(sign, self._shown(f"{earlier.line} {line}"), self._progress)


def printable(line: str) -> str:
    """Short, and safe to show in a terminal."""
    line = _CONTROLS.sub(" ", line[: 2 * _LONGEST_CAUSE_CHARS]).strip()
    return line if len(line) <= _LONGEST_CAUSE_CHARS else line[: _LONGEST_CAUSE_CHARS - 3] + "..."
