"""Follows one process's output in constant memory."""

import codecs
import re
from dataclasses import dataclass

from raytuner.logs import trouble
from raytuner.logs.figures import FigureReader, parse_figure
from raytuner.logs.formats import LogFormat, LogStyle
from raytuner.logs.series import Recorder, Series
from raytuner.logs.trouble import Sign

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\n]{0,200}\x07)?")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")
_LONGEST_LINE_CHARS = 16_384
_LONGEST_CAUSE_CHARS = 500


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
    """One line for each kind of sign: the first one since the last reading that came before such a sign."""
    launcher_failed: bool
    has_fresh_traceback: bool
    """A traceback began, and no reading has come since."""
    last_line: str
    peak_memory_mib: float | None = None
    """The most that the trainer reported."""


class LogFollower:
    def __init__(self, log_format: LogFormat, encoding: str = "utf-8", ranks: int = 1) -> None:
        self._format = log_format
        self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        self._style = log_format.style or LogStyle(log_format.metric)
        self._metric = Recorder(log_format.metric_reader(), self._style.step_pattern, ranks)
        self._peak_memory_mib = 0.0
        self._step_time = Recorder(FigureReader(log_format.step_time)) if log_format.step_time else None
        self._recorders = [recorder for recorder in (self._metric, self._step_time) if recorder]
        self._oom_patterns = [re.compile(pattern) for pattern in log_format.oom_patterns]
        self._unfinished = ""
        self._clues: dict[Sign, Clue] = {}
        self._launcher_failed = False
        self._has_fresh_traceback = False
        self._last_line = ""

    @property
    def is_out_of_memory(self) -> bool:
        return Sign.GPU_OOM in self._clues or Sign.HOST_OOM in self._clues

    def feed(self, data: bytes) -> None:
        # Zeros carry no text. A network file system can leave runs of them in a log.
        text = self._unfinished + self._decoder.decode(data).replace("\r", "\n").replace("\0", "")
        end = text.rfind("\n") + 1
        if len(text) - end > _LONGEST_LINE_CHARS:
            # An endless line is cut at a space, which keeps a figure whole.
            end = (text.rfind(" ", len(text) - 200) + 1) or len(text)
        self._unfinished = text[end:]
        self._scan(text[:end])

    def look_at_unfinished_line(self) -> None:
        """A process may print its last words without a line end, and then hang."""
        self._note_trouble(_ESCAPES.sub("", self._unfinished), needles=trouble.NEEDLES)

    def finish(self, line_is_whole: bool = True) -> None:
        """A process that we cut off may be halfway through a figure."""
        if line_is_whole:
            self._scan(self._unfinished)
        else:
            self.look_at_unfinished_line()
        self._unfinished = ""

    def findings(self) -> Findings:
        return Findings(
            self._metric.series(),
            self._step_time.series() if self._step_time else Series(),
            tuple(self._clues.values()),
            self._launcher_failed,
            self._has_fresh_traceback,
            self._last_line,
            self._peak_memory_mib or None,
        )

    def _scan(self, text: str) -> None:
        if "\x1b" in text:
            text = _ESCAPES.sub("", text)
        if last_line := text.rstrip().rpartition("\n")[2]:
            self._last_line = printable(last_line)
        if self._style.memory_pattern:
            for match in re.finditer(self._style.memory_pattern, text):
                used_mib = (parse_figure(match[1] or "") or 0) * self._style.memory_unit_mib
                self._peak_memory_mib = max(self._peak_memory_mib, round(used_mib))
        # Most output holds nothing of interest, and whole blocks can be passed over.
        lowered = text.lower()
        needles = tuple(needle for needle in trouble.NEEDLES if needle in lowered)
        recorders = [
            recorder
            for recorder in self._recorders
            if recorder.reader.needles is None or any(needle in text for needle in recorder.reader.needles)
        ]
        if not (needles or recorders or self._oom_patterns):
            return
        for line in text.split("\n"):
            for recorder in recorders:
                if recorder.read(line) and recorder is self._metric:
                    self._has_fresh_traceback = False
            if needles or self._oom_patterns:
                self._note_trouble(line, needles)

    def _note_trouble(self, line: str, needles: tuple[str, ...]) -> None:
        lowered = line.lower()
        if any(pattern.search(line) for pattern in self._oom_patterns):
            sign: Sign | None = Sign.GPU_OOM
        elif any(needle in lowered for needle in needles):
            sign = trouble.classify(line, self._format.builtin_oom_patterns)
            if sign is Sign.EXCEPTION and not (self._has_fresh_traceback or trouble.starts_with_exception(line)):
                # Only mentioned, as when an optional import fails.
                sign = Sign.ERROR_TEXT
            self._launcher_failed |= trouble.is_launcher_failure(line)
            self._has_fresh_traceback |= "traceback (most recent call last)" in lowered
        else:
            return
        if sign is None:
            return
        earlier = self._clues.get(sign)
        if earlier is None or earlier.readings_before != self._metric.count:
            self._clues[sign] = Clue(sign, printable(line), self._metric.count)
        elif earlier.line.endswith(":") and printable(line) != earlier.line:
            # Paddle puts an error's name on one line and its message on the next.
            self._clues[sign] = Clue(sign, printable(f"{earlier.line} {line}"), self._metric.count)


def printable(line: str) -> str:
    """Short, and safe to show in a terminal."""
    line = _CONTROLS.sub(" ", line[: 2 * _LONGEST_CAUSE_CHARS]).strip()
    return line if len(line) <= _LONGEST_CAUSE_CHARS else line[: _LONGEST_CAUSE_CHARS - 3] + "..."
