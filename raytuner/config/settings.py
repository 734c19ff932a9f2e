"""Settings that follow from a job's keys."""

import math
import os
from pathlib import Path

from raytuner.config.schema import Job
from raytuner.errors import InputError

_MAX_GPUS = 1_000_000


def require_job(job: object) -> Job:
    if not isinstance(job, Job):
        raise InputError(f"expected a Job, got a {type(job).__name__}; make one with raytuner.load_job(...)")
    return job


def job_label(job: Job) -> str:
    return str(job.source or "job")


def path_choices(job: Job, name: str) -> list[Path]:
    """Where a path in the job file may lead: beside the file, then in the working directory."""
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    folders = [job.source.absolute().parent] if job.source else []
    return [folder / path for folder in (*folders, Path.cwd())]


def find_path(job: Job, key: str, name: str) -> Path:
    choices = path_choices(job, name)
    for path in choices:
        try:
            if path.exists():
                return path
        except OSError:
            continue
    tried = " and ".join(dict.fromkeys(str(path) for path in choices))
    raise InputError(f"{job_label(job)}: {key}: {name!r} does not exist; tried {tried}")


def working_directory(job: Job) -> Path:
    return find_path(job, "cwd", job.cwd).resolve() if job.cwd else Path.cwd()


def cluster_shape(job: Job) -> tuple[int, int]:
    """Nodes, and GPUs on each."""
    nodes = job.nodes or 1
    if job.gpus_per_node is None:
        raise InputError(
            f"{job_label(job)}: the number of GPUs is unknown and none was found here; "
            "pass --gpus-per-node, or set gpus_per_node in the job file"
        )
    if nodes * job.gpus_per_node > _MAX_GPUS:
        raise InputError(f"{job_label(job)}: nodes x gpus_per_node passes the limit of {_MAX_GPUS:,} GPUs")
    return nodes, job.gpus_per_node


def strategy_name(job: Job) -> str:
    if job.search_algo.name not in (None, "gbs"):
        return str(job.search_algo.name)
    return "grid" if job.schedule_mode or job.schedule_prior or job.need_baseline else "optuna"


def performance_order(job: Job) -> bool:
    return (job.schedule_mode or "").lower() == "performance"


def limit_is_in_gib(job: Job) -> bool:
    """Paddle's estimator reads max_mem_usage as GiB. No GPU has 300 of those, and no trainer fits in 300 MiB."""
    return bool(job.memory_estimation_tool and job.buffer is None and job.max_mem_usage and job.max_mem_usage < 300)


def max_memory_mib(job: Job) -> float:
    return (job.max_mem_usage or math.inf) * (1024 if limit_is_in_gib(job) else 1)


def winner_memory_limit_mib(job: Job) -> float | None:
    """The most that the winner may use. With a buffer it must stay strictly below, as in Paddle."""
    if job.max_mem_usage is None:
        return None
    return max_memory_mib(job) if job.buffer is None else math.nextafter(job.max_mem_usage - job.buffer, 0)


def output_path(job: Job, name: str) -> Path:
    """A file that may not exist yet: where it is found, or else in the working directory."""
    choices = path_choices(job, name)
    return next((path for path in choices if os.path.exists(path)), choices[-1])  # noqa: PTH110
