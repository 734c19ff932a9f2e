"""What an adapter says about a program that starts its trainer's ranks, and torchrun, which is every trainer's."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from raytuner.command.flags import Flags
from raytuner.command.launchers import LauncherSyntax
from raytuner.core.candidate import Candidate
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.invocation import Invocation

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
    commands = ("torchrun", "tune run", "-m torch.distributed.run", "-m torch.distributed.launch")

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
