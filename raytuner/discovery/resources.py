"""How many nodes and GPUs a command asks its launcher for."""

from collections.abc import Mapping

from raytuner.command.accelerate_settings import AccelerateSettings
from raytuner.command.draft import Draft
from raytuner.command.flags import Flags
from raytuner.command.wrappers import assigned_variables, split_wrappers
from raytuner.discovery.arguments import Arguments, Fact, as_number


def stated_resources(call: Draft, words: list[str], env: Mapping[str, str]) -> dict[str, Fact]:
    """`nodes` and `gpus_per_node`, as far as they are stated. `words` is the whole command, with its wrappers."""
    variables, accelerate, arguments = {**env, **assigned_variables(words)}, AccelerateSettings(call), Arguments(call)
    options = accelerate.options
    slurm = slurm_resources(
        Flags(word for each in split_wrappers(words)[0] if each.name == "srun" for word in each.words)
    )

    def flag(*names: str) -> Fact | None:
        return next((as_number(Fact(options.get(name), name)) for name in names if options.get(name)), None)

    def variable(name: str) -> Fact | None:
        return as_number(Fact(variables.get(name), name))

    def of_accelerate(name: str) -> Fact | None:
        return flag(f"--{name}") or as_number(
            Fact(accelerate.get(name), f"{name} in {accelerate.path or 'the config file'}")
        )

    nodes = flag("--nnodes", "--num_nodes") or of_accelerate("num_machines") or variable("NNODES")
    nodes = nodes or arguments.number("trainer.num_nodes") or slurm.get("nodes")
    gpus = flag("--nproc_per_node", "--num_gpus") or variable("NPROC_PER_NODE") or arguments.number("trainer.devices")
    if not gpus and (processes := of_accelerate("num_processes")):
        gpus = processes._replace(value=max(processes.value // (nodes.value if nodes else 1), 1))
    lists = {"--include": options.get("--include"), "--gpus": options.get("--gpus", "--devices")}
    lists |= {"CUDA_VISIBLE_DEVICES": variables.get("CUDA_VISIBLE_DEVICES")} if call.launcher_name else {}
    for origin, devices in lists.items():
        if not gpus and devices and "{" not in devices and (origin != "--include" or ":" in devices):
            gpus = Fact(devices.partition("@")[0].count(",") + 1, origin)
    found = {"nodes": nodes, "gpus_per_node": gpus or slurm.get("gpus_per_node")}
    return {key: fact for key, fact in found.items() if fact}


def slurm_resources(options: Flags) -> dict[str, Fact]:
    """From the options of srun or sbatch."""
    attached = next((word[2:] for word in options.words if word.startswith("-N") and word[2:]), None)
    nodes = as_number(Fact(options.get("--nodes", "-N") or attached, "Slurm's --nodes"))
    gres = options.get("--gres") or ""
    counted = options.get("--gpus-per-node") or (gres.partition(",")[0] if gres.startswith("gpu") else None)
    gpus = as_number(Fact((counted or "").rpartition(":")[2], "Slurm's GPUs per node"))
    gpus = gpus or as_number(Fact(options.get("--ntasks-per-node"), "Slurm's --ntasks-per-node"))
    return {key: fact for key, fact in {"nodes": nodes, "gpus_per_node": gpus}.items() if fact}
