"""Renders the command of one layout, and tells which differences between layouts the trainer can see in it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raytuner.command.config_files import ConfigFile
from raytuner.command.placeholders import filled_command, filled_trial_args, layout_values, passed_names, typos
from raytuner.command.rendered import Command, Purpose, unescape_late
from raytuner.command.sources import CommandSettings
from raytuner.core.axis_table import AXES, AXIS_BY_NAME, built_in_axis, is_inert
from raytuner.core.candidate import Candidate
from raytuner.core.errors import logger


class CommandEditor(ABC):
    """Puts a layout into the command by other means than placeholders, as a framework or Paddle's run_cmd does."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.files: list[ConfigFile] = []
        """The user's files that it has read."""
        self.obstacles: list[str] = []
        """A message for each thing that must be mended before a trial can run."""
        self.missing_files: list[str] = []
        """The same for files and variables that are not on this machine. They may be where the job is to run."""
        self.passed_names: set[str] = set()
        """The values of a layout that it hands to the trainer."""
        self.cpu_env: dict[str, str] = {}
        """The variables that the command needs only on logical GPUs."""

    @abstractmethod
    def edit(self, command: Command, candidate: Candidate) -> Command: ...

    def removed_settings(self, candidate: Candidate) -> list[str]:
        """The user's flags and keys that the real training's command lacks in this layout."""
        return []

    def cautions(self, winner: Candidate) -> list[str]:
        """What the user should know before training with this layout."""
        return []

    def variant(self, candidate: Candidate) -> str:
        """Any part of the edit that does not follow from `passed_names`, as text by which to tell commands apart."""
        return ""


class CommandBuilder:
    def __init__(self, settings: CommandSettings, editors: Sequence[CommandEditor] = ()) -> None:
        self.settings = settings
        self.editors = editors
        self.cwd = settings.working_directory
        self.is_per_node, self.has_pipe = settings.starts_own_ranks, settings.has_pipe
        problems = (message for editor in editors for message in (*editor.obstacles, *editor.missing_files))
        self.obstacles = [f"{settings.file}: {message}" for message in problems]
        """A plan shows these as warnings. They are errors for whatever launches the command."""
        self.warnings = [*(each for editor in editors for each in editor.warnings), *self.obstacles, *typos(settings)]
        self.passed_names = passed_names(settings).union(*(editor.passed_names for editor in editors))
        """The values of a layout that reach the trainer."""
        self.cpu_env = {name: value for editor in editors for name, value in editor.cpu_env.items()}

    def render(self, candidate: Candidate, purpose: Purpose = Purpose.TRIAL, steps: int | None = None) -> Command:
        """`steps` is the length of a trial that is to be longer than usual."""
        steps = 0 if purpose is Purpose.TRAINING else steps or self.settings.trial_steps
        command = replace(filled_command(self.settings, candidate, steps), purpose=purpose)
        for editor in self.editors:
            command = editor.edit(command, candidate)
        argv = command.argv + ([] if command.is_final else filled_trial_args(self.settings, candidate, steps))
        return replace(command, argv=argv, files={name: unescape_late(text) for name, text in command.files.items()})

    def removed_settings(self, candidate: Candidate) -> list[str]:
        return [name for editor in self.editors for name in editor.removed_settings(candidate)]


def _varied_axes(candidates: Sequence[Candidate], passed: set[str]) -> list[str]:
    def is_varied(name: str) -> bool:
        if (axis := built_in_axis(name, candidates[0])) is None:
            return any(candidate.as_dict()[name] != first[name] for candidate in candidates)
        # An axis that is inert in some layouts varies only if its value differs among the others.
        values = (getattr(candidate, name) for candidate in candidates if not is_inert(axis, candidate))
        one = next(values, None)
        return any(value != one for value in values)

    first = candidates[0].as_dict()
    return [name for name in first if name not in passed and is_varied(name)]


def unseen_axes(builder: CommandBuilder, candidates: Sequence[Candidate]) -> list[str]:
    passed = builder.passed_names | {"estimated_dp_degree", "num_gpus", "nodes", "sharding_overlap"}
    if "gradient_accumulation_steps" in passed:
        passed.add("global_batch_size")
    unseen = _varied_axes(candidates, passed)
    # Trainers work out their data parallelism from the world size.
    implied = "dp_degree" if "dp_degree" in unseen or "sharding_stage" not in passed else "sharding_degree"
    return [name for name in unseen if name != implied]


def warn_of_unseen_axes(builder: CommandBuilder, candidates: Sequence[Candidate]) -> None:
    for name in unseen_axes(builder, candidates):
        logger.warning(
            f"{name} is searched but never reaches the trainer; put {{{name}}} in the command or give it a run_cmd "
            "entry. Candidates with the same command are launched once"
        )


def representatives(builder: CommandBuilder, candidates: Sequence[Candidate]) -> list[int]:
    """Of candidates that give the same command, only one is launched. This gives its position for each candidate."""
    has_twins = candidates[-1].role == "twin"
    if not has_twins and not unseen_axes(builder, candidates):
        return list(range(len(candidates)))
    passed = sorted(builder.passed_names)
    groups: dict[Any, list[int]] = {}
    for index, candidate in enumerate(candidates):
        values = layout_values(candidate)
        variants = tuple(editor.variant(candidate) for editor in builder.editors)
        seen = (candidate.num_gpus, candidate.role, variants, *(values.get(name) for name in passed))
        groups.setdefault(seen, []).append(index)
    chosen = [0] * len(candidates)
    for members in groups.values():
        plainest = min(members, key=lambda index: _distance_from_defaults(candidates[index]))
        for index in members:
            chosen[index] = plainest
    return chosen


def _distance_from_defaults(c: Candidate) -> tuple[int, ...]:
    """A trainer leaves off what it is not told of, so the layout with the fewest features describes its run best."""
    exempt = sum(count for _, count in c.refined)
    granularity = AXIS_BY_NAME["recompute_granularity"].number(c.recompute_granularity) if c.use_recompute else 0
    # Recompute that is switched on without a granularity is full.
    recompute = bool(c.use_recompute), -granularity, exempt
    optional = sum(axis.is_in_use(getattr(c, axis.name)) for axis in AXES if axis.is_optional)
    return -c.dp_degree, c.vpp_degree, *recompute, c.sharding_stage, optional
