"""Finds a labelled value in a log line."""

import math
import re
import time
from collections import deque
from functools import lru_cache

from raytuner.results.metric import SECONDS_PER_UNIT

# A plain space is no thousands mark, as it also stands between the columns of a table.
_THOUSANDS_MARK = re.compile("[,_'\u2019\u00a0\u2009\u202f]")
_GROUPED = rf"\d{{1,3}}(?:{_THOUSANDS_MARK.pattern}\d{{3}}(?!\d))+"
_DECIMAL_COMMA = r"(?P<decimals>,\d{1,2}(?![.,]?\d))"
_PLAIN = rf"(?:{_GROUPED}|\d{{1,30}})(?:\.\d{{1,30}}|{_DECIMAL_COMMA})?|\.\d{{1,30}}"
# After a space, a letter may be the next label, as in `k=4`, or stand for bytes, so fewer letters count there.
_SCALE = r"[kKMGBT](?![A-Za-z])| [kKM](?![\w.-]|\s*[:=]|\s+\d)"
_NUMBER = rf"(?P<number>[-+]?(?:{_PLAIN})(?:[eE][-+]?\d{{1,3}})?)(?P<scale>{_SCALE})?"
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}

# After the label: a closing bracket or a unit in brackets, a closing quote, then the separator.
_LABEL_END = r"""(?:[)\]]|\s?\([^()]{0,30}\)|\s?\[[^\[\]]{0,30}\])?\\?["']?"""
_SEPARATOR = re.compile(_LABEL_END + r"\s{0,40}(?::+|=+>?|->|[\uff1a\u2248~]|\.{3,80})\s{0,40}")
_CELL_START = re.compile(r"[|\u2502]\s*$")
_CELL_END = re.compile(r"\s{0,80}[|\u2502]\s{0,80}(?=\S{1,40}\s*[|\u2502]\s*$)")
_VALUE = re.compile(
    r"""\\?["']?(?:(?:np\.\w+|tensor|Array)\()?(?:~|\[(?=[^\s,]{1,40}\]))?""" + _NUMBER + r"(?![\d:]|\.\d)", re.ASCII
)
_BARE_VALUE_AFTER = re.compile(rf"[)\]]?\s{{1,40}}{_NUMBER}(?![\d:/]|\.\d)", re.ASCII)
_OWN_UNIT = re.compile(r"\s?(?:%|\w+/\w|m?s\b|[A-Za-z]+\s*(?:$|[|,;)]))")
_ENDS_IN_A_LABEL = re.compile(r"[A-Za-z_][:=]?\s*$")
_TIME_UNIT = re.compile(r"\s?(us|\u00b5s|ms|secs?|seconds|s|min|m(?=\d))(?![A-Za-z/])(?:(?<=[mn])([\d.]+\d|\d)s)?")
_TIME_UNIT_OF_LABEL = re.compile(r"\s?[(\[](us|\u00b5s|ms|secs?|seconds|s|min)[)\]]()")
_VALUE_BEFORE = re.compile(rf"(?<![\w.])(?<!\d[,/]){_NUMBER}\s{{0,3}}$", re.ASCII)
_QUALIFIER_BEFORE = re.compile(r"(?:(?<![\w.%/)])[A-Za-z]+ |\w[/.])$")
_NOT_TRAINING = re.compile(
    r"(?<![\w/.-])(?:val|valid(?:at\w+)?|eval(?:uat\w+)?|test(?:ing)?)\b(?![.-]\w|[ /](?:loss|acc|ppl)|\W{1,3}\d+\.\d)",
    re.IGNORECASE,
)
_OTHER_BAR = re.compile(
    r"\b(?:(?:down)?load(?:ing)?|map|fetch|writing|saving|predict|sanity|tokeniz|filter|generating|extract|resolving"
    r"|packing|applying|compil|processing)[^|]{0,80}\d%\|",
    re.IGNORECASE,
)
_SPEED_LABEL = re.compile(
    r"(?<![A-Za-z_/])(?!eval|val|test)(?:[a-z_]{0,30}(?:tok|sample|step|it|img|image|seq|batch)[a-z_]{0,10}"
    r"(?:/|_?per_?)s(?:ec(?:ond)?)?(?:(?:/|_per_)[a-z]{1,10})?|[a-z_]{0,20}throughput|tps|ips|(?:step|iter)_time[a-z_]{0,4})"
    r"(?![\w/])",
    re.IGNORECASE,
)
_SHORTEST_CLOCKED_S = 0.2
"""Lines arrive some milliseconds late, so their times tell little over less than this."""
_POINTS_KEPT = 10
"""A rate looks back no further than this, so that the warm-up drops out of it however coarse the seconds are."""


