"""Runs an adapter over the command of each layout."""

import os
from dataclasses import replace
from pathlib import Path

from raytuner.command.builder import CommandEditor
from raytuner.command.launchers import place_launcher, starts_own_ranks
from raytuner.command.placeholders import filled_command
from raytuner.command.rendered import Command
from raytuner.command.scripts import SHELLS
from raytuner.core.candidate import Candidate
from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation, Sources, rendered
from raytuner.frameworks.trainer_rules import is_sharded
from raytuner.job.schema import Job
from raytuner.job.splitting import command_settings


class FrameworkEditor(CommandEditor):
    def __init__(self, job: Job, framework: Framework) -> None:
        """Raises InputError for a command that no flag can reach."""
        super().__init__()
        settings = command_settings(job)
        self._job, self._framework, self._is_per_node = job, framework, starts_own_ranks(settings)
        self._sources = Sources(job, job.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")))
        self.passed_names = {*framework.axes, "global_batch_size", "gradient_accumulation_steps"}
        self.prepares_data_once = framework.prepares_data_once
        self.uses_paddle_launcher = framework.uses_paddle_launcher
        if not job.command:
            return
        self._check(Invocation(job, job.command))
        # One edit now reads the user's files, so that a bad one does not show up in the middle of a search.
        self.edit(filled_command(settings, Candidate(), settings.trial_steps), Candidate(), is_final=False)
        self.files = [file for file in self._sources.files.values() if file]
        self.obstacles = [
            f"the file {spelling!r} in the command does not exist in {settings.working_directory}"
            for spelling, file in self._sources.files.items()
            if file is None
        ]

    def edit(self, command: Command, candidate: Candidate, is_final: bool) -> Command:
        if not command.argv:
            return command
        call = Invocation(self._job, command.argv, self._sources)
        call.trial_steps = command.steps
        layout = _spelled_out(candidate, self._job.use_sequence_parallel)
        self._framework.configure(call, layout)
        if not is_final:
            self._framework.shorten(call, layout)
        place_launcher(call, layout, is_final)
        edited = rendered(call, keep_launcher=self._is_per_node)
        return replace(edited, env=command.env | edited.env, steps=command.steps)

    def _check(self, call: Invocation) -> None:
        program = Path(call.words[0]).name if call.words else ""
        if not program:
            raise call.error("the command has a launcher but no script")
        if call.launcher_name not in (None, "paddle") and not self._is_per_node:
            raise call.error(f"{call.launcher_name} starts the ranks itself, so set `launcher: per_node`")
        if program in SHELLS and any(word in ("-c", "-lc", "-ec") for word in call.words[1:3]):
            raise call.error(f"flags cannot be set inside `{program} -c`; give the training command itself")
        if program in SHELLS or program.endswith(".sh"):
            self.warnings.append(
                'the layout is added to the arguments of your shell script, which must end its own with "$@"'
            )


def _spelled_out(c: Candidate, always_splits_sequence: bool) -> Candidate:
    """One spelling for each layout, so that no adapter has to know the others."""
    sequence_parallel = (always_splits_sequence or None) if c.sequence_parallel is None else c.sequence_parallel
    return replace(
        c,
        dp_degree=c.dp_degree if is_sharded(c) else c.dp_degree * c.sharding_degree,
        sharding_degree=c.sharding_degree if is_sharded(c) else 1,
        sharding_stage=c.sharding_stage if is_sharded(c) else 0,
        cp_degree=c.cp_degree or 1,
        ep_degree=c.ep_degree or 1,
        recompute_granularity=(c.recompute_granularity or "full") if c.use_recompute else None,
        sequence_parallel=c.mp_degree > 1 and sequence_parallel,
    )
