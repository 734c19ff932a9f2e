"""How many nodes and GPUs a command asks its launcher for."""

import os
import re
from collections.abc import Mapping

from raytuner.command.accelerate_settings import AccelerateSettings
from raytuner.command.draft import Draft, sources_of
from raytuner.command.flags import Flags
from raytuner.command.wrappers import assigned_variables, split_wrappers
from raytuner.discovery.arguments import Arguments, Fact, as_number


def stated_resources(call: Draft, words: list[str], env: Mapping[str, str]) -> dict[str, Fact]:
    """`nodes` and `gpus_per_node`, as far as they are stated. `words` is the whole command, with its wrappers."""
    variables = {**env, **assigned_variables(words)}
    if call.launcher_name in ("swift", "llamafactory"):
        variables = {name: os.environ[name] for name in ("NNODES", "NPROC_PER_NODE") if name in os.environ} | variables
    accelerate, arguments = AccelerateSettings(call), Arguments(call)
    of_srun = Flags(word for each in split_wrappers(words)[0] if each.name == "srun" for word in each.words)

    def flag(*names: str) -> Fact | None:
        return next(filter(None, (as_number(Fact(accelerate.options.get(name), name)) for name in names)), None)

    def variable(name: str) -> Fact | None:
        return as_number(Fact(variables.get(name), name))

    def of_accelerate(name: str) -> Fact | None:
        origin = f"{name} in {accelerate.path or 'the config file'}"
        return flag(f"--{name}") or as_number(Fact(accelerate.get(name), origin))

    hosts, slurm = _deepspeeds_hosts(call), slurm_resources(of_srun)
    nodes = flag("--nnodes", "--num_nodes") or hosts.get("nodes") or of_accelerate("num_machines")
    nodes = nodes or variable("NNODES") or arguments.number("trainer.num_nodes") or slurm.get("nodes")
    gpus = flag("--nproc_per_node", "--num_gpus") or hosts.get("gpus_per_node") or variable("NPROC_PER_NODE")
    if not gpus and (processes := of_accelerate("num_processes")):
        gpus = processes._replace(value=max(processes.value // (nodes.value if nodes else 1), 1))
    if not gpus and (devices := arguments.get("trainer.devices")):
        gpus = _counted(devices) if re.search(r"[,\[]", str(devices.value)) else as_number(devices)
    gpus = gpus or _counted(Fact(call.launcher.get("--gpus", "--devices"), "the launcher's devices"))
    gpus = gpus or _counted(Fact(variables.get("CUDA_VISIBLE_DEVICES"), "CUDA_VISIBLE_DEVICES"))
    found = {"nodes": nodes, "gpus_per_node": gpus or slurm.get("gpus_per_node")}
    return {key: fact for key, fact in found.items() if fact}


def _counted(devices: Fact) -> Fact | None:
    """For a list such as `0,1` or `[0, 1]`."""
    entries = re.findall(r"[\w-]+", str(devices.value or ""))
    return devices._replace(value=len(entries)) if entries and "{" not in str(devices.value) else None


def _deepspeeds_hosts(call: Draft) -> dict[str, Fact]:
    if call.launcher_name != "deepspeed":
        return {}
    path, included = call.launcher.get("--hostfile", "-H"), (call.launcher.get("--include", "-i") or "").split("@")
    slots = re.findall(r"(?m)^[^#\s]+\s+slots=(\d+)", sources_of(call).text(path)) if path else []
    found = {"nodes": Fact(len(slots), str(path)), "gpus_per_node": Fact(int(slots[0]), str(path))} if slots else {}
    if included[0]:
        found["nodes"] = Fact(len(included), "--include")
    devices = _counted(Fact(included[0].partition(":")[2], "--include"))
    return found | ({"gpus_per_node": devices} if devices else {})


def slurm_resources(options: Flags) -> dict[str, Fact]:
    """From the options of srun or sbatch."""
    attached = next((word[2:] for word in options.words if word.startswith("-N") and word[2:]), None)
    nodes = as_number(Fact(options.get("--nodes", "-N") or attached, "Slurm's --nodes"))
    gres = options.get("--gres") or ""
    counted = options.get("--gpus-per-node") or (gres.partition(",")[0] if gres.startswith("gpu") else None)
    gpus = as_number(Fact((counted or "").rpartition(":")[2], "Slurm's GPUs per node"))
    gpus = gpus or as_number(Fact(options.get("--ntasks-per-node"), "Slurm's --ntasks-per-node"))
    return {key: fact for key, fact in {"nodes": nodes, "gpus_per_node": gpus}.items() if fact}
