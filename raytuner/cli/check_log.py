"""`raytuner check-log`."""

import argparse
from pathlib import Path

from raytuner.frameworks.registry import find_framework
from raytuner.logs.formats import LogFormat
from raytuner.logs.verdict import judge_file


def main(arguments: argparse.Namespace) -> int:
    style = find_framework(arguments.framework).log_style if arguments.framework else None
    log_format = LogFormat(arguments.metric or "", arguments.pattern, tuple(arguments.oom_pattern)).in_style(style)
    outcome = judge_file(Path(arguments.file), log_format, arguments.exit_code)
    print(f"status: {outcome.status}")
    if outcome.metric is not None:
        print(f"metric: {outcome.metric}")
    print(f"readings: {outcome.readings}")
    if outcome.peak_memory_mib:
        print(f"peak memory: {outcome.peak_memory_mib:.0f} MiB")
    if outcome.status == "ok" and outcome.is_moving:
        print("warning: the metric is still moving at the end of the log")
    if outcome.exhausted:
        print(f"memory that ran out: {'GPU' if outcome.exhausted == 'gpu' else 'host'}")
    if outcome.fault:
        print("fault: not the layout's, so a trial would be tried again")
    if outcome.cause:
        print(f"cause: {outcome.cause}")
    return 0 if outcome.status == "ok" else 1
