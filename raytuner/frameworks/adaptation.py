"""Applies the job's launcher and its adapter: to the command of each layout, and as rules to the space."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytuner.command.builder import CommandEditor
from raytuner.command.flags import Flags
from raytuner.command.launchers import cluster_launcher_in, container_engine_in, other_subcommand
from raytuner.command.placeholders import BRACES, filled_command, passed_names
from raytuner.command.rendered import Command, Purpose
from raytuner.command.scripts import line_end_problem, shell_line
from raytuner.command.sources import CommandSettings, Runnable, Sources
from raytuner.command.wrappers import run_script_advice, split_wrappers
from raytuner.core.axis import Axis
from raytuner.core.axis_table import AXES_IN_COLUMN_ORDER, AXIS_BY_NAME, OUTER_AXES, is_inert
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.core.speed_setting import Setting
from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation, launcher_of, removed_settings, rendered
from raytuner.frameworks.launcher import Ranks, Torchrun, ranks_of
from raytuner.job.schema import Job
from raytuner.model.traits import TrainerTraits
from raytuner.space.rules import Rule, TrainerRules


class LauncherEditor(CommandEditor):
    """Sees to it that a trial starts one trainer for each of its GPUs. For a job with a framework, it only checks."""

    def __init__(self, job: Job, command: Runnable, example: Candidate) -> None:
        super().__init__()
        settings, parts = command.settings, command.settings.parts
        self._job, self._sources = job, Sources(settings)
        self._places = not settings.framework and parts.starts_ranks
        self.edit(filled_command(settings, example, settings.trial_steps), example)
        self.warnings, options = [*command.warnings], Flags(parts.options)
        if flag := next(filter(options.has, ("--include", "--exclude", "--gpu_ids")), None):
            self.warnings += [
                f"{flag} is left out, as raytuner places each trial; choose GPUs with `run --devices`"
            ] * (options.get(flag) != "all")
        self.obstacles = [*command.obstacles, *self._obstacles(settings)]
        unset = [name for name in settings.named_variables if name not in {*settings.inherited, *settings.env}]
        self.missing_files = [f"the command needs the variable {name}; export it" for name in unset]
        self.missing_files += self._sources.missing_files()

    def edit(self, command: Command, candidate: Candidate) -> Command:
        if not self._places:
            return command
        call, ranks = Invocation(self._job, command.argv, self._sources), _ranks_to_start(command, candidate)
        if isinstance(launcher := launcher_of(call), Torchrun) and launcher.is_placed(call, ranks):
            return command
        launcher.place(call, ranks, command.is_final)
        return rendered(call, command, keep_launcher=True)

    def _obstacles(self, settings: CommandSettings) -> list[str]:
        if settings.launcher == "per_rank" and (launcher := settings.parts.launcher) and launcher.starts_ranks:
            return [
                f"{launcher.name} starts the ranks itself, so each GPU would get several trainers; "
                "remove `launcher: per_rank`"
            ]
        if problem := line_end_problem(split_wrappers(settings.words)[1], self._sources.cwd):
            return [problem]
        if subcommand := other_subcommand([*settings.words], settings.launchers):
            return [f"`{subcommand}` does not train, so it has no layout to tune; give the command that trains"]
        script, advice = self._sources.script, run_script_advice(settings.words)
        if settings.launcher:
            return []
        if name := container_engine_in(shell_line(settings.words) or (script and script.text) or ""):
            return [f"a shell starts {name}, whose container would get no ranks and outlive its trial; {advice}"]
        if script is None:
            return []
        if script.text is None and settings.container and settings.container.has_engine:
            return [
                f"{script.name} is only in the image, so it is not known whether it starts the ranks itself; mount it, "
                "or set `launcher: per_node` if it does, and `launcher: per_rank` if not"
            ]
        if name := cluster_launcher_in(script.text or ""):
            return [f"{script.name} calls {name}, which would start trainers outside a trial's GPUs; {advice}"]
        gpus = settings.constants.get("gpus_per_node")
        if gpus and (ranks := script.ranks_per_node) and ranks != gpus:
            return [
                f"{script.name} starts {ranks} trainers on each node, but the job has gpus_per_node {gpus}; {advice}"
            ]
        return []


def _ranks_to_start(command: Command, candidate: Candidate) -> Ranks:
    return Ranks(1, 1) if command.purpose is Purpose.REHEARSAL else ranks_of(candidate)


class FrameworkEditor(CommandEditor):
    def __init__(
        self, job: Job, written: Sources, framework: Framework, example: Candidate, settings: Sequence[Setting] = ()
    ) -> None:
        """Raises InputError for a command that no flag can reach."""
        super().__init__()
        self._job, self._settings, self._framework = job, written.settings, framework
        # The edits have sources of their own, as stored results depend on exactly the files that they read.
        self._written, self._sources = written, Sources(written.settings)
        self._speed_settings = settings
        self._is_per_node = self._settings.starts_own_ranks
        self.passed_names = {*framework.axes, "global_batch_size", "gradient_accumulation_steps"}
        self.passed_names |= {each.name for each in settings}
        self.passed_names -= job.custom_search_dim.keys()
        if not job.command:
            return
        self._check(call := self._as_written())
        default_config = launcher.default_config(call) if (launcher := launcher_of(call)) else None
        # One edit now reads the user's files, so that a bad one does not show up in the middle of a search.
        self.edit(filled_command(self._settings, example, self._settings.trial_steps), example)
        self.warnings += self._outdated_releases()
        self.cpu_env = {**framework.cpu_environment(self._as_written())}
        self.files = [file for name, file in self._sources.files.items() if file and name != default_config]
        self.obstacles, self.missing_files = [*self._unreachable_script()], self._sources.missing_files()

    def edit(self, command: Command, candidate: Candidate) -> Command:
        if not command.argv:
            return command
        call, layout = self._configured(candidate, command), self._spelled_out(candidate)
        if not command.is_final:
            self._framework.shorten(call, layout)
        if command.purpose is Purpose.REHEARSAL:
            self._framework.fake_peers(call, layout)
        if launcher := launcher_of(call):
            launcher.place(call, _ranks_to_start(command, candidate), command.is_final)
        return rendered(call, command, keep_launcher=self._is_per_node)

    def traits(self, candidate: Candidate) -> TrainerTraits:
        """Of the command that is really rendered for the layout, which may lack a flag of the user's."""
        return self._framework.trainer_traits(self._configured(candidate))

    def removed_settings(self, candidate: Candidate) -> list[str]:
        return [*removed_settings(self._configured(candidate))] if self._job.command else []

    def cautions(self, winner: Candidate) -> list[str]:
        return [*self._framework.cautions(self._as_written(), self._spelled_out(winner))]

    def _configured(self, candidate: Candidate, command: Command | None = None) -> Invocation:
        command = command or filled_command(self._settings, candidate, 0)
        call = Invocation(self._job, command.argv, self._sources)
        call.trial_steps = command.steps
        for setting in self._speed_settings:
            if (
                setting.write
                and (value := candidate.settings.get(setting.name, setting.reference.value)) != setting.own
            ):
                setting.write(call, value)
        self._framework.configure(call, self._spelled_out(candidate))
        return call

    def _as_written(self) -> Invocation:
        return Invocation(self._job, self._settings.words, self._written)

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

    def _spelled_out(self, c: Candidate) -> Candidate:
        """One spelling for each layout, so that no adapter has to know the others."""
        sequence_parallel = (
            (self._job.use_sequence_parallel or None) if c.sequence_parallel is None else c.sequence_parallel
        )
        return replace(
            c,
            dp_degree=c.dp_degree if c.is_sharded else c.dp_degree * c.sharding_degree,
            sharding_degree=c.sharding_degree if c.is_sharded else 1,
            sharding_stage=c.sharding_stage if c.is_sharded else 0,
            cp_degree=c.cp_degree or 1,
            ep_degree=c.ep_degree or 1,
            recompute_granularity=(c.recompute_granularity or "full") if c.use_recompute else None,
            recompute_layers=c.recompute_layers or None,
            sequence_parallel=c.mp_degree > 1 and sequence_parallel,
        )


