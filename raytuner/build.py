"""A job's parts, each put together once and then handed to the packages that do the work."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from raytuner.command.builder import CommandBuilder, representatives
from raytuner.command.config_edits import ConfigEditor
from raytuner.command.output_guard import OutputGuard
from raytuner.command.placeholders import passed_names
from raytuner.command.sources import Runnable, Sources, runnable
from raytuner.command.upload_guard import UploadGuard
from raytuner.core.axis_table import AXES
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError, logger
from raytuner.frameworks.adaptation import (
    FrameworkEditor,
    LauncherEditor,
    supplied_settings,
    trainer_rules,
    unwired_degree_rules,
)
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.base import Framework, usual_traits
from raytuner.frameworks.invocation import Invocation, command_settings
from raytuner.frameworks.launcher import Ranks, stated_resources
from raytuner.frameworks.registry import job_framework, known_launchers
from raytuner.frameworks.training import Training
from raytuner.job.chosen_settings import chosen_settings, warn_of_settings
from raytuner.job.schema import Job
from raytuner.job.settings import ChosenSettings, Isolation, JobFile, SpaceSettings
from raytuner.job.splitting import (
    cluster_request,
    limits_of,
    max_memory_mib,
    require_job,
    space_settings,
    strategy_settings,
    without_sampler,
)
from raytuner.logs.averaging import Averaging
from raytuner.logs.formats import LogFormat
from raytuner.model.traits import TrainerTraits
from raytuner.node.gpus import with_local_gpus
from raytuner.node.orders import ObserverSettings, OrderWriter
from raytuner.paddle.batch_probes import ProbeStrategy, batch_found, probe_space
from raytuner.paddle.dp_estimation import ReplicaStrategy, conversion_of, projection, replica_space, target_nodes
from raytuner.paddle.memory_tool import without_too_large
from raytuner.paddle.patterns import BaselineStrategy, forbidding_rules, in_paddles_order, warn_of_bad_patterns
from raytuner.paddle.run_cmd import RunCmdEditor
from raytuner.results.history import History, Objective
from raytuner.results.metric import Metric, may_count_micro_batches, unit_from_name
from raytuner.search.availability import Availability
from raytuner.search.engine import Phase, SearchEngine
from raytuner.search.strategies import Strategy
from raytuner.space.given_layouts import current_candidate
from raytuner.space.rules import RuleBook, TrainerRules
from raytuner.space.space import Space, build_space, require_candidates
from raytuner.store.earlier_results import read_source
from raytuner.store.folder import OutputFolder

_OBSERVED_METRICS = {True: "samples_per_second", False: "step_time_s"}
"""For a job that names none, by whether it maximizes."""
_CONTAINER = re.compile(r"\b(?:(?:apptainer|singularity) +(?:-\S+ +)*(?:exec|run)|enroot +start|bwrap)\b")
_AXES_LEFT_TO_THE_COMMAND = ("use_recompute", "offload", "sequence_parallel")
_KEYS_LEFT_TO_THE_COMMAND = (
    "precision",
    "fp32_gradients",
    "optimizer",
    "fused_loss",
    "flash_attention",
    "sequences_per_sample",
    "reference_model",
    "generator_memory_share",
)


class JobParts:
    """Each part is made on first use. A job that changes, as when its GPUs are detected, gets parts of its own."""

    def __init__(self, job: Job, is_launched: bool = False) -> None:
        """`is_launched` if raytuner itself runs the trials, and so can observe them."""
        self.job, self.file, self._is_launched = require_job(job), JobFile(job.source), is_launched
        self.framework = job_framework(job)
        self.limits = limits_of(job)

    def __reduce__(self) -> tuple[Any, ...]:
        # Rules hold closures, which cannot be pickled, and a Search can.
        return JobParts, (self.job, self._is_launched)

    def changed(self, model_cfg: dict[str, Any] | None = None, **keys: Any) -> "JobParts":
        keys["model_cfg"] = self.job.model_cfg.model_copy(update=model_cfg)
        is_same = all(getattr(self.job, key) == value for key, value in keys.items())
        return self if is_same else JobParts(self.job.model_copy(update=keys), self._is_launched)

    def with_gpus_detected(self) -> "JobParts":
        """Looks at this machine only if the job does not say how many GPUs it has."""
        return self if self.job.gpus_per_node else self.changed(**asdict(with_local_gpus(cluster_request(self.job))))

    @cached_property
    def command(self) -> Runnable:
        return runnable(command_settings(self.job, known_launchers(self.framework)))

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.command.settings)

    def call(self) -> Invocation:
        """The command as the user wrote it. Each is a new one, as an adapter may edit it while it reads."""
        return Invocation(self.job, self.command.settings.words, self.sources)

    @cached_property
    def builder(self) -> CommandBuilder:
        settings = self.command.settings
        editors = [
            LauncherEditor(without_sampler(self.job), self.command, self._example),
            *filter(None, [self._framework_editor]),
            ConfigEditor(settings),
            RunCmdEditor(settings, self.job),
        ]
        example = CommandBuilder(replace(settings, trial_args=()), editors).render(self._example)
        guards = [OutputGuard(settings, example, self.job.isolation in ("auto", "required")), UploadGuard(settings)]
        return CommandBuilder(settings, [*editors, *guards])

    @cached_property
    def isolation(self) -> Isolation | None:
        if self.job.isolation in (None, "none"):
            return None
        settings, cwd = self.command.settings, self.sources.cwd
        for name in self.job.writable:
            if cwd.resolve().is_relative_to((cwd / os.path.expanduser(name)).resolve()):  # noqa: PTH111
                raise InputError(
                    f"{self.file}: writable: {name} holds the working directory, so all of that would be unprotected; "
                    "name the folders or files below it, or set `isolation: none`"
                )
        text = " ".join([*settings.words, (self.sources.script and self.sources.script.text) or ""])
        caches = (self.framework or Framework()).cache_folders(self.call())
        is_required, container = self.job.isolation == "required", settings.container
        by_engine = bool(container and container.has_engine)
        is_descendant = not by_engine and bool(container or _CONTAINER.search(text))
        return Isolation(is_required, (*self.job.writable, *caches), is_descendant, by_engine)

    @property
    def is_timed_by_observer(self) -> bool:
        name, style = self.job.metric_cfg.name, self.framework and self.framework.log_style
        is_unlogged = name is None or bool(style and style.is_observed and name == style.metric)
        return self._is_launched and self.job.observe and is_unlogged and not self.job.metric_cfg.pattern

    def order_writer(self, logical_gpus: bool, user_env: dict[str, str] | None) -> OrderWriter:
        ends_trials = self.is_timed_by_observer and self.limits.stops_trials_early
        observer = ObserverSettings(ends_trials) if self.job.observe else None
        return OrderWriter(self.builder, self.log_format, logical_gpus, user_env, self.isolation, observer)

    @cached_property
    def log_format(self) -> LogFormat:
        job, keys = self.job, self.job.metric_cfg
        is_running_average = False if self.is_timed_by_observer else keys.running_average
        return LogFormat(
            keys.name or (_OBSERVED_METRICS[keys.maximize] if self.is_timed_by_observer else ""),
            keys.pattern,
            job.oom_patterns,
            job.builtin_oom_patterns,
            job.search_algo.conversion.step_time,
            given_averaging=Averaging(
                keys.maximize, job.warmup_steps, is_running_average, True, job.model_cfg.generation_cycle_steps or 1
            ),
            is_observed=self.is_timed_by_observer,
        ).in_style(self.framework.log_style if self.framework else None)

    @cached_property
    def metric(self) -> Metric:
        keys, style = self.job.metric_cfg, self.log_format.style
        name = self.log_format.metric or "metric"
        own_unit = style.unit if style and name.lower() == style.metric.lower() else None
        unit = own_unit or unit_from_name(name, keys.maximize)
        is_in_doubt = keys.per is None and may_count_micro_batches(name) and unit in (None, "steps/s", "s", "ms")
        return Metric(name, keys.maximize, unit, keys.per or "step", is_in_doubt)

    @property
    def batch_reaches_trainer(self) -> bool:
        """Whether a trial can be given a smaller global batch. Without a command, its caller is trusted to do that."""
        names = {"global_batch_size", "gradient_accumulation_steps", "local_batch_size"}
        if self.job.model_cfg.generation_cycle_steps:
            # A smaller batch would generate less at a time, and at another speed.
            return False
        return not self.job.command or bool(names & self.builder.passed_names)

    @cached_property
    def stated_resources(self) -> dict[str, Fact]:
        return stated_resources(self.call())

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.job.nodes or 1, self.job.gpus_per_node or 1)

    @property
    def stated_ranks(self) -> Ranks:
        """As the command states them, and otherwise as the job does."""
        stated = {key: fact.value for key, fact in self.stated_resources.items()}
        return Ranks(stated.get("nodes", self.ranks.nodes), stated.get("gpus_per_node", self.ranks.per_node))

    @cached_property
    def training(self) -> Training:
        """What the command trains on the ranks that it states, with its layout on the job's."""
        read = (self.framework or Framework()).read_training
        training = read(self.call(), self.stated_ranks)
        if self.stated_ranks != self.ranks:
            training.layout = read(self.call(), self.ranks).layout
        return training

    @cached_property
    def speed_settings(self) -> ChosenSettings:
        if not self.job.settings:
            return ChosenSettings()
        supplied = supplied_settings(self.framework, self.call) if self.framework else ()
        return chosen_settings(self.job, supplied, passed_names(self.command.settings))

    @cached_property
    def space(self) -> SpaceSettings:
        traits, training = usual_traits(self.job), Training()
        # A bad file is reported when the command is built.
        with contextlib.suppress(InputError):
            if self.framework:
                traits, training = self.framework.trainer_traits(self.call()), self.training
        facts = {key: training.model_cfg.get(key) for key in _KEYS_LEFT_TO_THE_COMMAND}
        implied = {key: fact.value for key, fact in facts.items() if fact and not fact.is_guess}
        implied |= {} if traits.has_flash_attention else {"flash_attention": False}
        unsearched = self._unsearched_values(training.layout)
        return space_settings(self.job, traits, implied, unsearched, self.speed_settings.searched)

    @cached_property
    def rules(self) -> RuleBook:
        trainer = trainer_rules(self.framework, self.call()) if self.framework else TrainerRules()
        if self.job.command and not self.framework and not self.job.run_cmd:
            trainer = unwired_degree_rules(self.call(), passed_names(self.command.settings))
        return RuleBook(self.space, trainer, forbidding_rules(self.job.invalid_strategy))

    def traits_of(self, layout: Candidate) -> TrainerTraits:
        """Those of the command that is rendered for the layout."""
        editor = self._framework_editor
        has_traits = self.framework and type(self.framework).trainer_traits is not Framework.trainer_traits
        return editor.traits(layout) if editor and has_traits and self.job.command else self.space.trainer

    def representatives(self, space: Space) -> Sequence[int]:
        # Without a command there is no telling what the trainer sees.
        return representatives(self.builder, space.candidates) if self.job.command else range(len(space.candidates))

    @cached_property
    def _framework_editor(self) -> FrameworkEditor | None:
        if self.framework is None:
            return None
        return FrameworkEditor(
            without_sampler(self.job), self.sources, self.framework, self._example, self.speed_settings.searched
        )

    @property
    def _example(self) -> Candidate:
        own_values = tuple((name, axis.value[0]) for name, axis in self.job.custom_search_dim.items())
        return Candidate(custom=own_values, refined=tuple((op, 0) for op in self.job.refined_recompute))

    def _unsearched_values(self, own_layout: dict[str, Any]) -> dict[str, Any]:
        """An axis that the job leaves out stays as the command has it, and so do the axes that only refine it."""
        job = self.job
        left = [n for n in _AXES_LEFT_TO_THE_COMMAND if getattr(job, n) is None and n not in job.custom_search_dim]
        values = {a.name: own_layout.get(a.name) for a in AXES if (a.name if a.needs not in left else a.needs) in left}
        if "use_sequence_parallel" in job.model_fields_set:
            values["sequence_parallel"] = job.use_sequence_parallel
        return values


