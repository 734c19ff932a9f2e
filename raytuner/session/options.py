"""How a run is to be made, apart from its job, and where it then writes."""

import atexit
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytuner.core.cluster import ClusterRequest
from raytuner.core.errors import logger
from raytuner.job.reader import ready_made_jobs
from raytuner.job.schema import Job
from raytuner.job.settings import Limits
from raytuner.node.slurm import Allocation, current_allocation
from raytuner.paddle.output_files import PaddleFiles
from raytuner.report.costs import CostBasis
from raytuner.store.folder import OutputFolder
from raytuner.tune.site import Site
from raytuner.tune.step_meeting import StepMeeting

RESULTS_FOLDER = Path("raytuner-results")


@dataclass
class Options:
    out: Path | None = None
    cpu: bool = False
    address: str | None = None
    devices: list[str] | None = None
    like_paddle: bool = False
    retry_failed: bool = False
    cost_basis: CostBasis = field(default_factory=CostBasis)
    callbacks: Sequence[Any] = ()
    _meeting: StepMeeting | None = field(default=None, init=False)

    @property
    def cluster_address(self) -> str | None:
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address == "local" else address or None

    def allocation(self) -> Allocation | None:
        """Any address, even `local`, takes the place of Slurm's. So do the flags of Paddle's launcher."""
        return None if self.address or os.environ.get("RAY_ADDRESS") or self.like_paddle else current_allocation()

    def site(self, cluster: ClusterRequest, limits: Limits) -> Site:
        return Site(cluster, limits, self.cpu, self.cluster_address, self.devices, self.allocation(), self._meeting)

    def is_left_to_another_task(self) -> bool:
        """Under `srun raytuner ...`, every task would take the same GPUs, so only task 0 goes on.

        In a container, the first task of each other node offers that node, and this returns when task 0 has ended.
        """
        task, allocation = os.environ.get("SLURM_PROCID", "0"), None if self.devices else self.allocation()
        if allocation is None or len(allocation.hosts) == 1:
            return False
        if allocation.is_step:
            self._meeting = StepMeeting(self.out or RESULTS_FOLDER)
            if task == "0":
                atexit.register(self._meeting.call_off)
            elif os.environ.get("SLURM_LOCALID", "0") == "0":
                self._meeting.join()
            return task != "0"
        if task == "0":
            return False
        logger.warning(
            "task %s ends, as task 0 uses the whole allocation. Leave srun out, or pass --address local "
            "if each task is to use its own node",
            task,
        )
        return True


def output_files(job: Job, options: Options) -> PaddleFiles:
    name = Path(RESULTS_FOLDER, job.source.stem if job.source else "job")
    # `ray job submit` unpacks the working directory there, and removes it some time after the job.
    is_temporary = "working_dir_files" in Path.cwd().parts
    root = options.out or (Path.home() / name if is_temporary else None)
    if options.like_paddle and job.source:
        # A ready-made job lies in the package, which is no place for results.
        job_file = Path(job.source.name) if job.source in ready_made_jobs().values() else job.source
        files = PaddleFiles.beside(job_file, root)
    else:
        files = PaddleFiles.within(OutputFolder.at(root or name))
    folder = files.folder
    if is_temporary and folder.root.is_relative_to(Path.cwd()):
        logger.warning(
            "%s lies in the job's temporary working directory; pass an absolute --out to keep it", folder.root
        )
    elif is_temporary:
        logger.warning(
            "the job's working directory is temporary; results go to %s on %s", folder.root, socket.gethostname()
        )
    if job.search_algo.name == "rule_based" and folder.journal.exists():
        # An estimate must not replace a measured winner.
        return PaddleFiles.within(OutputFolder.at(folder.root / "estimate"))
    return files
