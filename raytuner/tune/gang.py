"""One actor on each GPU bundle of a placement group, running one trial after another."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import Any

import psutil
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raytuner.command.rendered import Command
from raytuner.logs.follower import printable
from raytuner.logs.formats import LogFormat
from raytuner.node.gpus import await_free_memory, find_gpus
from raytuner.node.node_run import NodeReport, NodeRun, free_ports
from raytuner.node.orders import NodeOrders
from raytuner.node.ranks import Rendezvous
from raytuner.node.trial_state import TrialState
from raytuner.results.measurement import Outcome
from raytuner.store.entries import digest

_ANSWER_LIMIT_S = 120
"""A node that is silent for this long is taken for lost."""
_POLL_INTERVAL_S = 0.25
_LEASE_S = 180
"""A trial that nobody has asked about for this long is ended."""


def describe_fault(error: RayError) -> str:
    if isinstance(error, RayTaskError):
        return printable(str(error.cause))
    return f"a node or its Ray worker was lost ({type(error).__name__})"


def outcome_of_error(error: RayError) -> Outcome:
    """Ray's memory monitor acts before the kernel does. It kills our agent, although the trainer took the memory."""
    if isinstance(error, OutOfMemoryError) or "running low on memory" in str(error):
        cause = "Ray's memory monitor ended the trial, as its node ran out of host memory"
        return Outcome("oom", cause=cause, exhausted="host", settled_readings=0)
    return Outcome("error", cause=describe_fault(error), fault=True)


class NodeAgent:
    def __init__(self) -> None:
        self._run: NodeRun | None = None
        self._raylet = psutil.Process().parent()
        self._lease_ends_at = math.inf
        self._has_thread_limit_of_user = "OMP_NUM_THREADS" in self._users_variables()
        # Ray hands the devices over in no particular order.
        self._devices = sorted(map(str, ray.get_gpu_ids()), key=lambda device: (len(device), device))

    def prepare(self, logical_gpus: bool) -> tuple[int, str, list[int], str]:
        """Returns the node's place in Slurm's allocation, if it is in one, its address, free ports, and its slot."""
        if not logical_gpus:
            await_free_memory(find_gpus(self._devices))
        place = int(os.environ.get("SLURM_NODEID") or 0)
        slot = digest([ray.get_runtime_context().get_node_id(), self._devices])
        return place, ray.util.get_node_ip_address(), free_ports(len(self._devices) + 1), slot

    def start(self, orders: NodeOrders, meeting: Rendezvous, node_rank: int) -> None:
        self.stop()
        if not self._has_thread_limit_of_user:
            # Ray gives its workers OMP_NUM_THREADS=1, which would leave an offloaded optimizer a single thread.
            os.environ.pop("OMP_NUM_THREADS", None)
        self._lease_ends_at = math.inf if orders.command.is_final else time.monotonic() + _LEASE_S
        self._run = NodeRun(orders, self._devices, meeting, node_rank, self._is_orphaned)

    def _users_variables(self) -> set[str]:
        """The names of those that this node's Ray was started with, or that the job's runtime environment sets."""
        names = {*(ray.get_runtime_context().runtime_env.get("env_vars") or ())}
        with contextlib.suppress(psutil.Error):
            names |= {*self._raylet.environ()} if self._raylet else set()
        return names

    def _is_orphaned(self) -> bool:
        """Ray does not end this worker if its raylet is dead but not yet reaped, or if the driver is cut off."""
        try:
            is_node_dead = self._raylet is not None and self._raylet.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            is_node_dead = True
        return is_node_dead or time.monotonic() > self._lease_ends_at

    def report(self, wait_s: float) -> NodeReport | None:
        self._lease_ends_at = max(self._lease_ends_at, time.monotonic() + _LEASE_S)
        return self._run.report(wait_s) if self._run else None

    def stop(self) -> NodeReport | None:
        run, self._run = self._run, None
        return run.stop() if run else None


_RemoteNodeAgent = ray.remote(num_cpus=0)(NodeAgent)


class Gang(contextlib.AbstractContextManager["Gang"]):
    def __init__(self, group: Any) -> None:
        self._agents = [
            _RemoteNodeAgent.options(
                num_gpus=bundle["GPU"], scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)
            ).remote()
            for index, bundle in enumerate(group.bundle_specs)
        ]
        self.state = TrialState(NodeOrders(Command([], {}, {}), LogFormat(""), "", ""))
        """Of the latest trial."""

    def __exit__(self, *exception: object) -> None:
        self.disband()

    def start(self, orders: NodeOrders) -> Rendezvous:
        answers = self._gather([agent.prepare.remote(orders.logical_gpus) for agent in self._agents])
        # The real training will have its ranks in Slurm's order, which follows the network.
        order = sorted(range(len(answers)), key=lambda index: answers[index][0])
        self._agents = [self._agents[index] for index in order]
        _, hosts, ports, slots = zip(*(answers[index] for index in order))
        addresses = list(hosts) if len(set(hosts)) > 1 else ["127.0.0.1"] * len(hosts)
        meeting = Rendezvous(addresses, ports[0][0], [node_ports[1:] for node_ports in ports], slots[0])
        self.state = TrialState(orders)
        # The first node makes the mirror that the others share.
        for ranks in ([0], range(1, len(hosts))) if orders.isolation else [range(len(hosts))]:
            self._gather([self._agents[rank].start.remote(orders, meeting, rank) for rank in ranks])
        return meeting

    def run(
        self,
        orders: NodeOrders,
        keep: Callable[[dict[int, bytes]], None],
        is_enough: Callable[[], bool] = lambda: False,
    ) -> None:
        """For a run outside Tune. It lasts until all ranks have exited, one has failed, or it `is_enough`."""
        self.start(orders)
        keep(self.poll(_POLL_INTERVAL_S))
        while not (self.state.has_exited or self.state.has_failed_rank or is_enough()):
            keep(self.poll(_POLL_INTERVAL_S))
        keep(self.stop())

    def poll(self, wait_s: float) -> dict[int, bytes]:
        """Returns each rank's new output."""
        return self._absorb([agent.report.remote(wait_s) for agent in self._agents])

    def stop(self) -> dict[int, bytes]:
        """Returns the rest of the output, once every process is gone."""
        return self._absorb([agent.stop.remote() for agent in self._agents])

    def disband(self) -> None:
        """Each guardian sees its agent go, and kills what it guards."""
        for agent in self._agents:
            ray.kill(agent)

    def _absorb(self, calls: list[Any]) -> dict[int, bytes]:
        return self.state.absorb([report for report in self._gather(calls) if report])

    @staticmethod
    def _gather(calls: list[Any]) -> list[Any]:
        return list(ray.get(calls, timeout=_ANSWER_LIMIT_S))
