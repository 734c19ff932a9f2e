"""`raytuner run`, which also takes the flags of paddle.distributed.launch."""

import argparse
import logging
import sys
from pathlib import Path

from raytuner.cli import IDLE_PADDLE_FLAGS
from raytuner.commands.job_flags import job_from_flags, whole_flag
from raytuner.errors import InputError
from raytuner.launch.gpus import installed_uuids
from raytuner.tuning.flow import run_tuning
from raytuner.tuning.options import Options

logger = logging.getLogger("raytuner")

_ETCD_HELP = """--master etcd://... is not needed, as Ray coordinates the nodes. Instead:
  on the first node:    ray start --head
  on each other node:   ray start --address FIRST_NODE:6379
  then, once only:      the same command with --address FIRST_NODE:6379 in place of --master
docs/clusters.md has the details, and Ray's access token."""


def main(arguments: argparse.Namespace) -> int:
    devices = _translate_paddle_flags(arguments)
    is_paddle = bool(arguments.auto_tuner_json)
    if is_paddle:
        arguments.job, arguments.command = arguments.auto_tuner_json, _script_command(arguments.script)
    job = job_from_flags(arguments)
    if is_paddle and job.nodes is None:
        job = job.model_copy(update={"nodes": 1})
    options = Options(
        arguments.out and Path(arguments.out),
        arguments.cpu,
        arguments.address,
        devices,
        is_paddle,
        arguments.retry_failed,
    )
    if is_paddle and not (options.cpu or options.cluster_address or installed_uuids()):
        logger.warning("no NVIDIA GPU was found, so the trials run on the CPU, as under Paddle's launcher")
        options.cpu = True
    return 0 if run_tuning(job, options) else 1


def _script_command(words: list[str]) -> list[str]:
    if words[:1] == ["--"]:
        words = words[1:]
    if not (words and words[0].endswith(".py")):
        return words
    if not Path(words[0]).exists():
        raise InputError(f"the training script {words[0]} does not exist")
    return [sys.executable, "-u", *words]


def _translate_paddle_flags(arguments: argparse.Namespace) -> list[str] | None:
    """Sets our own flags from Paddle's, and returns the devices."""
    if (arguments.master or "").startswith("etcd://"):
        raise InputError(_ETCD_HELP)
    for flag in (flag for flag in ("master", *IDLE_PADDLE_FLAGS) if getattr(arguments, flag)):
        logger.warning("--%s has no effect here, as Ray places and starts the processes", flag)
    if arguments.nnodes and not arguments.nodes:
        arguments.nodes = str(whole_flag("--nnodes", arguments.nnodes.partition(":")[0]))
    if arguments.nproc_per_node and not arguments.gpus_per_node and not arguments.devices:
        arguments.gpus_per_node = str(whole_flag("--nproc_per_node", arguments.nproc_per_node))
    if not arguments.devices:
        return None
    devices = [device.strip() for device in arguments.devices.split(",") if device.strip()]
    if not devices or len(set(devices)) < len(devices):
        raise InputError(f"--devices {arguments.devices}: list each GPU once, as in 0,1,2,3")
    if arguments.nproc_per_node not in (None, str(len(devices))):
        logger.warning("--devices lists %d GPUs, which overrides --nproc_per_node", len(devices))
    arguments.gpus_per_node = arguments.gpus_per_node or str(len(devices))
    return devices
