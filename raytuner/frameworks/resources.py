"""How many nodes and GPUs a command asks its launcher for."""

import re

from raytuner.command.flags import Flags
from raytuner.command.launchers import programs_of
from raytuner.command.wrappers import split_wrappers
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.invocation import Invocation, launcher_of


def stated_resources(call: Invocation) -> dict[str, Fact]:
    """`nodes` and `gpus_per_node`, as far as they are stated."""

    def variable(name: str) -> Fact:
        return Fact(call.variable(name), name)

    launcher, words = launcher_of(call), call.job.command or ()
    asked = launcher.resources(call) if launcher else {}
    wrappers = split_wrappers(words, programs_of([launcher] if launcher else []))[0]
    slurm = slurm_resources(Flags(word for each in wrappers if each.name == "srun" for word in each.words))
    nodes = asked.get("nodes") or variable("NNODES").whole() or call.arguments.number("trainer.num_nodes")
    nodes = nodes or slurm.get("nodes")
    gpus = asked.get("gpus_per_node") or variable("NPROC_PER_NODE").whole()
    if not gpus and (total := asked.get("gpus")):
        gpus = total._replace(value=max(total.value // (nodes.value if nodes else 1), 1))
    if not gpus and (devices := call.arguments.get("trainer.devices")):
        gpus = _counted(devices) if re.search(r"[,\[]", str(devices.value)) else devices.whole()
    gpus = gpus or _counted(Fact(call.launcher.get("--gpus", "--devices"), "the launcher's devices"))
    gpus = gpus or _counted(variable("CUDA_VISIBLE_DEVICES"))
    found = {"nodes": nodes, "gpus_per_node": gpus or slurm.get("gpus_per_node")}
    return {key: fact for key, fact in found.items() if fact}


def _counted(devices: Fact) -> Fact | None:
    """For a list such as `0,1` or `[0, 1]`."""
    entries = re.findall(r"[\w-]+", str(devices.value or ""))
    return devices._replace(value=len(entries)) if entries and "{" not in str(devices.value) else None


def slurm_resources(options: Flags) -> dict[str, Fact]:
    """From the options of srun or sbatch."""
    attached = next((word[2:] for word in options.words if word.startswith("-N") and word[2:]), None)
    nodes = Fact(options.get("--nodes", "-N") or attached, "Slurm's --nodes").whole()
    gres = options.get("--gres") or ""
    counted = options.get("--gpus-per-node") or (gres.partition(",")[0] if gres.startswith("gpu") else None)
    gpus = Fact((counted or "").rpartition(":")[2], "Slurm's GPUs per node").whole()
    gpus = gpus or Fact(options.get("--ntasks-per-node"), "Slurm's --ntasks-per-node").whole()
    return {key: fact for key, fact in {"nodes": nodes, "gpus_per_node": gpus}.items() if fact}
