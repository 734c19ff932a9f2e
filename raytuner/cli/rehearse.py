"""`raytuner rehearse`."""

import argparse
from pathlib import Path

from raytuner.cli.job_flags import job_from_flags
from raytuner.rehearse.flow import rehearse
from raytuner.session.options import Options


def main(arguments: argparse.Namespace) -> int:
    options = Options(arguments.out and Path(arguments.out), arguments.cpu, arguments.address)
    if options.is_left_to_another_task():
        return 0
    results = rehearse(job_from_flags(arguments), options, arguments.layout, arguments.top)
    return 0 if any(result.status != "unknown" for result in results) else 1