def search_engine(
    parts: JobParts, say: Callable[[str], None] | None = None, own_folder: Path | None = None
) -> SearchEngine:
    """`say` is told which earlier results were taken. Those in `own_folder` are left for the run to resume."""
    job, limits = parts.job, parts.limits
    warn_of_bad_patterns((*job.invalid_strategy, *job.schedule_prior))
    ranked_by = projection(conversion) if (conversion := conversion_of(job)) else None
    warn_of_settings(job, parts.speed_settings)
    objective = Objective(parts.metric, limits.winner_memory_mib, ranked_by, job.allow_numerics)
    history = History(objective, task_limit=limits.trials)
    phase = _probing_phase(parts) if job.model_cfg.global_batch_size is None else _searching_phase(parts)
    for path in dict.fromkeys(parts.file.find("earlier_results", name).resolve() for name in job.earlier_results):
        if own_folder and path == own_folder.resolve() and OutputFolder.at(path).journal.exists():
            raise InputError(f"{path} is this run's own output folder; choose another --out, or leave it out of --from")
        source = read_source(path, parts.space, parts.metric)
        for measurement in source.taken:
            history.add(measurement)
        if say or source.passed_over or source.unread_columns or not source.taken:
            (say or logger.warning)(source.summary())
    has_speeds = any(each.metric for each in history.from_elsewhere)
    if has_speeds and not any(each.seconds_per_step for each in history.from_elsewhere):
        (say or logger.warning)(
            f"The name {parts.metric.name!r} gives no unit by which to convert the earlier speeds, so only "
            "their memory is used."
        )
    return SearchEngine(phase, history, strategy_settings(job))


