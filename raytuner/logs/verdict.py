"""From what the logs showed and how the processes ended, to a status."""

import os
import re
import signal
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from raytuner.core.documents import log_codec
from raytuner.core.errors import InputError
from raytuner.logs import trouble
from raytuner.logs.averaging import Summary, summarise
from raytuner.logs.follower import Clue, Findings, LogFollower
from raytuner.logs.formats import LogFormat
from raytuner.logs.observation import Observation
from raytuner.logs.trouble import Sign
from raytuner.results.measurement import Outcome, StopReason

NOT_FINITE = "the loss or the gradient norm stays NaN"
_SIGKILL_CODES = (-9, 137)
_READINGS_THAT_SHOW_RECOVERY = 3
_EXHAUSTED = {Sign.GPU_OOM: "gpu", Sign.HOST_OOM: "host", Sign.KILLED: "killed", Sign.MEMORY_WARNING: "gpu"}


def judge_file(path: Path, log_format: LogFormat, exit_code: int | None) -> Outcome:
    """Without an exit code, a log that ends in a traceback counts as a crash."""
    try:
        if not log_format.metric.strip():
            raise InputError("the metric needs a name: its label in the log, or a framework")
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
    return judge({0: findings}, {0: code}, log_format)


def metric_rank(findings: Mapping[int, Findings]) -> int:
    """Rank 0 usually reports, but under a pipeline it may be a rank of the last stage."""
    reporting = (rank for rank, found in findings.items() if found.metric.count or found.health.skipped_steps)
    return min(reporting, default=min(findings))


def has_finished_training(findings: Mapping[int, Findings], exit_codes: Mapping[int, int], planned_steps: int) -> bool:
    """Whether all that is left for the trainer to do is to exit. `planned_steps` is 0 if it was given no number."""
    found = findings[metric_rank(findings)]
    has_done_its_steps = 0 < planned_steps <= found.metric.steps + found.health.skipped_steps
    has_a_rank_left = 0 in exit_codes.values()
    if any(each.has_fresh_traceback for each in findings.values()):
        return False
    return bool(found.metric.count) and (found.says_it_finished or has_done_its_steps or has_a_rank_left)


def judge(
    findings: Mapping[int, Findings],
    exit_codes: Mapping[int, int],
    log_format: LogFormat,
    stopped: StopReason | None = None,
) -> Outcome:
    """`exit_codes` holds the ranks that ended by themselves, in order. The others count as healthy."""
    rank = metric_rank(findings)
    found = findings[rank]
    series = found.metric
    base = Outcome(
        "ok", log=f"workerlog.{rank}", readings=series.count, stopped=stopped, steps=series.steps, settled_readings=0
    )
    if peak_mib := max(each.peak_memory_mib or 0 for each in findings.values()):
        base = replace(base, peak_memory_mib=peak_mib, memory_source="trainer")
    if failure := _failure(base, findings, exit_codes):
        return failure
    # A trial that has not printed a logged value yet may still be dropping its first batches while it adapts.
    is_over = stopped is not None or len(exit_codes) == len(findings)
    for dropper, each in findings.items():
        if each.health.dropped_batch_line and (found.metric.count or is_over):
            cause = f"batches keep being dropped: {each.health.dropped_batch_line}"
            return replace(base, status="oom", exhausted="gpu", cause=cause, log=f"workerlog.{dropper}")
    if found.health.not_finite_line:
        return replace(base, status="error", cause=f"{NOT_FINITE}: {found.health.not_finite_line}")
    last_words = f"; last line: {found.last_line}" if found.last_line else "; it printed nothing"
    if stopped == StopReason.STALL:
        return replace(base, status="timeout", cause=f"no output within max_stall_time{last_words}")
    if (summary := summarise(found.metric, log_format.averaging)) is None:
        if skipped := found.health.skipped_steps:
            cause = f"the optimizer skipped all {skipped} logged steps, so none was measured; lower the loss scale"
            return replace(base, status="no_metric", cause=cause)
        if log_format.is_observed:
            status = "timeout" if stopped == StopReason.TIME_LIMIT else "no_metric"
            return replace(base, status=status, cause=_unobserved(findings) + last_words)
        others = [repr(label) for label in found.speed_labels if label != log_format.metric]
        ending = f", which does have {' and '.join(others)}" * bool(others) + last_words
        if stopped == StopReason.TIME_LIMIT:
            cause = f"no {log_format.metric!r} within the time limit{' in the log' * bool(others)}{ending}"
            return replace(base, status="timeout", cause=cause)
        return replace(base, status="no_metric", cause=f"no finite {log_format.metric!r} in the log{ending}")
    step_time = summarise(found.step_time, replace(log_format.averaging, is_rate=False, is_running_average=None))
    base = replace(base, time_unit=found.metric.time_unit, step_time_s=step_time.value if step_time else None)
    return with_summary(base, summary)


