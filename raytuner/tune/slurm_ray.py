"""The search's own Ray on the nodes of a Slurm allocation, and its end before the allocation's."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from raytuner.core.errors import RunError, logger
from raytuner.node.gpus import ray_device_list
from raytuner.node.isolation import scratch_folder
from raytuner.node.node_run import free_ports
from raytuner.node.slurm import Allocation, has_gpus_per_task
from raytuner.tune import private_ray
from raytuner.tune.connection import has_head_ended, watching
from raytuner.tune.slurm_node import address_towards, ray_start
from raytuner.tune.step_meeting import StepMeeting

_START_LIMIT_S = 300
_TIME_TO_STOP_S = 30
_LIMIT_CHECK_INTERVAL_S = 300
_OF_THE_JOBS_TASKS = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU", "SLURM_CPUS_PER_TASK"),
    *("SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK", "SLURM_TRES_BIND", "SLURM_GPU_BIND"),
)
"""srun would apply these to our one task on each node, which is to have all of the job's CPUs and GPUs there."""


@contextlib.contextmanager
def slurm_ray(allocation: Allocation, logical_gpus: int, meeting: StepMeeting | None) -> Iterator[None]:
    """The head runs beside the driver, which may be on a login node, and offers no GPU. `logical_gpus` may be 0.

    With a `meeting`, the other nodes are offered by the tasks that wait there. Otherwise srun starts Ray on them.
    """
    scratch, deadline = str(scratch_folder()), time.monotonic() + _START_LIMIT_S
    ip, (port, client_port) = _own_address(allocation), free_ports(2)
    head_env = private_ray.private_head_environment(Path(scratch))
    head_flags = ["--head", f"--port={port}", f"--ray-client-server-port={client_port}"]
    head_flags += ["--include-dashboard=false", "--no-monitor"]
    # Trainers inherit the nodes' environment, so that keeps the user's HOME. Only a head would probe for a cloud.
    node_env = {name: value for name, value in head_env.items() if name not in _OF_THE_JOBS_TASKS}
    node_env |= {"HOME": str(Path.home())}
    count, node_arguments = len(allocation.hosts), [f"{ip}:{port}", scratch, str(logical_gpus)]
    node = [sys.executable, "-P", "-m", "raytuner.tune.slurm_node", *node_arguments]
    with contextlib.ExitStack() as stack:
        head = private_ray.Service(
            "Ray's head", [*ray_start(ip, 0, scratch), *head_flags], head_env | ray_device_list(), scratch
        )
        stack.callback(head.close)
        while has_head_ended(f"{ip}:{port}"):
            head.require_running(deadline)
            time.sleep(0.2)
        if meeting:
            stack.callback(meeting.withdraw)
            meeting.invite(node_arguments, private_ray.NODE_VARIABLES)
        argv = node if meeting else [*_srun(allocation), *node]
        nodes = private_ray.Service("Ray on the allocation's nodes", argv, node_env)
        stack.callback(nodes.close)
        stack.enter_context(private_ray.own_cluster(f"{ip}:{port}"))
        import ray

        while (joined := sum(each["Alive"] for each in ray.nodes()) - 1) < count:
            if meeting and time.monotonic() > deadline:
                raise RunError(
                    f"only {joined} of {count} nodes joined within {_START_LIMIT_S} s. All have to share "
                    f"{meeting.path.parent}; mount it in the container, and name it with --out"
                )
            head.require_running(deadline)
            nodes.require_running(deadline)
            time.sleep(0.2)
        if meeting:
            meeting.withdraw()
        yield


def _srun(allocation: Allocation) -> list[str]:
    count = len(allocation.hosts)
    srun = ["srun", "--overlap", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--cpu-bind=none"]
    srun += [f"--gpus-per-node={allocation.gpus_per_node}"] * bool(has_gpus_per_task() and allocation.gpus_per_node)
    return [*srun, "--export=ALL", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--job-name=raytuner-ray"]


@contextlib.contextmanager
def stopping_in_time(allocation: Allocation) -> Iterator[None]:
    """Interrupts the search shortly before Slurm would kill it, so that it can write its report."""

    def watch(has_ended: threading.Event) -> None:
        while (left_s := allocation.seconds_left()) is not None:
            if left_s <= _TIME_TO_STOP_S + 1:
                logger.warning(
                    "the allocation ends in %.0f s, so the search stops. Submit the job again to resume", left_s
                )
                os.kill(os.getpid(), signal.SIGINT)
                return
            if has_ended.wait(min(left_s - _TIME_TO_STOP_S, _LIMIT_CHECK_INTERVAL_S)):
                return

    with watching(watch):
        yield


def _own_address(allocation: Allocation) -> str:
    """A host's own name often resolves to loopback, so the route to another node is tried first."""
    for host in reversed(allocation.hosts):
        with contextlib.suppress(OSError):
            if not (ip := address_towards(host)).startswith("127."):
                return ip
    raise RunError(f"no route to {', '.join(allocation.hosts[:3])} was found; start Ray yourself, and pass --address")