def supplied_settings(framework: Framework, new_call: Callable[[], Invocation]) -> list[Setting]:
    """Without those that the user's command already varies by a placeholder."""

    def placeholders(call: Invocation) -> list[str]:
        return sorted(word for word in call.words if BRACES.search(word) and '"' not in word)

    def is_free(setting: Setting) -> bool:
        if own and setting.write:
            setting.write(call := new_call(), setting.options[-1].value)
            return placeholders(call) == own
        return True

    own = placeholders(new_call())
    # A bad file is reported when the command is built.
    with suppress(InputError):
        return [*filter(is_free, framework.settings(new_call()))]
    return []


def trainer_rules(framework: Framework, call: Invocation) -> TrainerRules:
    job = call.job
    # Every trainer works its data parallelism out from the number of processes.
    present = {*framework.axes, "dp_degree"}
    if "sharding_degree" in present:
        present.add("sharding_stage")
    names = [axis.name for axis in AXES_IN_COLUMN_ORDER]
    lacking = [name for name in names if name not in present and not _is_passed_by_user(job, name)]
    own = framework.constraints(call)
    return TrainerRules([*_axis_rules(job, framework, lacking), *own], framework.waived_rules, lacking)


def unwired_degrees(call: Invocation, passed: Collection[str]) -> list[str]:
    """The degrees that the trainer is not told of, although the batch that it is told of rests on them."""
    if "dp_degree" in passed or not {"gradient_accumulation_steps", "local_batch_size"} & {*passed}:
        return []
    return [name for name in ("mp_degree", "pp_degree", "cp_degree") if name not in passed and getattr(call.job, name)]


