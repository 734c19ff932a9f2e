"""The runs outside Tune, placed and guarded as trials: the final training, single ranks, and the doctor's checks."""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from raytuner.command.rendered import Command, Purpose
from raytuner.core.candidate import Candidate
from raytuner.core.errors import RunError
from raytuner.injected import source_of
from raytuner.job.settings import Isolation
from raytuner.logs.formats import LogFormat
from raytuner.node.inspection import Needs, NodeFindings, Problem, inspect_node
from raytuner.node.orders import NodeOrders, OrderWriter
from raytuner.node.trial_state import TrialState
from raytuner.results.measurement import Outcome, StopReason
from raytuner.store.folder import TrialFiles
from raytuner.tune.gang import Gang, describe_fault, outcome_of_error
from raytuner.tune.inventory import on_node
from raytuner.tune.private_ray import user_environment
from raytuner.tune.site import Site

_ANSWER_LIMIT_S = 20
_ALL_REDUCE_LIMIT_S = 45


def train(site: Site, writer: OrderWriter, candidate: Candidate, log_dir: Path) -> None:
    """Shows the output of rank 0 and of the rank that reports the metric. Raises RunError if training fails."""
    orders = writer.orders(candidate, log_dir, Purpose.TRAINING)
    files = TrialFiles()
    files.begin(str(log_dir), orders.command.files, is_final=True)

    def keep(output: dict[int, bytes]) -> None:
        files.append(str(log_dir), output)
        for rank in {0, gang.state.reporting_rank}:
            sys.stdout.write(output.get(rank, b"").decode(errors="replace"))
        sys.stdout.flush()

    try:
        with site.reserved(candidate) as group, Gang(group) as gang:
            gang.run(orders, keep)
    except RayError as error:
        raise RunError(f"training with the best layout failed: {outcome_of_error(error).cause}") from None
    if gang.state.has_failed_rank:
        outcome = gang.state.outcome()
        raise RunError(f"training with the best layout failed: {outcome.cause}\nlog: {log_dir / (outcome.log or '')}")


class SingleRankRun:
    def __init__(self, site: Site, group: Any) -> None:
        self._limits, self._group = site.limits, group
        self._gang: Gang | None = None

    def run(self, orders: NodeOrders) -> tuple[Outcome, bytes, bool]:
        """The verdict on its log, that log, and whether it ended by itself and without an error."""
        files, output = TrialFiles(), bytearray()
        gang = self._gang = self._gang or Gang(self._group)
        files.begin(orders.trial_dir, orders.command.files)
        files.note_command(orders.trial_dir, orders.command.resolve(trial_dir=Path(orders.trial_dir)).argv)

        def keep(new: dict[int, bytes]) -> None:
            files.append(orders.trial_dir, new)
            output.extend(b"".join(new.values()))

        try:
            gang.run(orders, keep, lambda: bool(self._limit_passed(gang.state)) or gang.state.outcome().status == "oom")
        except RayError as error:
            self.close()
            return outcome_of_error(error), bytes(output), False
        stopped = None if gang.state.has_exited or gang.state.has_failed_rank else self._limit_passed(gang.state)
        return gang.state.outcome(stopped), bytes(output), gang.state.has_exited and not gang.state.has_failed_rank

    def close(self) -> None:
        if self._gang:
            self._gang.disband()
        self._gang = None

    def _limit_passed(self, state: TrialState) -> StopReason | None:
        if state.elapsed_s > self._limits.first_trial_s:
            return StopReason.TIME_LIMIT
        return StopReason.STALL if state.silent_s > self._limits.first_stall_s else None


@contextmanager
def one_gpu(site: Site) -> Iterator[SingleRankRun]:
    with site.reserved(Candidate()) as group, closing(SingleRankRun(site, group)) as rank:
        yield rank


def inspect_cluster(needs: Needs, wants_gpus: bool) -> list[NodeFindings]:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    calls = [on_node(node["NodeID"], inspect_node, needs, wants_gpus) for node in nodes]
    answered, findings = ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_LIMIT_S)[0], []
    for node, call in zip(nodes, calls):
        try:
            findings.append(ray.get(call, timeout=_ANSWER_LIMIT_S if call in answered else 0))
        except RayError as error:
            reason = str(error).strip().rpartition("\n")[2]
            problem = Problem(
                f"it does not answer ({reason})", "install the same raytuner there, and check its network"
            )
            findings.append(NodeFindings(node["NodeManagerHostname"], problems=[problem]))
    return findings


def all_reduce_gb_s(site: Site, shape: Candidate, env: dict[str, str]) -> float:
    """Among all the GPUs of a trial of this shape. Raises RunError with the cause if it fails."""
    source = source_of("all_reduce_check")
    command = Command(["python3", "-c", source, "cpu" if site.cpu else "gpu"], env, {})
    pieces: list[bytes] = []
    try:
        with tempfile.TemporaryDirectory() as folder, site.reserved(shape) as group, Gang(group) as gang:
            here = str(Path.cwd())
            orders = NodeOrders(
                command, LogFormat("bus GB/s"), folder, here, logical_gpus=site.cpu, isolation=Isolation()
            )
            orders = replace(orders, user_env=user_environment())
            gang.run(
                orders, lambda new: pieces.append(new.get(0, b"")), lambda: gang.state.elapsed_s > _ALL_REDUCE_LIMIT_S
            )
    except RayError as error:
        raise RunError(describe_fault(error)) from None
    if found := re.search(rb"bus GB/s: ([\d.]+)", b"".join(pieces)):
        return float(found[1])
    raise RunError(
        (gang.state.has_failed_rank and gang.state.outcome().cause) or f"it did not end in {_ALL_REDUCE_LIMIT_S} s"
    )
