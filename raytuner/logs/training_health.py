"""Whether the steps in a log really train. They may be skipped, have a NaN loss, or drop their batches."""

import re
from dataclasses import dataclass, replace

from raytuner.logs.series import STEP

# Apart, and each with a plain word first, these are searched many times faster than as one pattern.
_NEEDLES = [re.compile(pattern) for pattern in (r"nan\b", r"inf\b", "skip", "dropp", "out of memory")]
_SIGNS_OF_A_LASTING_PROBLEM = 3
_NAN_LOSSES_TO_GIVE_UP, _NAN_NORMS_TO_GIVE_UP = 10, 30
"""Under fp16 the gradients overflow until the loss scale has come down, which can take 17 steps and more."""

_AFTER_LABEL = r"""(?: ?\([^()]{0,20}\))?\\?["']?\s{0,20}[:=|]?\s{0,20}\\?["']?(?:tensor\()?"""
_NUMBER = _AFTER_LABEL + r"""(?P<value>[-+]?(?:nan|inf)\b|[-+.]?\d)"""
_NOT_OF_A_STEP = r"(?<![\w-])(?<!val )(?<!eval )(?<!test )(?<!best )(?<!val/)(?<!eval/)(?<!validation )(?<!max )"
_MAIN_LOSS = (
    r"(?:(?:train(?:ing)?|lm|total|reduced_train|global_avg|av[gr]|mean|ce|cross_?entropy)_?)?"
    r"loss(?:_step|/train(?:/total)?)?"
)
_LOSS = re.compile(_NOT_OF_A_STEP + _MAIN_LOSS + _NUMBER, re.IGNORECASE)
_NORM = re.compile(_NOT_OF_A_STEP + r"(?:g|grad(?:ient)?[ _-]?)norm" + _NUMBER, re.IGNORECASE)
_SKIPPED_COUNT = re.compile(r"skipped[ _](?:iterations|steps)\W{1,10}(\d{1,12})", re.IGNORECASE)
_SKIP_NOTICE = re.compile(
    r"(?:overflow|found[ _]inf|\b(?:nan|inf)\b).{0,80}\bskip|\bskip\w* (?:the |this )?(?:optimizer )?(?:step|update)\b",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(r"out.of.memory|\bOOM\b", re.IGNORECASE)
_BATCH_DROPPED = re.compile(r"\b(?:skip|dropp)\w* (?:the |this |a )?(?:micro.?)?(?:batch|step|sample)", re.IGNORECASE)


@dataclass(frozen=True)
class Health:
    """The lines here are those that show a problem which has lasted up to the end of the log."""

    skipped_steps: int = 0
    not_finite_line: str | None = None
    dropped_batch_line: str | None = None
    is_hopeless: bool = False
    """The loss or the gradient norm has not been finite for so long that the trial may be ended."""


def not_finite_health(losses: int, norms: int, line: str) -> Health:
    """After so many steps in a row whose loss, or whose gradient norm, was not finite."""
    return Health(
        not_finite_line=line if max(losses, norms) >= _SIGNS_OF_A_LASTING_PROBLEM else None,
        is_hopeless=losses >= _NAN_LOSSES_TO_GIVE_UP or norms >= _NAN_NORMS_TO_GIVE_UP,
    )


class _Streak:
    """Counts the steps in a row in which one value was not finite."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self.length, self.line = 0, ""
        self._pattern, self._step = pattern, ""

    def is_broken_in(self, line: str) -> bool:
        if not (match := self._pattern.search(line)):
            return False
        if match["value"][-1].isdigit():
            self.length = 0
            return False
        step = found[1] if (found := STEP.search(line)) else ""
        # Several ranks may print the same step.
        self.length += not (step and step == self._step and self.length)
        self.line, self._step = line, step
        return True


class HealthWatch:
    def __init__(self) -> None:
        self._loss, self._norm = _Streak(_LOSS), _Streak(_NORM)
        self._skipped_steps = self._skipped_in_log = 0
        self._skips_next_reading = False
        self._readings = 0
        self._drops: list[int] = []
        """For the latest dropped batches, how many logged values had come before each."""
        self._drop_line = self._memory_line = ""

    def needs_to_see(self, lowered_text: str) -> bool:
        """A healthy stretch of a log needs no closer look."""
        is_alert = bool(self._loss.length or self._norm.length or self._skips_next_reading or self._memory_line)
        return is_alert or any(needle.search(lowered_text) for needle in _NEEDLES)

    def look_at(self, line: str) -> None:
        if not line.strip():
            return
        is_not_finite = [streak.is_broken_in(line) for streak in (self._loss, self._norm)]
        # The notice that a batch is dropped may have a line of its own, right after the reason.
        reason, self._memory_line = self._memory_line, line if _OUT_OF_MEMORY.search(line) else ""
        if _BATCH_DROPPED.search(line) and (reason or self._memory_line):
            self._drops = [*self._drops[-_SIGNS_OF_A_LASTING_PROBLEM:], self._readings]
            self._drop_line, self._memory_line = self._memory_line or reason, ""
        elif count := _SKIPPED_COUNT.search(line):
            # Megatron counts the skipped steps since its last line. Others print a total, which then stands still.
            earlier, self._skipped_in_log = self._skipped_in_log, int(count[1])
            is_total = "number of skipped" not in line
            self._skips_next_reading |= self._skipped_in_log > (earlier if is_total else 0)
        elif _SKIP_NOTICE.search(line):
            self._skips_next_reading = True
        self._skips_next_reading |= any(is_not_finite)

    @property
    def next_reading_is_real(self) -> bool:
        return not self._skips_next_reading

    def note_reading(self) -> None:
        self._readings += 1
        self._skipped_steps += self._skips_next_reading
        self._skips_next_reading = False

    def health(self) -> Health:
        # Drops count if they went on among the logged values, and have not stopped for longer than they lasted.
        first, last = (self._drops[0], self._drops[-1]) if self._drops else (0, 0)
        keeps_dropping = len(self._drops) >= _SIGNS_OF_A_LASTING_PROBLEM and 0 < last - first >= self._readings - last
        line = (self._loss if self._loss.length >= _SIGNS_OF_A_LASTING_PROBLEM else self._norm).line
        return replace(
            not_finite_health(self._loss.length, self._norm.length, line),
            skipped_steps=self._skipped_steps,
            dropped_batch_line=self._drop_line if keeps_dropping or (self._drops and not self._readings) else None,
        )
