"""Runs an adapter over the command of each layout."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raytuner.command.builder import CommandEditor
from raytuner.command.draft import rendered
from raytuner.command.launchers import starts_own_ranks
from raytuner.command.placeholders import filled_command, passed_names
from raytuner.command.placement import place_launcher
from raytuner.command.rendered import Command
from raytuner.command.scripts import shell_line
from raytuner.command.sources import Sources
from raytuner.command.wrappers import run_script_advice
from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.candidate import Candidate
from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.trainer_rules import is_sharded
from raytuner.job.schema import Job
from raytuner.job.settings import CommandSettings


class FrameworkEditor(CommandEditor):
    def __init__(self, job: Job, settings: CommandSettings, framework: Framework, example: Candidate) -> None:
        """Raises InputError for a command that no flag can reach."""
        super().__init__()
        self._job, self._settings, self._framework = job, settings, framework
        self._is_per_node, self._sources = starts_own_ranks(settings), Sources(settings)
        self.passed_names = {*framework.axes, "global_batch_size", "gradient_accumulation_steps"}
        self.passed_names -= job.custom_search_dim.keys()
        self.prepares_data_once = framework.prepares_data_once
        self.uses_paddle_launcher = framework.uses_paddle_launcher
        if not job.command:
            return
        self._check(self._as_written())
        # One edit now reads the user's files, so that a bad one does not show up in the middle of a search.
        self.edit(filled_command(settings, example, settings.trial_steps), example, is_final=False)
        self.warnings += self._outdated_releases()
        self.cpu_env = {**framework.cpu_environment(self._as_written())}
        named = {
            name: file for name, file in self._sources.files.items() if name != self._sources.default_accelerate_config
        }
        self.files = [file for file in named.values() if file]
        self.obstacles, self.missing_files = [*self._unreachable_script()], self._sources.missing_files()

    def edit(self, command: Command, candidate: Candidate, is_final: bool) -> Command:
        return self._edited(command, candidate, is_final, is_rehearsal=False)

    def edit_for_one_rank(self, command: Command, candidate: Candidate) -> Command:
        return self._edited(command, candidate, is_final=False, is_rehearsal=True)

    def _edited(self, command: Command, candidate: Candidate, is_final: bool, is_rehearsal: bool) -> Command:
        if not command.argv:
            return command
        call = Invocation(self._job, command.argv, self._sources)
        call.trial_steps = command.steps
        layout = _spelled_out(candidate, self._job.use_sequence_parallel)
        self._framework.configure(call, layout)
        if not is_final:
            self._framework.shorten(call, layout)
        if is_rehearsal:
            self._framework.fake_peers(call, layout)
        place_launcher(call, Candidate() if is_rehearsal else layout, is_final)
        edited = rendered(call, keep_launcher=self._is_per_node)
        return replace(edited, env=command.env | edited.env, steps=command.steps)

    def cautions(self, winner: Candidate) -> list[str]:
        return [*self._framework.cautions(self._as_written(), _spelled_out(winner, self._job.use_sequence_parallel))]

    def _as_written(self) -> Invocation:
        return Invocation(self._job, self._settings.words)

    def _check(self, call: Invocation) -> None:
        if not call.words:
            raise call.error("the command has a launcher but no script")
        if shell_line(call.words):
            program = Path(call.words[0]).name
            raise call.error(f"flags cannot be set inside `{program} -c`; {run_script_advice(self._settings.words)}")

    def _outdated_releases(self) -> Iterator[str]:
        for package, oldest in self._framework.oldest_releases(self._as_written()).items():
            if (found := self._sources.version(package)) and found < tuple(map(int, oldest.split("."))):
                yield (
                    f"{package} {'.'.join(map(str, found))} is older than {oldest}, the oldest release that raytuner "
                    "supports. It may refuse the trials' flags or log no speed; upgrade it if they fail"
                )

    def _unreachable_script(self) -> Iterator[str]:
        if (script := self._sources.script) is None:
            return
        advice = run_script_advice(self._settings.words)
        # The job may hand the layout to the script by placeholders, and use the framework only to read the log.
        by_hand = (passed_names(self._settings) | self._job.run_cmd.keys()) & AXIS_BY_NAME.keys()
        if script.text is None:
            self.warnings.append(f'{script.name} is not on this machine; it has to end its training command with "$@"')
        elif not script.passes_arguments_on and not by_hand:
            yield f'{script.name} does not pass "$@" on, so every trial would run the same layout; {advice}'
        for flag, axis in self._framework.fixed_by_script.items():
            selector = getattr(self._job, axis)
            if (
                script.has(flag)
                and selector
                and axis not in by_hand
                and (not isinstance(selector, tuple) or len(selector) > 1)
            ):
                yield f"{script.name} sets {flag}, which no later flag can undo, so {axis} cannot be searched; {advice}"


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
        recompute_layers=c.recompute_layers or None,
        sequence_parallel=c.mp_degree > 1 and sequence_parallel,
    )