def unwired_degree_rules(call: Invocation, passed: Collection[str]) -> TrainerRules:
    """A degree with one value may be written into the script. Of several values, only the lowest can be."""
    rules = []
    for name in unwired_degrees(call, passed):
        selector = getattr(call.job, name)
        lowest = min(selector) if isinstance(selector, tuple) else getattr(selector, "min", 1)
        reason = (
            f"{name} never reaches the trainer, so above {lowest} it would only change the global batch; "
            f"put {{{name}}} in the command"
        )
        rules.append(_only(f"unwired_{name}", reason, AXIS_BY_NAME[name], [lowest]))
    return TrainerRules(rules)


def _is_passed_by_user(job: Job, axis: str) -> bool:
    """A script may have an axis that its framework lacks, such as a DeepSpeed pipeline."""
    return axis in job.run_cmd or any(f"{{{axis}}}" in str(each) for each in (job.command, job.env, job.config_edits))


def _axis_rules(job: Job, framework: Framework, lacking: list[str]) -> Iterator[Rule]:
    def is_worth_testing(axis: str) -> bool:
        """A rule on an inner axis is tested on every candidate, so it is left out where the job cannot break it."""
        return bool(AXIS_BY_NAME[axis] in OUTER_AXES or job.configs_csv or getattr(job, axis))

    name = Path(job.framework or "").name
    for axis in filter(is_worth_testing, lacking):
        reason = f"{name} has no setting for {axis}; if your script has, put {{{axis}}} in the command"
        yield _only(f"no_{axis}", reason, AXIS_BY_NAME[axis], [])
    for axis, selector in framework.axes.items():
        if isinstance(selector, list) and is_worth_testing(axis) and not _is_passed_by_user(job, axis):
            reason = f"{name} has only {axis} {', '.join(map(str, selector))}"
            yield _only(f"{axis}_values", reason, AXIS_BY_NAME[axis], selector)


def _only(name: str, reason: str, axis: Axis, values: list[Any]) -> Rule:
    allowed = {None, axis.neutral, *values}
    return Rule(name, reason, lambda c: getattr(c, axis.name) in allowed or is_inert(axis, c), axis.name)