def with_summary(outcome: Outcome, summary: Summary) -> Outcome:
    values = asdict(summary)
    return replace(outcome, metric=values.pop("value"), noise=values.pop("error"), **values)


def _unobserved(findings: Mapping[int, Findings]) -> str:
    labels = [label for found in findings.values() for label in found.speed_labels]
    example = f", such as {labels[0]!r}" if labels else ""
    return (
        "the observer saw no optimizer steps to time. It needs PyTorch, in a Python that heeds PYTHONPATH; otherwise "
        f"set metric_cfg.name to the label of the speed in the log{example}"
    )


def with_observation(
    findings: Mapping[int, Findings], observation: Observation, log_format: LogFormat, global_batch_size: int
) -> dict[int, Findings]:
    """The reporting rank's findings take the observer's word on a NaN loss, and on the metric if that is its own."""
    found, seen = findings[rank := metric_rank(findings)], observation.health()
    health = replace(
        found.health,
        not_finite_line=found.health.not_finite_line or seen.not_finite_line,
        is_hopeless=found.health.is_hopeless or seen.is_hopeless,
    )
    series = found.metric
    if log_format.is_observed:
        series = observation.series(global_batch_size if log_format.averaging.is_rate else None)
    return {**findings, rank: replace(found, health=health, metric=series)}


def refused_path(line: str) -> str | None:
    """The one that a line about a refused write names, as Python, the shell or PyTorch words it."""
    patterns = (
        r"""['"\u2018`]([^'"\u2019]+)['"\u2019](?!.*['"\u2019])""",
        r"File (\S+) cannot",
        r"([^\s:]+): (?:Perm|Read-o)",
    )
    return next((match[1] for pattern in patterns if (match := re.search(pattern, line))), None)


def _refusal(failure: Outcome, line: str) -> Outcome:
    path = refused_path(line)
    if path and os.path.exists(path) and not os.access(path, os.R_OK):  # noqa: PTH110
        return replace(failure, status="error")
    advice = f"add {path} or its folder" if path else "add the folder"
    if path and Path(path).suffix and not os.path.exists(path):  # noqa: PTH110
        advice = f"add the folder of {path}"
    cause = (
        f"isolation refused a write outside the trial's own folders ({line}). Point that output at {{trial_dir}} in "
        f"trial_args, or if trials may really change it, {advice} to the job's `writable`"
    )
    return replace(failure, status="error", cause=cause, stopped=StopReason.REFUSED_WRITE, fault=True)


