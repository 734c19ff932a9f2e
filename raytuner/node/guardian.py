"""The parent of every process that we start. Runs as a script, on the standard library alone.

It reads one JSON line from standard input, starts those commands, and reports their exits on standard
output. When standard input closes, because its owner asked for that or died, it kills every descendant.

It forks away from its owner because Ray kills a worker's direct children, which would orphan the ranks. As a
subreaper it inherits every orphan below it, so neither a new session nor a daemon escapes.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_TERM_GRACE_S = 0.25


class Guardian:
    def __init__(self) -> None:
        self.children: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}

    def start(self, index: int, process: dict[str, Any]) -> None:
        try:
            child = subprocess.Popen(
                process["argv"],
                env=process["env"],
                cwd=process["cwd"],
                stdin=subprocess.DEVNULL,
                stdout=process["fd"],
                stderr=process["fd"],
                start_new_session=True,
            )
            self.children[child.pid] = (index, child)
        except (OSError, ValueError) as error:
            os.write(process["fd"], f"LaunchError: cannot start the command: {error}\n".encode(errors="replace"))
            _report({"index": index, "code": 127, "peak_rss_kib": 0})
        os.close(process["fd"])

    def reap(self, report: bool) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self.children:
                index, child = self.children.pop(pid)
                child.returncode = os.waitstatus_to_exitcode(status)
                if report:
                    _report({"index": index, "code": child.returncode, "peak_rss_kib": usage.ru_maxrss})

    def kill_all(self) -> None:
        # SIGTERM first, so that a client such as srun or docker can pass it on.
        self._signal_all(signal.SIGTERM)
        deadline = time.monotonic() + _TERM_GRACE_S
        while self.reap(report=False):
            if time.monotonic() > deadline:
                self._signal_all(signal.SIGKILL)
            time.sleep(0.01)

    def _signal_all(self, number: int) -> None:
        for pid in _descendants() or [-leader for leader in self.children]:
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def _descendants() -> list[int]:
    children_of: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children_of.setdefault(parent, []).append(int(stat.parent.name))
    found = [os.getpid()]
    for pid in found:
        found += children_of.pop(pid, [])
    return found[1:]


def _report(event: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), json.dumps(event).encode() + b"\n")


def main() -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Ray's workers run at nice 15, which would skew the timings. Leaving that needs privileges.
    with contextlib.suppress(OSError):
        if os.getpriority(os.PRIO_PROCESS, 0) == 15:
            os.setpriority(os.PRIO_PROCESS, 0, 0)
    wake_read, wake_write = os.pipe()
    os.set_blocking(wake_write, False)
    signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
    endings = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    for number in (signal.SIGCHLD, *endings):
        signal.signal(number, lambda *_: None)
    # A mask is inherited through exec, and Ray's workers block SIGINT.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    orders = json.loads(sys.stdin.buffer.readline())
    guardian = Guardian()
    try:
        _report({"guardian": os.getpid()})
        for index, process in enumerate(orders["processes"]):
            guardian.start(index, process)
        while sys.stdin not in select.select([sys.stdin, wake_read], [], [])[0]:
            if endings.intersection(os.read(wake_read, 4096)):
                break
            guardian.reap(report=True)
    finally:
        guardian.kill_all()
        if orders["scratch"]:
            shutil.rmtree(orders["scratch"], ignore_errors=True)


if __name__ == "__main__":
    main()
