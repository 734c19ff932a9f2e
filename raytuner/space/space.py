"""A job's valid candidates, in grid order."""

import logging
from functools import cached_property
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import job_label, max_memory_mib, strategy_name
from raytuner.errors import InputError
from raytuner.frameworks.limits import lacking_axes
from raytuner.frameworks.registry import job_framework
from raytuner.space.axes import axis_values
from raytuner.space.candidate import Candidate, identity
from raytuner.space.grid import Grid, Tally
from raytuner.space.memory_tool import tool_estimates_mib
from raytuner.space.patterns import baseline_key, is_pattern, prior_key
from raytuner.space.probes import probe_candidates
from raytuner.space.replicas import replicas_and_twins, target_job
from raytuner.space.rows import read_candidates
from raytuner.space.rules import framework_rules, job_rules

logger = logging.getLogger("raytuner")

_MOST_VALUES_EXPLAINED = 4


class Space:
    def __init__(self, candidates: list[Candidate], tally: Tally) -> None:
        self.candidates = candidates
        self.tally = tally
        self.tool_memory_mib: dict[Candidate, int] = {}
        """What the job's memory_estimation_tool said."""

    @cached_property
    def _indices(self) -> dict[tuple[Any, ...], int]:
        return {identity(candidate): index for index, candidate in enumerate(self.candidates)}

    def including(self, extra: Candidate) -> "Space":
        larger = Space([*self.candidates, extra], self.tally)
        larger.tool_memory_mib = self.tool_memory_mib
        return larger

    def index_of(self, candidate: Candidate) -> int | None:
        return self._indices.get(identity(candidate))


def build_space(job: Job) -> Space:
    """Raises InputError if no candidate is left."""
    for pattern in (*job.invalid_strategy, *job.schedule_prior):
        if not is_pattern(pattern):
            logger.warning("the pattern %r matches nothing; write terms like mp2_stage3 or pp*", pattern)
    if job.model_cfg.global_batch_size is None:
        probes = probe_candidates(job)
        return Space(probes, Tally(total=len(probes)))
    cuts_to_replicas = strategy_name(job) == "dp_estimation"
    whole = target_job(job) if cuts_to_replicas else job
    candidates, tally = read_candidates(whole, job_rules(whole)) if job.configs_csv else _enumerate(whole)
    estimates = {}
    if job.memory_estimation_tool and strategy_name(job) != "customize":
        estimates, limit_mib = tool_estimates_mib(job, candidates), max_memory_mib(job)
        candidates = [candidate for candidate in candidates if estimates[candidate] <= limit_mib]
        reason = f"your tool's estimate is above max_mem_usage = {limit_mib:g} MiB"
        tally.remove("memory_estimation_tool", reason, len(estimates) - len(candidates), rank=10**5)
    if cuts_to_replicas:
        candidates = replicas_and_twins(job, candidates, tally)
    if not candidates:
        raise InputError(f"{job_label(job)}: no valid layout is left. {_last_straw(job, tally)}")
    space = Space(candidates, tally)
    space.tool_memory_mib = estimates
    return space


def _enumerate(job: Job) -> tuple[list[Candidate], Tally]:
    grid = Grid(job, axis_values(job), job_rules(job))
    candidates = grid.candidates()
    if candidates:
        _warn_of_dropped_values(job, candidates)
    if job.schedule_prior:
        candidates.sort(key=prior_key(job.schedule_prior))
    if job.need_baseline:
        candidates.sort(key=baseline_key)
    return candidates, grid.tally


def _last_straw(job: Job, tally: Tally) -> str:
    rule = tally.last_rule or ""
    message = f"The rule {rule} removed the last of them: {tally.reasons[rule]}."
    if rule == "gpu_count" and job.dp_degree is None:
        message += " An axis that the job leaves out is 1; `dp_degree: auto` takes up the other GPUs."
    return message


def _has_effect(candidate: Candidate, axis: str) -> bool:
    if axis == "recompute_granularity":
        return bool(candidate.use_recompute)
    return axis != "sharding_stage" or candidate.sharding_degree > 1


def _warn_of_dropped_values(job: Job, candidates: list[Candidate]) -> None:
    values = axis_values(job)
    framework = job_framework(job)
    lacking = set(lacking_axes(job, framework).values()) if framework else set()
    reasons = {rule.name: rule.reason for rule in framework_rules(job)}
    for axis in values:
        listed = getattr(job, axis)
        if listed == "auto" and f"no_{axis}" in lacking and len(values[axis]) > 1:
            # `pin` writes auto for every axis that the job leaves out.
            if not job.pin:
                logger.warning("%s is not searched: rule no_%s: %s", axis, axis, reasons[f"no_{axis}"])
            continue
        if axis == "sharding_degree" and framework and listed == "auto" and len(values[axis]) > 1:
            _warn_of_barred_sharding(job, values, candidates, set(reasons))
        if listed is None or (listed == "auto" and axis != "recompute_granularity"):
            continue
        present = {getattr(c, axis) for c in candidates if _has_effect(c, axis)}
        if not present:
            if listed not in ((1,), (0,), ("full",)):
                needs = "sharding_degree above 1" if axis == "sharding_stage" else "use_recompute"
                logger.warning("%s has no effect, as no candidate has %s", axis, needs)
            continue
        wanted = listed if isinstance(listed, tuple) else values[axis] if listed != "auto" else ()
        dropped = [value for value in wanted if value not in present]
        for value in dropped[:_MOST_VALUES_EXPLAINED]:
            logger.warning("%s %s is in no candidate: %s", axis, value, _why_absent(job, values, axis, value))
        if rest := dropped[_MOST_VALUES_EXPLAINED:]:
            logger.warning("%s: also in no candidate: %s", axis, ", ".join(map(str, rest)))
    for name, custom_axis in job.custom_search_dim.items():
        present = {value for c in candidates for key, value in c.custom if key == name}
        if dropped := [value for value in custom_axis.value if value not in present]:
            logger.warning("%s: your constraints leave no candidate with %s", name, dropped)
    if job.refined_recompute and not any(count for c in candidates for _, count in c.refined):
        logger.warning("refined_recompute has no effect, as no candidate has pp above 1 and full recompute")


def _warn_of_barred_sharding(
    job: Job, values: dict[str, tuple[Any, ...]], candidates: list[Candidate], rule_names: set[str]
) -> None:
    """A framework that lacks the stages asked for would otherwise leave a search without sharding, unremarked."""
    if all(c.sharding_degree == 1 for c in candidates):
        grid = Grid(
            job, values | {"sharding_degree": tuple(d for d in values["sharding_degree"] if d > 1)}, job_rules(job)
        )
        if not grid.candidates() and (rule := grid.tally.last_rule) in rule_names:
            logger.warning("no candidate is sharded: rule %s: %s", rule, grid.tally.reasons[str(rule)])


def _why_absent(job: Job, values: dict[str, tuple[Any, ...]], axis: str, value: Any) -> str:
    pinned = values | {axis: (value,)}
    if axis == "sharding_stage":
        pinned["sharding_degree"] = tuple(degree for degree in values["sharding_degree"] if degree > 1)
    elif axis == "recompute_granularity":
        pinned["use_recompute"] = (True,)
    grid = Grid(job, pinned, job_rules(job))
    if grid.candidates() or not grid.tally.last_rule:
        return "it has no effect on the layouts that are left"
    return f"rule {grid.tally.last_rule}: {grid.tally.reasons[grid.tally.last_rule]}"
