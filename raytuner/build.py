"""A job's parts, each put together once and then handed to the packages that do the work."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from raytuner.command.builder import CommandBuilder, CommandEditor
from raytuner.command.launcher_editor import LauncherEditor
from raytuner.command.launchers import split_command
from raytuner.command.output_guard import OutputGuard
from raytuner.command.visibility import representatives
from raytuner.command.wrappers import runnable
from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.frameworks.adaptation import FrameworkEditor
from raytuner.frameworks.registry import BUILT_IN, find_framework, job_framework, source_file
from raytuner.frameworks.trainer_rules import trainer_rules
from raytuner.frameworks.traits import trainer_traits
from raytuner.job.reader import read_keys, validate, warn_of_guesses
from raytuner.job.schema import Job
from raytuner.job.settings import JobFile, SpaceSettings
from raytuner.job.splitting import (
    cluster_request,
    command_settings,
    limits_of,
    metric_of,
    require_job,
    space_settings,
    strategy_settings,
    with_batch,
    with_cluster,
    without_sampler,
)
from raytuner.logs.averaging import Averaging
from raytuner.logs.formats import LogFormat
from raytuner.node.gpus import with_local_gpus
from raytuner.paddle.batch_probes import ProbeStrategy, batch_found, probe_space
from raytuner.paddle.dp_estimation import ReplicaStrategy, projection, replica_space, target_nodes
from raytuner.paddle.memory_tool import without_too_large
from raytuner.paddle.mode_settings import PaddleSettings, paddle_settings
from raytuner.paddle.patterns import BaselineStrategy, forbidding_rules, in_paddles_order, warn_of_bad_patterns
from raytuner.paddle.run_cmd import RunCmdEditor
from raytuner.results.history import History, Objective
from raytuner.search.availability import Availability
from raytuner.search.engine import Phase, SearchEngine
from raytuner.search.strategies import Strategy
from raytuner.space.given_layouts import current_candidate
from raytuner.space.rules import RuleBook, TrainerRules
from raytuner.space.space import Space, build_space, require_candidates
from raytuner.store.earlier_results import read_source
from raytuner.store.folder import OutputFolder

logger = logging.getLogger("raytuner")


def command_builder(job: Job, for_launch: bool = False) -> CommandBuilder:
    command, framework = runnable(command_settings(job)), job_framework(job)
    settings = command.settings
    own_values = tuple((name, axis.value[0]) for name, axis in job.custom_search_dim.items())
    example = Candidate(custom=own_values, refined=tuple((op, 0) for op in job.refined_recompute))
    editors: list[CommandEditor] = [LauncherEditor(command, example)]
    editors += [FrameworkEditor(without_sampler(job), settings, framework, example)] if framework else []
    editors.append(RunCmdEditor(settings, paddle_settings(job)))
    guard = OutputGuard(settings, CommandBuilder(replace(settings, trial_args=()), editors).render(example))
    return CommandBuilder(settings, [*editors, guard], for_launch)


def log_format(job: Job) -> LogFormat:
    metric, framework = job.metric_cfg, job_framework(job)
    step_time_label = job.search_algo.conversion.step_time
    own = LogFormat(metric.name or "", metric.pattern, job.oom_patterns, job.builtin_oom_patterns, step_time_label)
    own = replace(own, given_averaging=Averaging(metric.maximize, job.warmup_steps, metric.running_average))
    return own.in_style(framework.log_style if framework else None)


def check_launchable(job: Job) -> None:
    if not job.command:
        raise InputError(f"{JobFile(job.source)}: no command; add the key `command`, or end the line with -- COMMAND")
    if not job.metric_cfg.name:
        raise InputError(
            f"{JobFile(job.source)}: metric_cfg.name is missing; give the label of the speed figure in your "
            "trainer's log, and try it with `raytuner check-log`"
        )


def check_program_exists(builder: CommandBuilder) -> None:
    """Only meaningful where the trials run on this machine."""
    program = builder.settings.words[0]
    where = str(builder.cwd / program) if os.sep in program else program
    if "{" not in program and not shutil.which(where, path=builder.settings.env.get("PATH")):
        hint = "; start a script as `python script.py`" if program.endswith(".py") else ""
        raise InputError(f"the command's program {program!r} was not found or is not executable{hint}")


def scripts_of(builder: CommandBuilder) -> tuple[str, ...]:
    """The files that the command's program is given to run, as far as they are known before a trial."""
    words = split_command([*builder.settings.words]).script[:2]
    return tuple(word for word in words if word.endswith((".py", ".sh")) and "{" not in word)


