"""`raytuner run`."""

import argparse

from raytuner.commands.job_flags import job_from_flags
from raytuner.tuning import tune_job


def main(arguments: argparse.Namespace) -> int:
    best = tune_job(job_from_flags(arguments), arguments.out, cpu=arguments.cpu, address=arguments.address)
    return 0 if best else 1
