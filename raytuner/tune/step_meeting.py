"""How the tasks of a Slurm step find task 0's Ray where there is no srun, as in a container: by a file."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from raytuner.core.errors import RunError
from raytuner.store.entries import digest
from raytuner.tune import slurm_node
from raytuner.tune.connection import environment, has_head_ended

_PREFIX = ".raytuner-meeting-"
_WAIT_LIMIT_S, _STALE_AFTER_S = 600, 3600
_OF_ONE_STEP = ("JOB_ID", "STEP_ID", "RESTART_COUNT", "SRUN_COMM_PORT")
"""A job that is requeued keeps its number, but has another count of restarts, and its srun has another port."""


class StepMeeting:
    def __init__(self, folder: Path) -> None:
        """All tasks have to see `folder`."""
        name = digest([os.environ.get(f"SLURM_{name}") for name in _OF_ONE_STEP])
        self.path, self._has_invited = folder.absolute() / f"{_PREFIX}{name}", False

    def invite(self, node_arguments: list[str], variables: dict[str, str]) -> None:
        """The variables hold the cluster's token."""
        self._has_invited = True
        self._write({"arguments": node_arguments, "variables": variables})

    def withdraw(self) -> None:
        self.path.unlink(missing_ok=True)

    def call_off(self) -> None:
        """Lets the other tasks go if task 0 ends without having needed them."""
        if not self._has_invited:
            with contextlib.suppress(RunError):
                self._write({})

    def join(self) -> None:
        """Offers this node to task 0's search, and returns when that has ended."""
        deadline = time.monotonic() + _WAIT_LIMIT_S
        while (invitation := self._read()) is None or (invitation and has_head_ended(invitation["arguments"][0])):
            if time.monotonic() > deadline:
                raise RunError(
                    f"{socket.gethostname()} found no word from task 0 in {self.path.parent}. All nodes have to share "
                    "that folder; mount it in the container, and name it with --out"
                )
            time.sleep(0.2)
        if invitation:
            with environment(invitation["variables"]):
                slurm_node.main(*invitation["arguments"])

    def _write(self, invitation: dict[str, Any]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            for path in self.path.parent.glob(f"{_PREFIX}*"):
                with contextlib.suppress(OSError):
                    if path == self.path or time.time() - path.stat().st_mtime > _STALE_AFTER_S:
                        path.unlink()
            with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                json.dump(invitation, file)
        except OSError as error:
            raise RunError(f"cannot write to {self.path.parent}: {error.strerror}; choose another --out") from None

    def _read(self) -> dict[str, Any] | None:
        """A file of another user's could lead this node to their Ray, which would then run their code as us."""
        with contextlib.suppress(OSError, ValueError):
            # Listing the folder makes NFS forget that the file was missing.
            if self.path in self.path.parent.iterdir():
                with self.path.open() as file:
                    status = os.fstat(file.fileno())
                    if status.st_uid == os.getuid() and not status.st_mode & 0o077:
                        return dict(json.load(file))
        return None