def warn_of_command(builder: CommandBuilder, on_cpu: bool, is_local: bool) -> None:
    """Before trials or rehearsals are launched. `is_local` if that will be on this machine."""
    for warning in builder.warnings:
        logger.warning("%s", warning)
    for name in scripts_of(builder) if is_local else ():
        if not ((builder.cwd / name).exists() or shutil.which(name, path=builder.settings.env.get("PATH"))):
            logger.warning("%s is not in %s, so trials may fail; correct the command, or set cwd", name, builder.cwd)
    if on_cpu and builder.cpu_env:
        logger.warning(
            "the command is written for GPUs, so under --cpu it is run with %s. Sharded layouts may then run "
            "unsharded, and the best command needs that variable too if it is to train on the CPU",
            " ".join(f"{name}={value}" for name, value in builder.cpu_env.items()),
        )


def with_gpus_detected(job: Job) -> Job:
    """Looks at this machine only if the job does not say how many GPUs it has."""
    return job if require_job(job).gpus_per_node else with_cluster(job, with_local_gpus(cluster_request(job)))


def search_engine(job: Job, say: Callable[[str], None] | None = None, own_folder: Path | None = None) -> SearchEngine:
    """`say` is told which earlier results were taken. Those in `own_folder` are left for the run to resume."""
    limits, paddle = limits_of(job), paddle_settings(job)
    warn_of_bad_patterns((*paddle.invalid_strategy, *paddle.schedule_prior))
    ranked_by = projection(paddle.conversion) if paddle.conversion else None
    history = History(Objective(metric_of(job), limits.winner_memory_mib, ranked_by), task_limit=limits.trials)
    phase = _probing_phase(job) if job.model_cfg.global_batch_size is None else _searching_phase(job, paddle)
    for path in dict.fromkeys(
        JobFile(job.source).find("earlier_results", name).resolve() for name in job.earlier_results
    ):
        if own_folder and path == own_folder.resolve() and OutputFolder.at(path).journal.exists():
            raise InputError(f"{path} is this run's own output folder; choose another --out, or leave it out of --from")
        source = read_source(path, phase.space.settings, history.objective.metric)
        for measurement in source.taken:
            history.add(measurement)
        if say or source.passed_over or not source.taken:
            (say or logger.warning)(source.summary())
    has_speeds = any(each.metric for each in history.from_elsewhere)
    if has_speeds and not any(each.seconds_per_step for each in history.from_elsewhere):
        (say or logger.warning)(
            f"The name {history.objective.metric.name!r} gives no unit by which to convert the earlier speeds, so only "
            "their memory is used."
        )
    return SearchEngine(phase, history, strategy_settings(job))


def job_space(job: Job) -> SpaceSettings:
    """The settings of the job's space, with what is known of its trainer."""
    return space_settings(job, trainer_traits(job))


def rule_book(job: Job, settings: SpaceSettings) -> RuleBook:
    framework = job_framework(job)
    trainer = trainer_rules(job, framework) if framework else TrainerRules()
    return RuleBook(settings, trainer, forbidding_rules(job.invalid_strategy))


# A Search can be pickled, so a Phase gets only functions of this module, and no closures.
def _probing_phase(job: Job) -> Phase:
    def rules_for_batch(batch: int) -> RuleBook:
        return rule_book(with_batch(job, batch), replace(settings, global_batch_size=batch))

    settings = job_space(job)
    space = probe_space(settings, rules_for_batch, has_framework=bool(job.framework))
    all_distinct = partial(range, len(space.candidates))
    return Phase(space, all_distinct, strategy=ProbeStrategy, next_phase=partial(_phase_after_probes, job))


def _phase_after_probes(job: Job, history: History) -> Phase | None:
    if (batch := batch_found(history)) is None:
        return None
    try:
        return _searching_phase(with_batch(job, batch), paddle_settings(job))
    except InputError as error:
        raise InputError(f"the probes found a global batch size of {batch}, but: {error}") from None