def parse_logged_number(text: str) -> float | None:
    match = re.fullmatch(_NUMBER, text.strip(), re.ASCII)
    return _to_float(match) if match else None


# A rank that never prints the metric is asked at every poll, mostly about the same text.
@lru_cache(maxsize=64)
def speed_labels(text: str) -> tuple[str, ...]:
    """The labels in the text that sound like a training's speed, and have a number."""
    found = dict.fromkeys(_SPEED_LABEL.findall(text))
    return tuple(label for label in found if any(map(ValueReader(label).read, text.split("\n"))))


def _to_float(match: re.Match[str]) -> float | None:
    number = ".".join(match["number"].rsplit(",", 1)) if match["decimals"] else match["number"]
    value = float(_THOUSANDS_MARK.sub("", number)) * _SCALES.get((match["scale"] or "").strip(), 1.0)
    return value if math.isfinite(value) else None


def _reciprocal_label(label: str) -> str | None:
    """tqdm turns `it/s` round when a step takes over a second, and does so for any unit."""
    if unit := re.fullmatch(r"(\w+)/s|s/(\w+)", label):
        return f"s/{unit[1]}" if unit[1] else f"{unit[2]}/s"
    return None


class ValueReader:
    """Reads at most one value from a line: `tps: 12,345`, `'tps': '1.2e+04'`, `tps=1.35K`, `3.2 step/s`."""

    def __init__(self, label: str, pattern: str | None = None, time_unit: str | None = None) -> None:
        self.time_unit = time_unit
        label = label.strip().rstrip(":= ") or label
        self._pattern = re.compile(pattern) if pattern else None
        self._is_unit = "/" in label
        self._reciprocal = _reciprocal_label(label)
        self.is_bar_rate = self._reciprocal is not None
        self._always_reciprocal = label in ("it/s", "s/it")
        expression = re.escape(label)
        self.needles: tuple[str, ...] | None = (label, self._reciprocal or label)
        """Text of which a line with a value holds at least one; None if any line may have one."""
        if pattern or _is_regex(label):
            self.needles = None
            expression += f"|{label}" if not pattern else ""
        self._label = _whole_label(expression)
        self._reciprocal_label = _whole_label(re.escape(self._reciprocal)) if self._reciprocal else None

    def read(self, line: str) -> float | None:
        if self._pattern:
            match = self._pattern.search(line)
            return parse_logged_number(match[1] or "") if match else None
        value = self._read_labelled(line, self._label)
        if value is None and self._reciprocal_label and (self._always_reciprocal or "%|" in line):
            inverse = self._read_labelled(line, self._reciprocal_label)
            value = 1 / inverse if inverse else None
        return None if value is None or ("%|" in line and _OTHER_BAR.search(line)) else value

    def _read_labelled(self, line: str, label: re.Pattern[str]) -> float | None:
        found: list[tuple[int, int, int, re.Match[str] | None]] = []
        for match in label.finditer(line):
            start, end = match.span()
            before = line[max(0, start - 60) : start]
            # A digit may touch a unit (2.50it/s), but `fp8tps` is another word.
            preceding = _VALUE_BEFORE.search(before)
            if before[-1:].isdigit() and not preceding:
                continue
            if separator := _SEPARATOR.match(line, end) or (_CELL_START.search(before) and _CELL_END.match(line, end)):
                # `ips: nan` is no logged value, and neither is a number beside it.
                found.append(
                    (1 if _QUALIFIER_BEFORE.search(before) else 0, start, end, _VALUE.match(line, separator.end()))
                )
                continue
            following = _BARE_VALUE_AFTER.match(line, end)
            if following and preceding and self._is_unit:
                # `loss 2.5 tokens/s 1200`, but `52000 tokens/s 35.2% MFU`.
                is_taken = _ENDS_IN_A_LABEL.search(before, 0, preceding.start())
                following = following if is_taken and not _OWN_UNIT.match(line, following.end()) else None
            if following or (preceding and not re.match(r"\s+[-+]?(nan|inf)\b", line[end : end + 50], re.IGNORECASE)):
                found.append((2, start, end, following or preceding))
        if not found:
            return None
        _, start, end, number = min(found)
        if number is None or _NOT_TRAINING.search(line, max(0, start - 300), start):
            return None
        value = _to_float(number)
        unit = _TIME_UNIT.match(line, number.end()) if number.string is line else None
        unit = unit or _TIME_UNIT_OF_LABEL.match(line, end)
        return self._in_one_time_unit(value, unit) if unit and value is not None else value

    def _in_one_time_unit(self, value: float, unit: re.Match[str]) -> float:
        name = {"\u00b5s": "us", "m": "min"}.get(unit[1], "s" if unit[1].startswith("sec") else unit[1])
        self.time_unit = self.time_unit or name
        seconds = value * SECONDS_PER_UNIT[name] + (parse_logged_number(unit[2] or "0") or 0)
        return value if name == self.time_unit and not unit[2] else seconds / SECONDS_PER_UNIT[self.time_unit]


