"""Sees to it that a trial starts one trainer for each of its GPUs."""

from dataclasses import replace

from raytuner.command.builder import CommandEditor
from raytuner.command.draft import Draft, rendered
from raytuner.command.flags import Flags
from raytuner.command.launchers import cluster_launcher_in, other_subcommand, split_command
from raytuner.command.placeholders import filled_command
from raytuner.command.placement import MEETING_POINT, TORCHRUN_PLACEMENT, place_launcher
from raytuner.command.rendered import Command, late
from raytuner.command.sources import Sources
from raytuner.command.wrappers import Runnable, run_script_advice
from raytuner.core.candidate import Candidate
from raytuner.job.settings import CommandSettings


class LauncherEditor(CommandEditor):
    """A framework's editor places the launcher itself, so for a job with a framework this one only checks."""

    def __init__(self, command: Runnable, example: Candidate) -> None:
        super().__init__()
        settings = command.settings
        self._sources = Sources(settings)
        self._places = not settings.framework and split_command([*settings.words]).kind not in (None, "paddle")
        self.edit(filled_command(settings, example, settings.trial_steps), example, is_final=False)
        self.warnings = [*command.warnings]
        options = Draft(settings.words, self._sources).launcher
        if flag := next(filter(options.has, ("--include", "--exclude", "--gpu_ids")), None):
            self.warnings += [
                f"{flag} is left out, as raytuner places each trial; choose GPUs with `run --devices`"
            ] * (options.get(flag) != "all")
        self.obstacles = [*command.obstacles, *_obstacles(settings, self._sources)]
        self.missing_files = self._sources.missing_files()

    def edit(self, command: Command, candidate: Candidate, is_final: bool) -> Command:
        if not self._places:
            return command
        draft = Draft(command.argv, self._sources)
        if draft.launcher_name == "torchrun" and _suits(draft.launcher, candidate):
            return command
        place_launcher(draft, candidate, is_final)
        edited = rendered(draft, keep_launcher=True)
        return replace(edited, env=command.env | edited.env, steps=command.steps)

    def edit_for_one_rank(self, command: Command, candidate: Candidate) -> Command:
        return self.edit(command, Candidate(), is_final=False)


def _suits(options: Flags, layout: Candidate) -> bool:
    """torchrun takes from the environment what its flags leave open, so only a flag that is wrong needs an edit."""
    right = {"--nproc-per-node": str(layout.num_gpus // layout.nodes), "--nnodes": str(layout.nodes)}
    right |= {f"--{name}": late(name) for name in MEETING_POINT}
    return all(options.get(flag) == right.get(flag, "") for flag in TORCHRUN_PLACEMENT if options.has(flag))


def _obstacles(settings: CommandSettings, sources: Sources) -> list[str]:
    kind = split_command([*settings.words]).kind
    if settings.launcher == "per_rank" and kind not in (None, "paddle"):
        return [f"{kind} starts the ranks itself, so each GPU would get several trainers; remove `launcher: per_rank`"]
    if subcommand := other_subcommand([*settings.words]):
        return [f"`{subcommand}` does not train, so it has no layout to tune; give the command that trains"]
    if (script := sources.script) is None or settings.launcher:
        return []
    advice = run_script_advice(settings.words)
    if launcher := cluster_launcher_in(script.text or ""):
        return [f"{script.name} calls {launcher}, which would start trainers outside a trial's GPUs; {advice}"]
    gpus = settings.constants.get("gpus_per_node")
    if gpus and (ranks := script.ranks_per_node) and ranks != gpus:
        return [f"{script.name} starts {ranks} trainers on each node, but the job has gpus_per_node {gpus}; {advice}"]
    return []
