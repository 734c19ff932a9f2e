"""The owner's side of a guardian: a tree of processes that cannot outlive this one."""

import contextlib
import errno
import json
import os
import select
import subprocess
import sys
import termios
import time
import tty
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from raytuner.node.guardian import run_ending

_MARKER = "RAYTUNER_PROCESS_TREE"
_GUARDIAN = Path(__file__).with_name("guardian.py")
_KILL_WAIT_S = 30.0


@dataclass(frozen=True)
class ProcessSpec:
    argv: list[str]
    env: dict[str, str]
    cwd: str


class Fence(NamedTuple):
    kind: str
    writable: list[str]


class ProcessTree:
    """Starts the processes at once.

    At the end the guardian removes the folders `scratch`, and with `is_trial` also a data index that was cut off.
    With `has_terminals` they write to pseudo-terminals, as a filter such as grep holds its lines back from a pipe.
    `ending` is a command that ends what is no descendant, such as a container. It runs as the first process does.
    """

    def __init__(
        self,
        specs: list[ProcessSpec],
        scratch: Sequence[str | Path] = (),
        is_trial: bool = False,
        fence: Fence | None = None,
        has_terminals: bool = False,
        ending: Sequence[str] = (),
    ) -> None:
        self._ending = {"args": [*ending], "env": specs[0].env, "cwd": specs[0].cwd} if ending else None
        self.exit_codes: dict[int, int] = {}
        """By position in `specs`, in order of exit. Processes that `kill` ended are not listed."""
        self.guardian_gone = False
        self._peak_rss_kib = 0
        self._guardian_pid: int | None = None
        self._unfinished = b""
        self._marker = uuid.uuid4().hex
        pipes = [_terminal() if has_terminals else os.pipe() for _ in specs]
        self.output_fds = [read for read, _ in pipes]
        """Standard output and error of each process. The caller reads and closes them."""
        write_fds = [write for _, write in pipes]
        orders_read, self._orders_fd = os.pipe()
        self.events_fd, events_write = os.pipe()
        try:
            subprocess.run(
                [sys.executable, "-I", "-S", str(_GUARDIAN)],
                stdin=orders_read,
                stdout=events_write,
                stderr=subprocess.DEVNULL,
                pass_fds=write_fds,
                cwd="/",
                start_new_session=True,
                check=True,
            )
        finally:
            for fd in (orders_read, events_write, *write_fds):
                os.close(fd)
        processes = [
            {"argv": spec.argv, "env": spec.env | {_MARKER: self._marker}, "cwd": spec.cwd, "fd": fd}
            for spec, fd in zip(specs, write_fds)
        ]
        with os.fdopen(self._orders_fd, "w", closefd=False) as orders:
            settings = {"scratch": [*map(str, scratch)], "is_trial": is_trial, "fence": fence, "ending": self._ending}
            orders.write(json.dumps({"processes": processes, **settings}) + "\n")

    def read_events(self) -> None:
        """Call when `events_fd` is readable."""
        data = os.read(self.events_fd, 1 << 16)
        self.guardian_gone = not data
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for event in map(json.loads, lines):
            if "guardian" in event:
                self._guardian_pid = event["guardian"]
            else:
                self.exit_codes[event["index"]] = event["code"]
                self._peak_rss_kib = max(self._peak_rss_kib, event["peak_rss_kib"])

    def processes(self) -> list[psutil.Process]:
        """All that are alive below the guardian."""
        with contextlib.suppress(psutil.Error):
            if self._guardian_pid and not self.guardian_gone:
                return psutil.Process(self._guardian_pid).children(recursive=True)
        return []

    def peak_resident_mib(self) -> float:
        """The most that any one process has held so far."""
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                self._peak_rss_kib = max(self._peak_rss_kib, process.memory_info().rss // 1024)
        return self._peak_rss_kib / 1024

    def kill(self, keeps_scratch: bool = False) -> None:
        """Returns when every process is gone."""
        if self._orders_fd < 0:
            return
        was_lost = self.guardian_gone
        # Closing is not enough, as a fork of this process may hold the pipe open. So a byte is sent too.
        with contextlib.suppress(OSError):
            os.write(self._orders_fd, b"k" if keeps_scratch else b"\n")
        os.close(self._orders_fd)
        self._orders_fd = -1
        deadline = time.monotonic() + _KILL_WAIT_S
        while not self.guardian_gone and is_readable(self.events_fd, deadline - time.monotonic()):
            self.read_events()
        os.close(self.events_fd)
        if was_lost or not self.guardian_gone:
            self._kill_by_marker()
            run_ending(self._ending)

    def _kill_by_marker(self) -> None:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARKER) == self._marker:
                    process.kill()


def _terminal() -> tuple[int, int]:
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    # A progress bar cuts its line to the terminal's width, and the speed stands at the end.
    termios.tcsetwinsize(theirs, (50, 250))
    return ours, theirs


def read_output(fd: int) -> bytes:
    """Empty at the end of the stream, which a terminal reports as an error."""
    try:
        return os.read(fd, 1 << 16)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return b""


def is_readable(fd: int, timeout_s: float) -> bool:
    # This uses poll, as select cannot take the high descriptors that a Ray process reaches.
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(max(timeout_s, 0) * 1000))
