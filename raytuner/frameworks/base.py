"""What an adapter says about its trainer."""

from collections.abc import Iterable, Mapping
from enum import IntEnum, auto
from typing import Any, ClassVar

from raytuner.core.candidate import Candidate
from raytuner.core.speed_setting import Setting
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.launcher import Launcher, Ranks
from raytuner.frameworks.training import Training, usual_training
from raytuner.job.schema import Job
from raytuner.logs.formats import LogStyle
from raytuner.model.traits import TrainerTraits
from raytuner.space.rules import Rule

_CACHE_ARGUMENTS = (
    *("cache_dir", "data_cache_path", "data_cache_dir", "dataset_cache_dir", "model_cache_dir", "hf_cache_dir"),
    *("dataset_prepared_path", "tokenized_path"),
)


class Evidence(IntEnum):
    """How surely a command is a trainer's, weakest first."""

    ARGUMENT = auto()
    """It has an argument that only this trainer takes."""
    NAME = auto()
    """Its script or its subcommand has the usual name."""
    SOURCE = auto()
    """Its script imports the trainer."""
    MODULE = auto()
    """It runs one of the trainer's own modules."""


class Framework:
    """The adapter for one trainer. It is made without arguments and keeps no state."""

    axes: ClassVar[dict[str, Any]] = {}
    """Each axis that the trainer has, with the selector that searches it fully. A list bars all other values."""
    example_command: ClassVar[str] = ""
    example_flags_for_experts: ClassVar[str] = ""
    """What `init` adds to that for a mixture of experts."""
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
    launchers: ClassVar[tuple[Launcher, ...]] = ()
    """The trainer's own programs that start its ranks."""

    def recognize_command(self, call: Invocation) -> Fact | None:
        """For `init`: the `Evidence` that the command is this trainer's, with where it was found."""
        return None

    def read_training(self, call: Invocation, ranks: Ranks) -> Training:
        """What the user's command trains on these ranks. This one reads the names that many trainers share."""
        training = usual_training(call.arguments, ranks)
        training.state_objective(call.arguments, call.words, call.source)
        return training

    def load_training(self, call: Invocation, ranks: Ranks) -> Training | None:
        """For `init` alone, and in place of `read_training`, where the trainer's own code has to be run to tell."""
        return None

    def trainer_traits(self, call: Invocation) -> TrainerTraits:
        """How this command holds memory and overlaps communication.

        It is asked of the user's command, and again of the command that `configure` makes for each kind of layout.
        """
        return usual_traits(call.job)

    def oldest_releases(self, call: Invocation) -> Mapping[str, str]:
        """By package, the oldest release that the adapter supports. An older one gets a warning."""
        return {}

    def constraints(self, call: Invocation) -> Iterable[Rule]:
        """The trainer's own rules. `call` is the command as the user wrote it."""
        return ()

    def settings(self, call: Invocation) -> Iterable[Setting]:
        """The trainer's speed settings, for a job with the key `settings`. `call` is the command as it was written."""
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

    def cache_folders(self, call: Invocation) -> Iterable[str]:
        """Those that isolated trials have to share. This one gives the arguments that many trainers have for them."""
        facts = filter(None, map(call.arguments.get, _CACHE_ARGUMENTS))
        return [fact.value for fact in facts if isinstance(fact.value, str) and not {"$", "{"} & {*fact.value}]

    def cpu_environment(self, call: Invocation) -> Mapping[str, str]:
        """The variables without which this command, written for GPUs, would not train as one job under `--cpu`."""
        return {}

    def cautions(self, call: Invocation, layout: Candidate) -> Iterable[str]:
        """Warnings to show if this layout wins, as about checkpoints. `call` is the command as the user wrote it."""
        return ()


def usual_traits(job: Job) -> TrainerTraits:
    # Without a command, the job's keys are all that there is to go by.
    return TrainerTraits(follows_the_job=not job.command, context_stage=int(job.sharding_stage != (0,)))
