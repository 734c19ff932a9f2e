"""`raytuner run`, which also takes the flags of paddle.distributed.launch."""

import argparse
from pathlib import Path

from raytuner.cli.job_flags import cost_basis_from_flags, job_from_flags
from raytuner.core.errors import logger
from raytuner.node.gpus import installed_uuids
from raytuner.paddle.launch_flags import script_command, translate_paddle_flags
from raytuner.session.flow import run_session
from raytuner.session.options import Options


def main(arguments: argparse.Namespace) -> int:
    devices = translate_paddle_flags(arguments)
    is_paddle = bool(arguments.auto_tuner_json)
    if is_paddle:
        arguments.job, arguments.command = arguments.auto_tuner_json, script_command(arguments.script)
    job = job_from_flags(arguments)
    if is_paddle and job.nodes is None:
        job = job.model_copy(update={"nodes": 1})
    out, costs = arguments.out and Path(arguments.out), cost_basis_from_flags(arguments)
    options = Options(out, arguments.cpu, arguments.address, devices, is_paddle, arguments.retry_failed, costs)
    if is_paddle and not (options.cpu or options.cluster_address or installed_uuids()):
        logger.warning("no NVIDIA GPU was found, so the trials run on the CPU, as under Paddle's launcher")
        options.cpu = True
    return 0 if options.is_left_to_another_task() or run_session(job, options) else 1