class RateReader:
    """Reads the rate between lines that hold a running count and the seconds so far.

    With `has_clock`, lines without the seconds are timed as they arrive. The Trainer prints none before release 4.52.
    """

    def __init__(
        self, count_label: str, seconds_label: str, counts_lines: bool = False, has_clock: bool = False
    ) -> None:
        self.needles: tuple[str, ...] | None = (count_label, "%|")
        self._may_use_clock, self._uses_clock = has_clock, False
        self._count, self._seconds = ValueReader(count_label), ValueReader(seconds_label)
        self.is_bar_rate = False
        self.time_unit: str | None = None
        self._counts_lines = counts_lines
        self._earlier: deque[tuple[float, float, int]] = deque(maxlen=_POINTS_KEPT)
        """The count, the seconds and the step of each line."""
        self._lines_spanned = 1
        """It never shrinks, as spans that end at the first slow step would count that step several times."""
        self._bar_total: str | None = None
        self._bar_step = 0

    def note_bar(self, done: str, total: str) -> None:
        """A line may come only every few steps, which the training's progress bar then numbers."""
        # The training's bar is the last one to be drawn before the first line. Later ones are those of evaluations.
        self._bar_total = self._bar_total if self._earlier else total
        if total == self._bar_total and done.isdecimal():
            self._bar_step = int(done)

    def read(self, line: str) -> float | None:
        count, seconds = self._count.read(line), self._seconds.read(line)
        if count is not None and not self._earlier:
            self._uses_clock = self._may_use_clock and seconds is None and "loss" in line
        if self._uses_clock:
            seconds = time.monotonic()
        if count is None or not seconds or seconds < 0:
            return None
        step = max(self._bar_step, self._earlier[-1][2] + 1 if self._earlier else 0)
        if self._earlier and count == self._earlier[-1][0]:
            # This is the closing summary, or the same step from another process, unless the step read no new tokens.
            has_moved = not self._uses_clock and seconds > self._earlier[-1][1] and "learning_rate" in line
            if not (self._counts_lines and has_moved):
                return None
        if self._earlier and (count < self._earlier[-1][0] or seconds < self._earlier[-1][1]):
            self._earlier.clear()
        # The seconds may have only four digits. Over a hundred units of the last one, that costs at most 1%.
        enough_s = _SHORTEST_CLOCKED_S if self._uses_clock else 10 ** (math.floor(math.log10(seconds)) - 1)
        rate = None
        for lines, (count_then, seconds_then, step_then) in enumerate(reversed(self._earlier), 1):
            if (span_s := seconds - seconds_then) > 0:
                rate = (step - step_then if self._counts_lines else count - count_then) / span_s
            if span_s >= enough_s and lines >= self._lines_spanned:
                self._lines_spanned = lines
                break
        self._earlier.append((count, seconds, step))
        return rate


def _is_regex(label: str) -> bool:
    """Paddle takes the label as a regular expression. We do too where it is plainly meant as one."""
    try:
        return bool(re.search(r"\\|\.[*+]|\|", label)) and bool(_whole_label(label))
    except re.error:
        return False


def _whole_label(expression: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z_])(?<![A-Za-z]-)(?:{expression})(?![A-Za-z_/]|(?<=\w)\d|-[A-Za-z])")
