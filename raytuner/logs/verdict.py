"""From what the logs showed and how the processes ended, to a status."""

import re
import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from raytuner.core.errors import InputError
from raytuner.core.measurement import Outcome
from raytuner.job.text import log_codec
from raytuner.logs import trouble
from raytuner.logs.averaging import average, relative_noise
from raytuner.logs.follower import Clue, Findings, LogFollower
from raytuner.logs.formats import LogFormat
from raytuner.logs.trouble import Sign

_SIGKILL_CODES = (-9, 137)
_READINGS_THAT_SHOW_RECOVERY = 3
_EXHAUSTED = {Sign.GPU_OOM: "gpu", Sign.HOST_OOM: "host", Sign.KILLED: "killed", Sign.MEMORY_WARNING: "gpu"}


def judge_file(path: Path, log_format: LogFormat, exit_code: int | None) -> Outcome:
    """Without an exit code, a log that ends in a traceback counts as a crash."""
    try:
        if not log_format.metric.strip():
            raise InputError("the metric needs a name: the label of the figure in the log, or a framework")
        if log_format.metric_pattern and not re.compile(log_format.metric_pattern).groups:
            raise InputError("the metric pattern needs a (group) round the number")
        with path.open("rb") as file:
            block = file.read(1 << 16)
            follower = LogFollower(log_format, log_codec(block))
            while block:
                follower.feed(block)
                block = file.read(1 << 16)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except re.error as error:
        raise InputError(f"{error.pattern!r} is not a valid regular expression: {error}") from None
    follower.finish()
    findings = follower.findings()
    code = int(findings.has_fresh_traceback) if exit_code is None else exit_code
    return judge({0: findings}, {0: code}, log_format.metric)


def metric_rank(findings: Mapping[int, Findings]) -> int:
    """Rank 0 usually reports, but under a pipeline it may be a rank of the last stage."""
    return min((rank for rank, found in findings.items() if found.metric.count), default=min(findings))


def judge(
    findings: Mapping[int, Findings],
    exit_codes: Mapping[int, int],
    metric_name: str,
    stopped: str | None = None,
) -> Outcome:
    """`exit_codes` holds the ranks that ended by themselves, in order. The others count as healthy."""
    rank = metric_rank(findings)
    found = findings[rank]
    base = Outcome("ok", log=f"workerlog.{rank}", readings=found.metric.count, stopped=stopped)
    if peak_mib := max(each.peak_memory_mib or 0 for each in findings.values()):
        base = replace(base, peak_memory_mib=peak_mib, memory_source="trainer")
    failed = {rank: code for rank, code in exit_codes.items() if code != 0}
    crashed = bool(failed) or any(each.launcher_failed for each in findings.values())
    ended_well = not crashed and len(exit_codes) == len(findings)
    culprit, clue = _best_clue(findings, failed, ended_well)
    failure = replace(base, cause=clue.line if clue else None, log=f"workerlog.{culprit}")
    sign = clue.sign if clue else None
    if sign is not None and sign in _EXHAUSTED and (sign >= Sign.HOST_OOM or crashed):
        return replace(failure, status="oom", exhausted=_EXHAUSTED[sign])
    died_quietly = sign is Sign.EXCEPTION and (
        (stopped in ("time_limit", "stall") and findings[culprit].has_fresh_traceback)
        or (ended_well and not found.metric.count and findings[culprit].has_fresh_traceback)
    )
    if crashed or died_quietly:
        if failed and (sign is None or (sign is Sign.ECHO and failed[next(iter(failed))] < 0)):
            culprit = next(iter(failed))
            cause = _describe_exit(failed[culprit], findings[culprit].last_line)
            failure = replace(failure, cause=cause, log=f"workerlog.{culprit}")
        cause = failure.cause or ""
        is_bad_luck = trouble.is_port_clash(cause) or (base.readings > 0 and trouble.is_exit_race(cause))
        return replace(failure, status="error", fault=is_bad_luck)
    last_words = f"; last line: {found.last_line}" if found.last_line else "; it printed nothing"
    if stopped == "stall":
        return replace(base, status="timeout", cause=f"no output within max_stall_time{last_words}")
    # Neither a speed nor a time of exactly 0 is a measurement.
    if not average(found.metric.count, found.metric.recent):
        if stopped == "time_limit":
            return replace(base, status="timeout", cause=f"no {metric_name!r} within the time limit{last_words}")
        return replace(base, status="no_metric", cause=f"no finite {metric_name!r} in the log{last_words}")
    return replace(
        base,
        metric=average(found.metric.count, found.metric.recent),
        noise=relative_noise(found.metric.count, found.metric.recent),
        time_unit=found.metric.time_unit,
        step_time_s=average(found.step_time.count, found.step_time.recent),
    )


def _best_clue(
    findings: Mapping[int, Findings], failed: Mapping[int, int], ended_well: bool
) -> tuple[int, Clue | None]:
    clues = []
    for rank, found in findings.items():
        for clue in found.clues:
            outlived = max(found.metric.count - clue.readings_before, 0)
            is_fatal_oom = clue.sign >= Sign.HOST_OOM
            if outlived >= _READINGS_THAT_SHOW_RECOVERY and (ended_well or not is_fatal_oom):
                continue
            if outlived and clue.sign is Sign.MEMORY_WARNING:
                continue
            # Another rank of a shared log may print a reading just after the crash.
            clues.append((rank, clue, is_fatal_oom or not outlived))
        if failed.get(rank) in _SIGKILL_CODES:
            line = "killed by SIGKILL, which is how the kernel answers a host that is out of memory"
            clues.append((rank, Clue(Sign.KILLED, line, found.metric.count), True))
    order = [*failed, *findings]

    def weight(entry: tuple[int, Clue, bool]) -> tuple[bool, Sign, int]:
        rank, clue, is_fresh = entry
        return is_fresh and clue.sign is not Sign.ECHO, clue.sign, -order.index(rank)

    return max(clues, key=weight)[:2] if clues else (order[0], None)


def _describe_exit(code: int, last_line: str) -> str:
    try:
        ending = f"killed by {signal.Signals(-code).name}"
    except ValueError:
        ending = f"exit code {code}"
    return f"{last_line} ({ending})" if last_line else f"{ending}, with no output"