def _failure(base: Outcome, findings: Mapping[int, Findings], exit_codes: Mapping[int, int]) -> Outcome | None:
    """The crash or the lack of memory that ended the trial, if there was one."""
    failed = {rank: code for rank, code in exit_codes.items() if code != 0}
    crashed = bool(failed) or any(each.launcher_failed for each in findings.values())
    ended_well = not crashed and len(exit_codes) == len(findings)
    culprit, clue = _best_clue(findings, failed, ended_well)
    sign, cause = (clue.sign, clue.line) if clue else (None, "")
    lines_of = {each.sign: each.line for found in findings.values() for each in found.clues}
    if Sign.NETWORK in lines_of and (
        sign is Sign.NETWORK or (sign is Sign.EXCEPTION and trouble.OF_COMMUNICATION.search(cause))
    ):
        sign, cause = Sign.HARDWARE, lines_of[Sign.NETWORK]
    failure = replace(base, cause=cause or None, log=f"workerlog.{culprit}")
    if sign is not None and sign in _EXHAUSTED and (sign >= Sign.HOST_OOM or crashed):
        return replace(failure, status="oom", exhausted=_EXHAUSTED[sign])
    is_hung = base.stopped in (StopReason.TIME_LIMIT, StopReason.STALL)
    has_traceback = findings[culprit].has_fresh_traceback
    died_quietly = sign is Sign.EXCEPTION and has_traceback and (is_hung or (ended_well and not base.readings))
    # After a hardware error the other ranks often wait for ever.
    hung_on_hardware = sign is Sign.HARDWARE and (
        base.stopped == StopReason.STALL or (has_traceback and (is_hung or ended_well))
    )
    if not (crashed or died_quietly or hung_on_hardware):
        return None
    refused = findings[culprit].refused_write
    # A program such as tee goes on after a refusal, and reports it only by its exit code.
    is_only_cause = not cause or trouble.REFUSED_WRITE.search(cause)
    is_reported_late = sign in (None, Sign.ERROR_TEXT) and failed.get(culprit) in (1, 2) and is_only_cause
    if refused and (is_reported_late or (sign is Sign.EXCEPTION and trouble.REFUSED_WRITE.search(cause))):
        return _refusal(failure, cause or refused)
    if failed and (sign is None or (sign is Sign.ECHO and _failed_first_by_itself(findings, failed))):
        culprit = next(iter(failed))
        cause = _describe_exit(failed[culprit], findings[culprit].last_line)
        failure = replace(failure, cause=cause, log=f"workerlog.{culprit}")
    elif trouble.VAGUE_NCCL_ERROR.search(cause):
        last_error = f" Last error: {lines_of[Sign.NCCL_LAST_ERROR]}" if Sign.NCCL_LAST_ERROR in lines_of else ""
        failure = replace(failure, cause=lines_of.get(Sign.NCCL_DETAIL, cause + last_error))
    is_clusters_fault = sign is Sign.HARDWARE or trouble.LOST_PEER.search(cause)
    is_bad_luck = trouble.PORT_TAKEN.search(cause) or (base.readings > 0 and trouble.EXIT_RACE.search(cause))
    return replace(failure, status="error", fault=bool(is_clusters_fault or is_bad_luck))


def _failed_first_by_itself(findings: Mapping[int, Findings], failed: Mapping[int, int]) -> bool:
    """Whether the first rank to fail is the cause of what the others say, and did not merely lose them."""
    rank, code = next(iter(failed.items()))
    lost_a_peer = any(trouble.LOST_PEER.search(clue.line) for clue in findings[rank].clues)
    # NCCL and gloo abort a rank that has lost its peer, so that one signal proves nothing.
    if code < 0:
        return not (lost_a_peer and code == -signal.SIGABRT)
    return not findings[rank].clues


def _best_clue(
    findings: Mapping[int, Findings], failed: Mapping[int, int], ended_well: bool
) -> tuple[int, Clue | None]:
    clues = []
    for rank, found in findings.items():
        for clue in found.clues:
            outlived = max(found.progress - clue.readings_before, 0)
            is_fatal_oom = clue.sign >= Sign.HOST_OOM
            if outlived >= _READINGS_THAT_SHOW_RECOVERY and (ended_well or not is_fatal_oom):
                continue
            if clue.sign is Sign.NCCL_LAST_ERROR or (outlived and clue.sign is Sign.MEMORY_WARNING):
                continue
            # Another rank of a shared log may print a logged value just after the crash.
            clues.append((rank, clue, is_fatal_oom or not outlived))
        if failed.get(rank) in _SIGKILL_CODES:
            line = "killed by SIGKILL, which is how the kernel answers a host that is out of memory"
            clues.append((rank, Clue(Sign.KILLED, line, found.progress), True))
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
