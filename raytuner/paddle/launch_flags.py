"""The flags of `paddle.distributed.launch`, which `raytuner run` takes in its place."""

import argparse
import sys
from pathlib import Path

from raytuner.core.errors import InputError, logger
from raytuner.core.values import whole_flag

_IGNORED_FLAGS = (
    *("rank", "job_id", "run_mode", "log_level", "log_overwrite", "enable_gpu_log", "host", "ips", "start_port"),
    *("sort_ip", "legacy", "max_restart", "elastic_level", "elastic_timeout"),
)
_ETCD_HELP = """--master etcd://... is not needed, as Ray coordinates the nodes. Instead:
  on the first node:    ray start --head
  on each other node:   ray start --address FIRST_NODE:6379
  then, once only:      the same command with --address FIRST_NODE:6379 in place of --master
docs/clusters.md has the details, and Ray's access token."""


def add_paddle_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("in place of paddle.distributed.launch")
    group.add_argument("--auto_tuner_json", metavar="JOB", help="the job; then give the script and its arguments last")
    group.add_argument("--devices", "--gpus", metavar="LIST", help="the GPUs of this machine to use, such as 4,5,6,7")
    group.add_argument("--nnodes", metavar="N", help="the same as --nodes; of a range a:b, a")
    group.add_argument("--nproc_per_node", metavar="G", help="the same as --gpus-per-node")
    group.add_argument("--log_dir", metavar="DIR", help="accepted; as in Paddle, trial logs go beside the job file")
    group.add_argument("--master", help="not needed: Ray coordinates the nodes")
    for flag in _IGNORED_FLAGS:
        group.add_argument(f"--{flag}", help=argparse.SUPPRESS)


def script_command(words: list[str]) -> list[str]:
    if words[:1] == ["--"]:
        words = words[1:]
    if not (words and words[0].endswith(".py")):
        return words
    if not Path(words[0]).exists():
        raise InputError(f"the training script {words[0]} does not exist")
    return [sys.executable, "-u", *words]


def translate_paddle_flags(arguments: argparse.Namespace) -> list[str] | None:
    """Sets our own flags from Paddle's, and returns the devices."""
    if (arguments.master or "").startswith("etcd://"):
        raise InputError(_ETCD_HELP)
    for flag in (flag for flag in ("master", *_IGNORED_FLAGS) if getattr(arguments, flag)):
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


def under_paddles_launcher(words: list[str], nodes: int, gpus_per_node: int) -> list[str]:
    meeting = [f"--nnodes={nodes}", "--master={master_addr}:{master_port}", "--rank={node_rank}"] * (nodes > 1)
    python, script = (words[0], words[1:]) if Path(words[0]).name.startswith("python") else ("python", words)
    script = script[script[:1] == ["-u"] :]
    return [python, "-m", "paddle.distributed.launch", f"--nproc_per_node={gpus_per_node}", *meeting, *script]
