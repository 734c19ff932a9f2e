"""The programs that start their own ranks, of trainers that have no adapter."""

from collections.abc import Mapping

from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.launcher import Launcher, Ranks, Torchrun


class ColossalAi(Launcher):
    name, commands = "colossalai", ("colossalai run",)

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        """With a list of hosts it would start the other nodes through ssh, so its torchrun is told of them instead."""
        options, meeting = call.launcher, call.rendezvous
        options.remove("--host", "-H", "--hostfile", "--include", "--exclude", "--num_nodes")
        self.set_options(call, nproc_per_node=ranks.per_node, master_port=meeting["master_port"])
        if ranks.nodes > 1:
            own = f"nnodes={ranks.nodes},node_rank={meeting['node_rank']},master_addr={meeting['master_addr']}"
            self.set_options(call, extra_launch_args=",".join(filter(None, [options.get("--extra_launch_args"), own])))

    def resources(self, call: Invocation) -> Mapping[str, Fact | None]:
        path = call.launcher.get("--hostfile")
        hosts = (call.text(path) or "").split() if path else (call.launcher.get("--host", "-H") or "").split(",")
        nodes = (
            Fact(call.launcher.get("--num_nodes"), "--num_nodes").whole()
            or Fact(len([*filter(None, hosts)]), "the hosts").whole()
        )
        return {**super().resources(call), "nodes": nodes}


class Composer(Launcher):
    name, commands = "composer", ("composer",)
    switches = ("-v", "--verbose", "-m", "--module-mode", "-c", "--command-mode")

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        call.launcher.remove("-n", "--base_rank")
        self.set_options(call, nproc=ranks.per_node, world_size=ranks.total, **call.rendezvous)

    def resources(self, call: Invocation) -> Mapping[str, Fact | None]:
        per_node, total = (
            Fact(call.launcher.get(*flags), flags[0]).whole() for flags in (("--nproc", "-n"), ("--world_size",))
        )
        nodes = per_node and total and Fact(total.value // per_node.value, "--world_size").whole()
        return {"gpus_per_node": per_node, "nodes": nodes}


class Deepy(Launcher):
    """GPT-NeoX's. It takes all its options from the config files, and counts the visible GPUs."""

    name, commands, is_trainer = "deepy.py", ("deepy.py",), True

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        return


class TuneRun(Torchrun):
    """torchtune's. It starts ranks only if it has an option of torchrun's, which a recipe for one device refuses."""

    name, commands, takes_all_gpus = "tune run", ("tune run",), False

    def standalone_options(self, ranks: Ranks) -> list[str]:
        return super().standalone_options(ranks) if ranks.total > 1 else []

    def is_placed(self, call: Invocation, ranks: Ranks) -> bool:
        return super().is_placed(call, ranks) and (ranks.total == 1 or call.launcher.has("--nproc-per-node"))


OTHER_LAUNCHERS = (ColossalAi(), Composer(), Deepy(), TuneRun())
