"""What an adapter says about its trainer."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from raytuner.core.candidate import Candidate
from raytuner.frameworks.invocation import Invocation
from raytuner.logs.formats import LogStyle
from raytuner.space.rules import Rule

TRIAL_LOSS_SCALE = 1024
"""Under fp16, trainers start far higher and skip their first steps, in which Adam's state does not exist yet."""


class Framework:
    """The adapter for one trainer. It is made without arguments and keeps no state."""

    axes: ClassVar[dict[str, Any]] = {}
    """Each axis that the trainer has, with the selector that searches it fully. A list bars all other values."""
    example_command: ClassVar[str] = ""
    log_style: ClassVar[LogStyle | None] = None
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Job keys for a job that leaves them out."""
    waived_rules: ClassVar[tuple[str, ...]] = ()
    """The built-in rules that this trainer does not have."""
    has_uneven_pipeline: ClassVar[bool] = False
    uses_paddle_launcher: ClassVar[bool] = False
    prepares_data_once: ClassVar[bool] = False
    """The trainer's first run writes a cache that others must not read meanwhile, so the first trial runs alone."""
    fixed_by_script: ClassVar[Mapping[str, str]] = {}
    """The flags that no later flag can undo, each with the axis that cannot be searched if a launch script has it."""

    def oldest_releases(self, call: Invocation) -> Mapping[str, str]:
        """By package, the oldest release that the adapter supports. An older one gets a warning."""
        return {}

    def constraints(self, call: Invocation) -> Iterable[Rule]:
        """The trainer's own rules. `call` is the command as the user wrote it."""
        return ()

    def configure(self, call: Invocation, layout: Candidate) -> None:
        """Puts the layout into the command, for a trial and for the real training alike.

        In `layout`, no degree is None, and the stage is 0 exactly when the sharding degree is 1.
        `use_recompute`, `sequence_parallel` and `offload` are None where the job leaves them to the user's command.
        """
        raise NotImplementedError

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        """Makes the configured command a trial: a few logged steps that touch none of the user's output."""

    def fake_peers(self, call: Invocation, layout: Candidate) -> None:
        """Makes the trial a rehearsal, for a trainer that has settings of its own to run one rank alone."""

    def cpu_environment(self, call: Invocation) -> Mapping[str, str]:
        """The variables without which this command, written for GPUs, would not train as one job under `--cpu`."""
        return {}

    def cautions(self, call: Invocation, layout: Candidate) -> Iterable[str]:
        """Warnings to show if this layout wins, as about checkpoints. `call` is the command as the user wrote it."""
        return ()
