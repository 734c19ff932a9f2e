"""One node's share of one trial: its processes, their output and their memory."""

import contextlib
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from raytuner.command.rendered import Purpose
from raytuner.core.secrets import secrets_in
from raytuner.logs.follower import Findings, LogFollower
from raytuner.node.amd_gpus import ROCR_LIST
from raytuner.node.gpus import Gpu, device_variables, find_gpus, installed_uuids
from raytuner.node.orders import NodeOrders
from raytuner.node.processes import ProcessTree, is_readable, read_output
from raytuner.node.ranks import Rendezvous, launched_ranks, mismatch, process_environments
from raytuner.node.step_records import RecordFiles, Records
from raytuner.node.workspace import Workspace

LOG_HEAD_BYTES = 16 * 1024 * 1024
LOG_TAIL_BYTES = 1024 * 1024
_SAMPLE_INTERVAL_S = 0.2
_RANK_COUNT_INTERVAL_S = 1.0
_PLAIN_TERMINAL = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat"}
"""Nobody is there to page through anything."""
_SETTLE_S = 0.1
"""After the first sign of failure, the rest of the message and the other ranks get this long."""


@dataclass(frozen=True)
class NodeReport:
    output: dict[int, bytes]
    """By rank, what was printed since the last report."""
    findings: dict[int, Findings]
    exit_codes: dict[int, int]
    silent_s: float
    peak_memory_mib: float | None
    memory_source: str
    fault: str | None
    host: str
    wrong_ranks: str | None = None
    """How the trainers that the command started differ from the trial's GPUs."""
    records: Records = field(default_factory=dict)
    """What the observer has written since the last report."""
    changes: tuple[str, ...] = ()
    """What the trial did to the mirror of its working directory. Only the last report has this."""


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("", 0))
        return [each.getsockname()[1] for each in sockets]


class _Output:
    """Output on its way to the driver. Of a very long log, the start and the end are kept."""

    def __init__(self, keep_all: bool) -> None:
        self._room_bytes = 2**62 if keep_all else LOG_HEAD_BYTES
        self._waiting = bytearray()
        self._tail = bytearray()
        self._skipped_bytes = 0

    def add(self, data: bytes) -> None:
        head = data[: self._room_bytes]
        self._room_bytes -= len(head)
        self._waiting += head
        self._tail += data[len(head) :]
        if (excess := len(self._tail) - LOG_TAIL_BYTES) > 0:
            del self._tail[:excess]
            self._skipped_bytes += excess

    def close(self) -> None:
        if self._skipped_bytes:
            self._waiting += f"\n[raytuner: {self._skipped_bytes:,} bytes were read but not kept]\n".encode()
        self._waiting += self._tail

    def take(self) -> bytes:
        taken, self._waiting = bytes(self._waiting), bytearray()
        return taken


