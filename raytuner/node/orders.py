"""What the driver sends to each node to start one trial."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from raytuner.command.builder import CommandBuilder
from raytuner.command.rendered import Command, Purpose
from raytuner.core.candidate import Candidate
from raytuner.job.settings import Isolation
from raytuner.logs.formats import LogFormat


@dataclass(frozen=True)
class NodeOrders:
    """All that a node needs to run a trial, apart from its place in it."""

    command: Command
    log_format: LogFormat
    trial_dir: str
    cwd: str
    per_node: bool = False
    logical_gpus: bool = False
    user_env: dict[str, str] | None = field(default=None, repr=False)
    """The environment to build on. None means the node's own."""
    cwd_is_required: bool = False
    is_length_set: bool = False
    """The trainer is told to stop after `command.steps`."""
    may_have_fewer_ranks: bool = False
    """The job says itself that its command runs once per node, where one process may drive several GPUs."""
    isolation: Isolation | None = None
    has_terminals: bool = False
    layout: Candidate = field(default_factory=Candidate)


class ObserverSettings(NamedTuple):
    ends_trials: bool
    """It holds the trainer after the trial's last step. A log's metric may need more steps than that."""


@dataclass(frozen=True)
class OrderWriter:
    """Makes the orders for any layout of one job."""

    builder: CommandBuilder
    log_format: LogFormat
    logical_gpus: bool
    user_env: dict[str, str] | None = field(repr=False)
    isolation: Isolation | None = None
    observer: ObserverSettings | None = None

    def orders(
        self, candidate: Candidate, folder: Path, purpose: Purpose = Purpose.TRIAL, steps: int | None = None
    ) -> NodeOrders:
        command = self.builder.render(candidate, purpose, steps)
        if purpose is Purpose.TRIAL:
            # tqdm would otherwise spread each step's time over the later ones.
            command = replace(command, trial_env=command.trial_env | {"TQDM_SMOOTHING": "1"})
        if self.observer and purpose is Purpose.TRIAL:
            last_step = command.steps if self.observer.ends_trials else None
            settings = {"module": "observer", "last_step": last_step, "is_interleaved": candidate.vpp_degree > 1}
            command = replace(command, injected=settings)
        return replace(self.orders_for(command, folder), layout=candidate)

    def orders_for(self, command: Command, folder: Path) -> NodeOrders:
        settings = self.builder.settings
        env = (self.builder.cpu_env if self.logical_gpus else {}) | command.env
        return NodeOrders(
            # The files are written before the nodes fill in the rest.
            replace(command, env=env, files=command.resolve(trial_dir=folder).files),
            self.log_format,
            trial_dir=str(folder),
            cwd=str(self.builder.cwd),
            per_node=self.builder.is_per_node,
            logical_gpus=self.logical_gpus,
            user_env=self.user_env,
            cwd_is_required=settings.cwd is not None,
            is_length_set=settings.is_length_set,
            may_have_fewer_ranks=settings.launcher == "per_node" and not settings.framework,
            isolation=None if command.is_final else self.isolation,
            has_terminals=self.builder.has_pipe and not command.is_final,
        )
