"""The one record of a search: JSON lines, only ever appended to. docs/results.md describes the format."""

import contextlib
import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from raytuner.core.errors import InputError, logger
from raytuner.results.measurement import STATUSES, Ending, EndReason, Kind, Measurement
from raytuner.store.entries import Fingerprint, RunEntry, TrialEntry
from raytuner.store.files import write_failure

FORMAT_VERSION = 1


@dataclass
class JournalContent:
    fingerprint: Fingerprint = field(default_factory=dict)
    run: RunEntry | None = None
    """The latest."""
    trials: list[TrialEntry] = field(default_factory=list)
    forgotten: set[int] = field(default_factory=set)
    ending: dict[str, Any] = field(default_factory=dict)
    """Of the latest run, if it came to an end: `reason`, `end_reason` and `best`."""

    def apply(self, entry: dict[str, Any]) -> None:
        kind = entry["type"]
        if kind == "header":
            self.fingerprint = dict(entry["fingerprint"])
        elif kind == "run":
            self.run, self.ending = _RUN.validate_python(entry), {}
            self.forgotten.update(self.run.forgotten)
        elif kind == "trial":
            trial = _TRIAL.validate_python(entry)
            has_metric = trial.outcome.metric is not None and math.isfinite(trial.outcome.metric)
            if trial.outcome.status not in STATUSES or has_metric != (trial.outcome.status == "ok"):
                raise ValueError("the status and the metric disagree")
            # This raises for a damaged layout or role.
            Kind.of_role(trial.layout().role)
            self.trials.append(trial)
        elif kind == "end":
            # The first journals say why they ended only in words.
            reasons = (each for words, each in _ENDINGS_IN_WORDS.items() if str(entry.get("reason")).startswith(words))
            self.ending = {"end_reason": next(reasons, None)} | entry


_ENDINGS_IN_WORDS = {"no untried layout is": EndReason.CONVERGED, "every layout has been": EndReason.EXHAUSTED}
_RUN = TypeAdapter(RunEntry)
_TRIAL = TypeAdapter(TrialEntry)


def read_journal(path: Path) -> JournalContent:
    content = JournalContent()
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    _read_line(content, line, f"{path}, line {number}")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    return content


def _read_line(content: JournalContent, line: bytes, where: str) -> None:
    try:
        entry = json.loads(line)
        is_newer = entry["type"] == "header" and entry["format"] > FORMAT_VERSION
        if not is_newer:
            content.apply(entry)
    except (ValueError, KeyError, TypeError, RecursionError):
        logger.warning("%s: cut short or damaged, and passed over", where)
        return
    if is_newer:
        raise InputError(f"{where}: format {entry['format']} is from a newer raytuner; upgrade, or use another --out")


def _drop_torn_line(path: Path) -> None:
    """A crash or a full disk can leave half a line, which holds no result."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        last = data.rpartition(b"\n")[2]
        try:
            json.loads(last or b"{}")
        except (ValueError, RecursionError):
            logger.warning("%s: the last line was cut short, and is dropped", path)
            os.truncate(path, len(data) - len(last))


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_file():
            _drop_torn_line(path)
        self.found = read_journal(path) if path.exists() else JournalContent()
        """What the file held when it was opened. From then on, the search's history has the results."""

    def start(self, fingerprint: Fingerprint) -> None:
        self._append({"type": "header", "format": FORMAT_VERSION, "fingerprint": fingerprint})

    def begin_run(self, run: RunEntry) -> None:
        self._append({"type": "run", **asdict(run)})

    def add(self, measurement: Measurement) -> None:
        self._append({"type": "trial", **asdict(TrialEntry.of(measurement))})

    def end_run(
        self, ending: Ending, best: dict[str, Any] | None, explanation: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Returns the entry."""
        entry = {"type": "end", "reason": ending.message, "end_reason": ending.reason, "best": best}
        self._append(entry := entry | {"explanation": explanation})
        return entry

    def _append(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry, allow_nan=False).encode() + b"\n"
        try:
            with self.path.open("a+b") as file:
                # A last line without its line end must not swallow this one.
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    line = b"\n" + line
                file.write(line)
                file.flush()
                with contextlib.suppress(OSError):
                    os.fsync(file.fileno())
        except OSError as error:
            raise write_failure(self.path, error) from None
