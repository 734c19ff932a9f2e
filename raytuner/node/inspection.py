"""What `raytuner doctor` finds on one machine."""

import contextlib
import os
import platform
import shutil
import socket
import subprocess
from dataclasses import dataclass, field
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

import pynvml

from raytuner.core.errors import RunError
from raytuner.job.settings import Isolation
from raytuner.node.gpus import Gpu, find_gpus, is_amd, of_main_model, visible_devices
from raytuner.node.isolation import NO_FENCE, available_fence

_PACKAGES = ("raytuner", "ray", "torch")
_LEAST_SHARED_MEMORY_MIB = 1024
_CONTAINER_LIMIT_S = 15


class Problem(NamedTuple):
    what: str
    fix: str


@dataclass(frozen=True)
class Needs:
    """What a job's command needs on every node."""

    program: str = ""
    search_path: str | None = None
    cwd: str = ""
    files: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    """Those whose releases should be the same on all nodes."""
    isolation: Isolation | None = None
    container_python: tuple[str, ...] = ()
    """The words that start Python in the command's container."""


@dataclass
class NodeFindings:
    host: str
    gpus: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    fence: str | None = None
    notes: list[str] = field(default_factory=list)


def inspect_node(needs: Needs, wants_gpus: bool) -> NodeFindings:
    findings = NodeFindings(socket.gethostname(), versions={"Python": platform.python_version()})
    for package in (*_PACKAGES, *needs.packages):
        with contextlib.suppress(metadata.PackageNotFoundError):
            findings.versions[package] = metadata.version(package)
    if wants_gpus:
        _inspect_gpus(findings)
    if needs.isolation:
        _inspect_fence(findings, needs.isolation, needs.cwd)
    findings.problems += [*filter(None, [pyarrow_problem()]), *_shared_memory_problems(), *_command_problems(needs)]
    return findings


def _inspect_fence(findings: NodeFindings, isolation: Isolation, cwd: str) -> None:
    """The two writes are tried on the file system that trials run on."""
    if isolation.is_by_engine:
        findings.fence = "the container's read-only mounts"
        return
    findings.fence = available_fence(isolation.starts_containers, cwd if os.access(cwd, os.W_OK) else None)
    if findings.fence is None:
        fix = "enable Landlock or user namespaces; until then, check the outputs in the commands that `plan` shows"
        findings.problems.append(Problem(f"trials cannot be kept off your files, as {NO_FENCE}", fix))


def _inspect_gpus(findings: NodeFindings) -> None:
    try:
        if not is_amd():
            pynvml.nvmlInit()
            findings.versions["driver"] = pynvml.nvmlSystemGetDriverVersion()
        gpus = find_gpus(visible_devices())
    except pynvml.NVMLError as error:
        fix = "check the driver with nvidia-smi, and give a container its GPUs; without any, pass --cpu"
        fix = (
            "this machine has an AMD driver; install amdsmi from its ROCm release" if Path("/dev/kfd").exists() else fix
        )
        findings.problems.append(Problem(f"NVML does not work: {error}", fix))
        return
    except RunError as error:
        findings.problems.append(Problem(str(error), "correct or unset CUDA_VISIBLE_DEVICES"))
        return
    findings.gpus = [f"{gpu.name}, {gpu.memory_mib / 1024:.0f} GiB" for gpu in gpus]
    if not gpus:
        findings.problems.append(Problem("no GPU is visible", "unset CUDA_VISIBLE_DEVICES, or ask Slurm for GPUs"))
    if len({gpu.uuid for gpu in gpus}) < len(gpus):
        findings.problems.append(Problem("CUDA_VISIBLE_DEVICES names one GPU twice", "list each GPU once"))
    findings.problems += [_busy(gpu) for gpu in of_main_model(gpus) if gpu.is_busy()]
    if others := [gpu.name for gpu in gpus if gpu not in of_main_model(gpus)]:
        findings.notes.append(f"{', '.join(others)} will not be used, as a search keeps to one model of GPU")
    if any(gpu.index is None for gpu in gpus):
        findings.notes.append("its GPUs are MIG slices, so a trial can use only one")


def _busy(gpu: Gpu) -> Problem:
    pids = [*map(str, gpu.process_ids())]
    owners = f" (process {', '.join(pids)})" if pids else ""
    name = gpu.uuid if gpu.index is None else gpu.index
    return Problem(
        f"GPU {name} already holds {gpu.held_mib():,.0f} MiB{owners}",
        "wait for that work, or leave the GPU out of CUDA_VISIBLE_DEVICES",
    )


def pyarrow_problem() -> Problem | None:
    """Ray Tune needs pyarrow, and takes its failure to import for a missing install of itself."""
    try:
        import_module("pyarrow")
    except ImportError as error:
        return Problem(f"pyarrow, which Ray Tune needs, cannot be imported: {error}", "run pip install 'pyarrow<26'")
    return None


def _shared_memory_problems() -> list[Problem]:
    free_mib = shutil.disk_usage("/dev/shm").free / 2**20 if Path("/dev/shm").is_dir() else 0
    if free_mib >= _LEAST_SHARED_MEMORY_MIB:
        return []
    what = f"/dev/shm has {free_mib:,.0f} MiB free, and NCCL, data loaders and Ray all use it"
    return [Problem(what, "give the container --shm-size=16g, or mount a memory volume there")]


def _command_problems(needs: Needs) -> list[Problem]:
    if not needs.program:
        return []
    if not Path(needs.cwd).is_dir():
        return [Problem(f"the working directory {needs.cwd} does not exist", "make it on every node, or set cwd")]
    program = str(Path(needs.cwd, needs.program)) if os.sep in needs.program else needs.program
    problems = [
        Problem(f"{name} is not in {needs.cwd}", "correct the command or cwd, or put the file there")
        for name in needs.files
        if not Path(needs.cwd, name).exists()
    ]
    if not shutil.which(program, path=needs.search_path):
        problems.insert(
            0, Problem(f"the program {needs.program!r} was not found", "activate the trainer's environment first")
        )
    elif needs.container_python:
        problems += filter(None, [_container_problem(needs)])
    return problems


def _container_problem(needs: Needs) -> Problem | None:
    words = [*needs.container_python, "-c", "pass"]
    try:
        subprocess.run(words, cwd=needs.cwd, input=b"", capture_output=True, timeout=_CONTAINER_LIMIT_S, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"it took too long").decode(errors="replace").split()
        fix = "check that the engine runs, that the image is on this node, and that it has python3"
        return Problem(f"Python does not start in the command's container: {' '.join(said)[-300:]}", fix)
    return None
