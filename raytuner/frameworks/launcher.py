"""The programs that start a trainer's ranks: what an adapter says about one, torchrun, and what a command asks for."""

import re
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from raytuner.command.flags import Flags
from raytuner.command.launchers import LauncherSyntax, programs_of
from raytuner.command.wrappers import split_at_container, split_wrappers
from raytuner.core.candidate import Candidate
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.invocation import Invocation, launcher_of

_RENDEZVOUS_OPTIONS = ("--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf")


class Ranks(NamedTuple):
    """Those that a command runs on."""

    nodes: int
    per_node: int

    @property
    def total(self) -> int:
        return self.nodes * self.per_node


def ranks_of(layout: Candidate) -> Ranks:
    return Ranks(layout.nodes, layout.num_gpus // layout.nodes)


class Launcher(LauncherSyntax):
    """It is made without arguments and keeps no state. Unless a subclass says otherwise, it has torchrun's options."""

    switches: ClassVar[tuple[str, ...]] = (
        *("--no-python", "--standalone", "--run-path", "--use-env", "--virtual-local-rank", "-m", "--module"),
    )
    takes_all_gpus: ClassVar[bool] = True
    """If it is given no number of ranks."""

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        """Tells it how many ranks to start, and where they meet. `is_final` marks the real training."""
        options = self.options(call)
        options.remove(*_RENDEZVOUS_OPTIONS)
        if not is_final:
            # These would hide the rank that prints the metric, or a failure.
            options.remove("--local-ranks-filter", "--redirects", "-r", "--tee", "-t", "--log-dir", "--max-restarts")
        self.set_options(call, nproc_per_node=ranks.per_node, nnodes=ranks.nodes, **call.rendezvous)

    def resources(self, call: Invocation) -> Mapping[str, Fact | None]:
        """What the user's command asks it for: `nodes`, and `gpus_per_node` or else the `gpus` of all nodes."""
        flags = {"nodes": "--nnodes", "gpus_per_node": "--nproc_per_node"}
        return {key: Fact(self.options(call).get(flag), flag).whole() for key, flag in flags.items()}

    def standalone_options(self, ranks: Ranks) -> list[str]:
        """What the best command needs in a user's shell, and a trial takes from its environment."""
        return []

    def default_config(self, call: Invocation) -> str | None:
        """The file that it reads unasked. That belongs to the machine, so stored results do not depend on it."""
        return None

    def options(self, call: Invocation) -> Flags:
        return call if self.is_trainer else call.launcher

    def set_options(self, call: Invocation, *switches: str, **values: object) -> None:
        """They go first, as `-m` has to stay the last option. Among a trainer's arguments they go to the end."""
        options = self.options(call)
        options.remove(*(f"--{name}" for name in values))
        place = len(options.words) if self.is_trainer else 0
        options.words[place:place] = [*(f"--{name}={value}" for name, value in values.items()), *switches]


class Torchrun(Launcher):
    name = "torchrun"
    commands: ClassVar[tuple[str, ...]] = ("torchrun", "-m torch.distributed.run", "-m torch.distributed.launch")

    def standalone_options(self, ranks: Ranks) -> list[str]:
        meeting = [f"--{name.replace('_', '-')}={{{name}}}" for name in ("master_addr", "master_port", "node_rank")]
        return [f"--nproc-per-node={ranks.per_node}", *[f"--nnodes={ranks.nodes}", *meeting] * (ranks.nodes > 1)]

    def is_placed(self, call: Invocation, ranks: Ranks) -> bool:
        """torchrun takes from the environment what its flags leave open, so only a wrong flag needs an edit."""
        right = {"--nproc-per-node": str(ranks.per_node), "--nnodes": str(ranks.nodes)}
        right |= {f"--{name}": value for name, value in call.rendezvous.items()} | dict.fromkeys(
            _RENDEZVOUS_OPTIONS, ""
        )
        return all(call.launcher.get(flag) == value for flag, value in right.items() if call.launcher.has(flag))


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
    gpus = gpus or _counted(variable("CUDA_VISIBLE_DEVICES")) or _counted(variable("HIP_VISIBLE_DEVICES"))
    container = split_at_container(words)[1]
    for given in container.values("--gpus")[-1:] if container else ():
        count, listed = (Fact(text, "the container's --gpus") for text in (given, given.partition("device=")[2]))
        gpus = gpus or count.whole() or _counted(listed)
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
    per_task, in_all, tasks = (
        Fact((options.get(*flags) or "").rpartition(":")[2], f"Slurm's {flags[0]}").whole()
        for flags in (("--gpus-per-task",), ("--gpus", "-G"), ("--ntasks", "-n"))
    )
    count, per_node = (
        nodes.value if nodes else 1,
        Fact(options.get("--ntasks-per-node", "--tasks-per-node"), "Slurm's --ntasks-per-node").whole(),
    )
    if per_task and not gpus:
        gpus = per_task._replace(
            value=per_task.value * (per_node.value if per_node else max(tasks.value // count, 1) if tasks else 1)
        )
    gpus = gpus or (in_all and in_all._replace(value=max(in_all.value // count, 1))) or per_node
    return {key: fact for key, fact in {"nodes": nodes, "gpus_per_node": gpus}.items() if fact}
