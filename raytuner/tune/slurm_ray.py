"""The search's own Ray on the nodes of a Slurm allocation, and its end before the allocation's."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from raytuner.core.errors import RunError
from raytuner.node.node_run import free_ports
from raytuner.node.processes import ProcessSpec, ProcessTree, is_readable
from raytuner.node.slurm import Allocation
from raytuner.tune import private_ray
from raytuner.tune.connection import watching
from raytuner.tune.slurm_node import address_towards, ray_start

logger = logging.getLogger("raytuner")

_START_LIMIT_S = 300
_TIME_TO_STOP_S = 30
_LIMIT_CHECK_INTERVAL_S = 300
_OF_THE_JOBS_TASKS = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU", "SLURM_CPUS_PER_TASK"),
    *("SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK", "SLURM_TRES_BIND", "SLURM_GPU_BIND"),
)
"""srun would apply these to our one task on each node, which is to have all of the job's CPUs and GPUs there."""


class _Service:
    """A command that runs below a guardian for as long as the search does."""

    def __init__(self, name: str, argv: list[str], env: dict[str, str], scratch: str | None = None) -> None:
        self._name, self._tree = name, ProcessTree([ProcessSpec(argv, env, str(Path.cwd()))], scratch)
        self._last_lines: deque[bytes] = deque(maxlen=15)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def require_running(self, deadline: float) -> None:
        while not self._tree.guardian_gone and is_readable(self._tree.events_fd, 0):
            self._tree.read_events()
        if self._tree.exit_codes or time.monotonic() > deadline:
            self._reader.join(1)
            output = b"".join([*self._last_lines]).decode(errors="replace")
            raise RunError(f"{self._name} did not start. Its last output:\n{output}")

    def close(self) -> None:
        self._tree.kill()

    def _read(self) -> None:
        with os.fdopen(self._tree.output_fds[0], "rb") as output:
            for line in output:
                self._last_lines.append(line)


@contextlib.contextmanager
def slurm_ray(allocation: Allocation, logical_gpus: int) -> Iterator[None]:
    """The head runs beside the driver, which may be on a login node, and offers no GPU. `logical_gpus` may be 0."""
    scratch, deadline = private_ray.scratch_folder(), time.monotonic() + _START_LIMIT_S
    ip, (port, client_port) = _own_address(allocation), free_ports(2)
    head_env = private_ray.private_head_environment(Path(scratch))
    head_flags = [
        "--head",
        f"--port={port}",
        f"--ray-client-server-port={client_port}",
        "--include-dashboard=false",
        "--no-monitor",
    ]
    # Trainers inherit the nodes' environment, so that keeps the user's HOME. Only a head would probe for a cloud.
    node_env = {name: value for name, value in head_env.items() if name not in _OF_THE_JOBS_TASKS}
    node_env |= {"HOME": str(Path.home())}
    count = len(allocation.hosts)
    srun = ["srun", "--overlap", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--cpu-bind=none"]
    srun += ["--export=ALL", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--job-name=raytuner-ray"]
    srun += [sys.executable, "-P", "-m", "raytuner.tune.slurm_node", f"{ip}:{port}", scratch, str(logical_gpus)]
    with contextlib.ExitStack() as stack:
        head = _Service("Ray's head", [*ray_start(ip, 0, scratch), *head_flags], head_env, scratch)
        stack.callback(head.close)
        while not _is_listening(ip, port):
            head.require_running(deadline)
            time.sleep(0.2)
        nodes = _Service("Ray on the allocation's nodes", srun, node_env)
        stack.callback(nodes.close)
        stack.enter_context(private_ray.own_cluster(f"{ip}:{port}"))
        import ray

        while sum(node["Alive"] for node in ray.nodes()) <= count:
            head.require_running(deadline)
            nodes.require_running(deadline)
            time.sleep(0.2)
        yield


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


def _is_listening(ip: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((ip, port)) == 0
