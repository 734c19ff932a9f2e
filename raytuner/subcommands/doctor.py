"""`raytuner doctor`."""

import argparse

from raytuner.session.doctor import examine
from raytuner.session.options import Options
from raytuner.subcommands.job_flags import flag_overrides
from raytuner.wiring.loading import load_job


def main(arguments: argparse.Namespace) -> int:
    overrides = flag_overrides(argparse.Namespace(**vars(arguments), search=None))
    job = load_job(arguments.job or {"model_cfg": {"num_layers": 1}}, overrides)
    return 0 if examine(job, bool(arguments.job), Options(cpu=arguments.cpu, address=arguments.address)) else 1