# A Search can be pickled, so a Phase gets no closures.


def _probing_phase(parts: JobParts) -> Phase:
    space = probe_space(parts.space, lambda n: parts.changed({"global_batch_size": n}).rules, bool(parts.framework))
    all_distinct = partial(range, len(space.candidates))
    return Phase(space, all_distinct, strategy=ProbeStrategy, next_phase=partial(_phase_after_probes, parts))


def _phase_after_probes(parts: JobParts, history: History) -> Phase | None:
    if (batch := batch_found(history)) is None:
        return None
    try:
        return _searching_phase(parts.changed({"global_batch_size": batch}))
    except InputError as error:
        raise InputError(f"the probes found a global batch size of {batch}, but: {error}") from None


def _searching_phase(parts: JobParts) -> Phase:
    settings, job, current = parts.space, parts.job, None
    if job.search_algo.name == "dp_estimation":
        # On the large cluster, sharding stands in for all data parallelism.
        large = parts.changed(nodes=target_nodes(settings, job), dp_degree=None)
        layouts = _valid_layouts(large)
        require_candidates(space := replica_space(layouts, settings, has_twins=bool(job.search_algo.sharding_overlap)))
    else:
        require_candidates(space := _valid_layouts(parts))
        current = current_candidate(settings, parts.rules, space.candidates[0]) if settings.current_layout else None
        if current and space.index_of(current) is None:
            space = replace(space, candidates=[*space.candidates, current])
    strategy, is_fixed_list = _paddle_strategy(settings, job), job.search_algo.name == "customize"
    representatives = partial(parts.representatives, space)
    return Phase(space, representatives, current, is_fixed_list, strategy, traits_of=parts.traits_of)


def _valid_layouts(parts: JobParts) -> Space:
    job, space = parts.job, build_space(parts.space, parts.rules)
    if not job.configs_csv:
        space = in_paddles_order(space, job)
    # The rows of a customize job are run as they are.
    if job.memory_estimation_tool and job.search_algo.name != "customize" and (limit_mib := max_memory_mib(job)):
        space = without_too_large(space, job.memory_estimation_tool, limit_mib)
    return space


def _paddle_strategy(settings: SpaceSettings, job: Job) -> Callable[[Availability, History], Strategy] | None:
    if job.search_algo.name == "dp_estimation":
        return ReplicaStrategy
    if strategy_settings(job).name == "grid" and job.need_baseline and not settings.layouts_csv:
        return partial(BaselineStrategy, schedule_prior=job.schedule_prior)
    return None
