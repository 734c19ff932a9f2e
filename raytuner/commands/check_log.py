"""`raytuner check-log`."""

import argparse
from pathlib import Path

from raytuner.launch.logs import LogFormat
from raytuner.launch.verdict import judge_file


def main(arguments: argparse.Namespace) -> int:
    log_format = LogFormat(arguments.metric, arguments.pattern, tuple(arguments.oom_pattern))
    outcome = judge_file(Path(arguments.file), log_format, arguments.exit_code)
    print(f"status: {outcome.status}")
    if outcome.metric is not None:
        print(f"metric: {outcome.metric}")
    print(f"readings: {outcome.readings}")
    if outcome.cause:
        print(f"cause: {outcome.cause}")
    return 0 if outcome.status == "ok" else 1
