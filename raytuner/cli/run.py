"""`raytuner run`, which also takes the flags of paddle.distributed.launch."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from raytuner.cli.command_job import default_folder, job_file_for
from raytuner.cli.job_flags import cost_basis_from_flags, job_from_flags
from raytuner.core.errors import InputError, logger
from raytuner.node.gpus import installed_uuids
from raytuner.paddle.launch_flags import script_command, translate_paddle_flags
from raytuner.session.flow import run_session
from raytuner.session.options import Options

_FOR_A_COMMAND = ("run_script", "model", "framework", "global_batch_size", "seq_length")


def main(arguments: argparse.Namespace) -> int:
    options = _options(arguments)
    if options.is_left_to_another_task():
        return 0
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        if arguments.job is None:
            arguments.job, arguments.command = job_file_for(arguments, options.out or Path()), []
        job = job_from_flags(arguments)
        if options.like_paddle and job.nodes is None:
            job = job.model_copy(update={"nodes": 1})
        best = run_session(job, options)
    if arguments.json:
        print(json.dumps(best, indent=2))
    return 0 if best else 1


def _options(arguments: argparse.Namespace) -> Options:
    devices, is_paddle = translate_paddle_flags(arguments), bool(arguments.auto_tuner_json)
    if is_paddle:
        arguments.job, arguments.command = arguments.auto_tuner_json, script_command(arguments.script)
    if arguments.job is None and not arguments.command:
        raise InputError(
            "give a job file, or the command that you train with, as in `raytuner run -- torchrun train.py`"
        )
    if arguments.job and (given := [name for name in _FOR_A_COMMAND if getattr(arguments, name)]):
        raise InputError(
            f"--{given[0].replace('_', '-')} is for a command without a job file; edit the job, or use --set"
        )
    out = Path(arguments.out) if arguments.out else None if arguments.job else default_folder(arguments)
    costs = cost_basis_from_flags(arguments)
    options = Options(out, arguments.cpu, arguments.address, devices, is_paddle, arguments.retry_failed, costs)
    if is_paddle and not (options.cpu or options.cluster_address or installed_uuids()):
        logger.warning("no NVIDIA GPU was found, so the trials run on the CPU, as under Paddle's launcher")
        options.cpu = True
    return options