class NodeRun:
    def __init__(
        self,
        orders: NodeOrders,
        devices: list[str],
        meeting: Rendezvous,
        node_rank: int,
        is_orphaned: Callable[[], bool] = lambda: False,
    ) -> None:
        """The run ends by itself once `is_orphaned` says that nobody is left to end it."""
        self._orders = orders
        self._is_orphaned = is_orphaned
        self._gpus: list[Gpu] = [] if orders.logical_gpus else find_gpus(devices)
        self._peak_mib = 0.0
        self._last_output_at = time.monotonic()
        self._lock = threading.Lock()
        self._eventful = threading.Event()
        self._stopping = threading.Event()
        self._fault: str | None = None
        self._wrong_ranks: str | None = None
        self._node_gpus, self._all_gpus = len(devices), len(devices) * len(meeting.hosts)
        self._ranks_counted_at, self._has_counted_training_ranks = time.monotonic(), False
        self._changes: tuple[str, ...] = ()
        # DeepSpeed parses the list as numbers, so it has NVML's, and CUDA is told to count as NVML does.
        numbers = [str(gpu.index) if gpu.index is not None else gpu.uuid for gpu in self._gpus] or devices
        place = self._workspace = Workspace(orders, meeting, node_rank, numbers)
        self._records, argv = RecordFiles(place.records), place.command.argv
        own = self._device_variables(numbers, place.env) | (_PLAIN_TERMINAL if orders.has_terminals else {})
        # Without the user's variables, these are what a container has to be told.
        of_slurm = {name: place.env[name] for name in ("SLURM_JOB_ID", ROCR_LIST) if name in place.env}
        environments, placements = (
            process_environments(each | own, meeting, node_rank, orders.per_node, str(place.trial_dir))
            for each in (place.env, of_slurm)
        )
        self._ranks = [node_rank * len(environments) + index for index in range(len(environments))]
        log_format = replace(
            orders.log_format, secrets=secrets_in(argv, place.env), is_live=True, is_fenced=bool(place.fence)
        )
        ranks = len(devices) // len(environments)
        self._followers = [LogFollower(log_format, ranks=ranks, shown_path=place.outside_mirror) for _ in environments]
        self._outputs = [_Output(orders.command.is_final) for _ in environments]
        specs = [*map(place.process, environments, placements)]
        is_trial = not orders.command.is_final
        self._tree = ProcessTree(specs, place.scratch, is_trial, place.fence, orders.has_terminals, place.ending)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def report(self, wait_s: float = 0.0) -> NodeReport:
        """Waits up to `wait_s`, but no longer than until all ranks have ended or one has failed."""
        if self._eventful.wait(wait_s) and self._needs_attention() and not self._stopping.is_set():
            time.sleep(_SETTLE_S)
        with self._lock:
            return NodeReport(
                output={rank: output.take() for rank, output in zip(self._ranks, self._outputs)},
                findings={rank: follower.findings() for rank, follower in zip(self._ranks, self._followers)},
                exit_codes={self._ranks[index]: code for index, code in self._tree.exit_codes.items()},
                silent_s=time.monotonic() - self._last_output_at,
                peak_memory_mib=round(self._peak_mib) or None,
                memory_source="nvml" if self._gpus else "rss",
                fault=self._fault,
                host=socket.gethostname(),
                wrong_ranks=self._wrong_ranks,
                records=self._records.take(),
                changes=self._changes,
            )

    def stop(self) -> NodeReport:
        """Returns when every process is gone. What they print while dying is kept but not judged."""
        self._stopping.set()
        self._watcher.join()
        with contextlib.suppress(OSError):
            self._changes = self._workspace.changes()
        self._workspace.remove()
        return self.report()

    def _device_variables(self, devices: list[str], base: dict[str, str]) -> dict[str, str]:
        if self._orders.logical_gpus:
            shown = device_variables([] if installed_uuids() else devices)
            return shown | {"PADDLE_DISTRI_BACKEND": base.get("PADDLE_DISTRI_BACKEND", "gloo")}
        return device_variables(devices) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _needs_attention(self) -> bool:
        out_of_memory = any(follower.is_out_of_memory for follower in self._followers)
        failed = any(tuple(self._tree.exit_codes.values())) or bool(self._fault or self._wrong_ranks)
        return failed or (out_of_memory and not self._orders.command.is_final)

    def _watch(self) -> None:
        try:
            self._follow()
        except Exception as error:
            self._fault = f"following the trial failed: {error!r}"
        finally:
            # The ranks of other nodes may still be running in this node's mirror.
            self._tree.kill(keeps_scratch=self._fault is None)
            with self._lock:
                for fd, output in zip(self._tree.output_fds, self._outputs):
                    for _ in range(64):
                        if not (is_readable(fd, 0) and (data := read_output(fd))):
                            break
                        output.add(data)
                    output.close()
                    os.close(fd)
            self._eventful.set()

    def _follow(self) -> None:
        tree = self._tree
        sampled_at = time.monotonic() - _SAMPLE_INTERVAL_S / 2
        with selectors.DefaultSelector() as selector:
            selector.register(tree.events_fd, selectors.EVENT_READ)
            for index, fd in enumerate(tree.output_fds):
                selector.register(fd, selectors.EVENT_READ, index)
            while not self._stopping.is_set() and len(tree.exit_codes) < len(self._ranks):
                ready = selector.select(timeout=0.02)
                with self._lock:
                    for key, _ in ready:
                        if key.data is None:
                            self._read_exits()
                        elif not self._read_output(key.data):
                            selector.unregister(key.fd)
                    if time.monotonic() - sampled_at > _SAMPLE_INTERVAL_S:
                        sampled_at = time.monotonic()
                        self._sample_memory()
                        self._read_records()
                        self._count_ranks()
                        for follower in self._followers:
                            follower.look_at_unfinished_line()
                if tree.guardian_gone:
                    self._fault = "the process that guards the trial was killed"
                    return
                if self._is_orphaned():
                    self._fault = "the node lost touch with the search"
                    return
                if self._needs_attention():
                    self._eventful.set()
        with self._lock:
            self._read_records()
            for index in range(len(self._ranks)):
                if index not in tree.exit_codes:
                    self._drain(index, line_is_whole=False)

    def _read_exits(self) -> None:
        known = len(self._tree.exit_codes)
        self._tree.read_events()
        for index in [*self._tree.exit_codes][known:]:
            self._drain(index, line_is_whole=True)
        if len(self._tree.exit_codes) == len(self._ranks):
            self._sample_memory()

    def _drain(self, index: int, line_is_whole: bool) -> None:
        # Bounded, as a child that is still alive may print for ever.
        for _ in range(64):
            if not (is_readable(self._tree.output_fds[index], 0) and self._read_output(index)):
                break
        self._followers[index].finish(line_is_whole)

    def _read_output(self, index: int) -> bool:
        """Returns False at the end of the stream."""
        fd = self._tree.output_fds[index]
        if not is_readable(fd, 0):
            return True
        if data := read_output(fd):
            self._last_output_at = time.monotonic()
            self._outputs[index].add(data)
            # The steps that came before an error's message must not seem to have outlived it.
            self._read_records()
            self._followers[index].feed(data)
        return bool(data)

    def _read_records(self) -> None:
        before = self._records.steps
        self._records.read()
        if self._records.steps > before:
            self._last_output_at = time.monotonic()
            for follower in self._followers if self._orders.log_format.is_observed else ():
                follower.note_observed_steps(self._records.steps)

    def _count_ranks(self) -> None:
        if self._has_counted_training_ranks or self._wrong_ranks or self._orders.command.purpose is not Purpose.TRIAL:
            return
        is_training = any(follower.has_readings for follower in self._followers) or self._records.steps > 0
        if is_training or time.monotonic() - self._ranks_counted_at > _RANK_COUNT_INTERVAL_S:
            self._ranks_counted_at, self._has_counted_training_ranks = time.monotonic(), is_training
            # Before the training, a script may launch something smaller, as to prepare its data.
            may_be_fewer = self._orders.may_have_fewer_ranks or not is_training
            ranks = launched_ranks(self._tree.processes())
            self._wrong_ranks = mismatch(ranks, self._node_gpus, self._all_gpus, may_be_fewer)

    def _sample_memory(self) -> None:
        used_mib = [gpu.used_mib() or 0.0 for gpu in self._gpus] or [self._tree.peak_resident_mib()]
        self._peak_mib = max(self._peak_mib, *used_mib)
