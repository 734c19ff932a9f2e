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
import re
import runpy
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
_LOOK_INTERVAL_S = 1.0
_ENDING_LIMIT_S = 60
_DATA_INDEX = re.compile(r"(?:index|idx|indexmap\w*)\.npy$")


class Leftovers:
    """Files that a killed process would leave behind, to the harm of the user's next run.

    torch holds an empty file named `lock` open while it builds an extension, and others wait for ever for it to go.
    Megatron writes its data index in place, and takes the mere presence of the files for a finished index.
    """

    def __init__(self, removes_indexes: bool) -> None:
        self._removes_indexes = removes_indexes
        self._locks: dict[Path, tuple[int, int]] = {}
        """With each lock's inode and time, so that a later lock of someone else's is not taken for it."""
        self._indexes: set[Path] = set()

    def look(self, pids: list[int], is_being_killed: bool) -> None:
        for pid in pids:
            with contextlib.suppress(OSError):
                for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        self._note(descriptor, is_being_killed)

    def remove(self) -> None:
        for lock, mark in self._locks.items():
            with contextlib.suppress(OSError):
                if _mark(lock) == mark:
                    lock.unlink()
        for index in self._indexes:
            with contextlib.suppress(OSError):
                index.unlink()

    def _note(self, descriptor: Path, is_being_killed: bool) -> None:
        path = descriptor.readlink()
        if path.name == "lock" and not path.stat().st_size:
            if "torch_extensions" in str(path) or path.with_name("build.ninja").exists():
                self._locks[path] = _mark(path)
        elif is_being_killed and self._removes_indexes and _DATA_INDEX.search(path.name) and _is_write_only(descriptor):
            self._indexes.add(path)


def _is_write_only(descriptor: Path) -> bool:
    """A finished index is open for reading, and must stay. The mode of the link in /proc says how a file is open."""
    return descriptor.lstat().st_mode & 0o600 == 0o200


def _mark(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


class Guardian:
    def __init__(self, leftovers: Leftovers) -> None:
        self.leftovers = leftovers
        self.children: dict[int, int] = {}
        """The position of each in the orders, by its process id."""

    def start(self, processes: list[dict[str, Any]], fence: list[Any] | None) -> None:
        """A helper starts them and exits. So all share one fence, as UCX needs, and this process stays outside it."""
        pids_read, pids_write = os.pipe()
        if not (helper := os.fork()):
            try:
                _start_all(processes, fence, pids_write)
            finally:
                os._exit(0)
        for fd in (pids_write, *(process["fd"] for process in processes)):
            os.close(fd)
        with os.fdopen(pids_read) as pids:
            self.children = {int(pid): int(index) for index, pid in map(str.split, pids)}
        os.waitpid(helper, 0)
        for index in sorted({*range(len(processes))} - {*self.children.values()}):
            _report({"index": index, "code": 127, "peak_rss_kib": 0})

    def reap(self, report: bool) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if (index := self.children.pop(pid, None)) is not None and report:
                _report({"index": index, "code": os.waitstatus_to_exitcode(status), "peak_rss_kib": usage.ru_maxrss})

    def kill_all(self) -> None:
        # SIGTERM first, so that a client such as srun or docker can pass it on.
        self._signal_all(signal.SIGTERM)
        deadline = time.monotonic() + _TERM_GRACE_S
        while self.reap(report=False):
            if time.monotonic() > deadline:
                self._signal_all(signal.SIGKILL)
            time.sleep(0.01)
        self.leftovers.remove()

    def _signal_all(self, number: int) -> None:
        pids = _descendants()
        self.leftovers.look(pids, is_being_killed=True)
        for pid in pids or [-leader for leader in self.children]:
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def run_ending(ending: dict[str, Any] | None) -> None:
    if ending:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.run(**ending, **quiet, timeout=_ENDING_LIMIT_S, check=False)


def _start_all(processes: list[dict[str, Any]], fence: list[Any] | None, pids_fd: int) -> None:
    # These are held to the end, as a Popen that is dropped may reap its process.
    started: list[subprocess.Popen[bytes]] = []
    for index, process in enumerate(processes):
        try:
            if fence:
                runpy.run_path(str(Path(__file__).with_name("fence.py")))["enter"](*fence)
                fence = None
            streams = {"stdin": subprocess.DEVNULL, "stdout": process["fd"], "stderr": process["fd"]}
            place = {"env": process["env"], "cwd": process["cwd"]}
            started.append(subprocess.Popen(process["argv"], start_new_session=True, **streams, **place))
            os.write(pids_fd, f"{index} {started[-1].pid}\n".encode())
        except (OSError, ValueError) as error:
            os.write(process["fd"], f"LaunchError: cannot start the command: {error}\n".encode(errors="replace"))
    os._exit(0)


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
    guardian = Guardian(Leftovers(removes_indexes=orders["is_trial"]))
    try:
        _report({"guardian": os.getpid()})
        guardian.start(orders["processes"], orders["fence"])
        while sys.stdin not in (ready := select.select([sys.stdin, wake_read], [], [], _LOOK_INTERVAL_S)[0]):
            if not ready:
                # A rank may also be killed by its launcher or by the kernel, and then it is too late to look.
                guardian.leftovers.look(_descendants(), is_being_killed=False)
                continue
            if endings.intersection(os.read(wake_read, 4096)):
                break
            guardian.reap(report=True)
        else:
            # An owner that is still alive may want to look at the folders, and then removes them itself.
            orders["scratch"] *= sys.stdin.buffer.read(1) != b"k"
    finally:
        # An engine ends its container best while its helpers live. A client may still be making one, so it runs twice.
        for _ in range(2 if orders["ending"] else 1):
            run_ending(orders["ending"])
            guardian.kill_all()
        for folder in orders["scratch"]:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