def _searching_phase(job: Job, paddle: PaddleSettings) -> Phase:
    settings, current = job_space(job), None
    if paddle.mode == "dp_estimation":
        # On the large cluster, sharding stands in for all data parallelism.
        large = job.model_copy(update={"nodes": target_nodes(settings, paddle), "dp_degree": None})
        layouts = _valid_layouts(job_space(large), rule_book(large, job_space(large)), paddle)
        require_candidates(space := replica_space(layouts, settings, has_twins=bool(paddle.sharding_overlap)))
    else:
        rules = rule_book(job, settings)
        require_candidates(space := _valid_layouts(settings, rules, paddle))
        current = current_candidate(settings, rules, space.candidates[0]) if settings.current_layout else None
        if current and space.index_of(current) is None:
            space = replace(space, candidates=[*space.candidates, current])
    same_commands = partial(_representatives, job, space)
    return Phase(space, same_commands, current, paddle.mode == "customize", _paddle_strategy(settings, paddle))


def _representatives(job: Job, space: Space) -> Sequence[int]:
    # Without a command there is no telling what the trainer sees.
    return representatives(command_builder(job), space.candidates) if job.command else range(len(space.candidates))


def _valid_layouts(settings: SpaceSettings, rules: RuleBook, paddle: PaddleSettings) -> Space:
    space = build_space(settings, rules)
    if not settings.layouts_csv:
        space = in_paddles_order(space, paddle)
    if paddle.memory_tool and paddle.memory_tool_limit_mib:
        space = without_too_large(space, paddle.memory_tool, paddle.memory_tool_limit_mib)
    return space


def _paddle_strategy(
    settings: SpaceSettings, paddle: PaddleSettings
) -> Callable[[Availability, History], Strategy] | None:
    if paddle.mode == "dp_estimation":
        return ReplicaStrategy
    if paddle.mode == "grid" and paddle.needs_baseline and not settings.layouts_csv:
        return partial(BaselineStrategy, schedule_prior=paddle.schedule_prior)
    return None


def load_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Job:
    """Reads a job from a JSON or YAML file, a ready-made job's name, or a mapping with the same keys.

    `overrides` replaces keys, as `--set` does: `{"nodes": 2, "model_cfg.num_layers": 8}`.
    Raises InputError for a bad job; warnings go to the `raytuner` logger.
    """
    keys, file = read_keys(source, overrides or {})
    job = validate(keys, file)
    if job.framework:
        job = validate(_with_framework(keys, job, file), file)
    elif job.uneven_pipeline:
        raise InputError(f"{file}: uneven_pipeline needs a framework that can split the layers unevenly")
    warn_of_guesses(job)
    if job.num_gpus and not job.gpus_per_node and job.num_gpus % (job.nodes or 1) == 0:
        job = job.model_copy(update={"gpus_per_node": job.num_gpus // (job.nodes or 1)})
    return job


def _with_framework(given: Mapping[str, Any], job: Job, file: JobFile) -> dict[str, Any]:
    """The user's keys, laid over the framework's defaults."""
    name = str(job.framework)
    try:
        framework = find_framework(name, job)
    except InputError as error:
        raise InputError(f"{file}: {str(error).removeprefix(f'{file}: ')}") from None
    if job.uneven_pipeline and not framework.has_uneven_pipeline:
        raise InputError(f"{file}: uneven_pipeline: {name} has no uneven pipeline stages; remove the key")
    keys = _laid_over(given, framework.defaults)
    if (style := framework.log_style) and job.metric_cfg.name in (None, style.metric, style.steps_metric):
        direction = "Maximize" if style.maximize else "Minimize"
        keys = _laid_over(keys, {"metric_cfg": {"name": style.metric, "OptimizationDirection": direction}})
    if adapter_file := source_file(name, job):
        # The path is made absolute, as trials run in another working directory.
        keys["framework"] = f"{adapter_file}:{name.rpartition(':')[2]}"
    elif name.lower() in BUILT_IN:
        keys["framework"] = name.lower()
    return keys


def _laid_over(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    keys = {**defaults, **given}
    for key in given.keys() & defaults.keys() - AXIS_BY_NAME.keys():
        if isinstance(given[key], Mapping) and isinstance(defaults[key], Mapping):
            keys[key] = _laid_over(given[key], defaults[key])
    return keys
