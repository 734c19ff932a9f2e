"""From a Job to its search engine. This is where a framework and Paddle's modes hand the space what they know."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from raytuner.command.visibility import representatives
from raytuner.core.errors import InputError
from raytuner.core.history import History, Objective
from raytuner.frameworks.registry import job_framework
from raytuner.frameworks.trainer_rules import trainer_rules
from raytuner.frameworks.traits import trainer_traits
from raytuner.job.paths import JobFile
from raytuner.job.schema import Job
from raytuner.job.settings import SpaceSettings
from raytuner.job.splitting import (
    cluster_request,
    limits_of,
    metric_of,
    require_job,
    space_settings,
    strategy_settings,
    with_batch,
    with_cluster,
)
from raytuner.node.gpus import with_local_gpus
from raytuner.paddle.batch_probes import ProbeStrategy, batch_found, probe_space
from raytuner.paddle.conversion import projection
from raytuner.paddle.grid_orders import BaselineStrategy, in_paddles_order
from raytuner.paddle.memory_tool import without_too_large
from raytuner.paddle.mode_settings import PaddleSettings, paddle_settings
from raytuner.paddle.patterns import forbidding_rules, warn_of_bad_patterns
from raytuner.paddle.replicas import ReplicaStrategy, replica_space, target_nodes
from raytuner.search.availability import Availability
from raytuner.search.engine import Phase, SearchEngine
from raytuner.search.strategies import Strategy
from raytuner.space.current_layout import current_candidate
from raytuner.space.rule_book import RuleBook, TrainerRules
from raytuner.space.space import Space, build_space, require_candidates
from raytuner.store.earlier_results import read_source
from raytuner.store.folder import OutputFolder
from raytuner.wiring.command_setup import command_builder

logger = logging.getLogger("raytuner")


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
