"""Splits a Job into the settings of settings.py. The packages that use those never see the Job."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.cluster import Cluster, ClusterRequest
from raytuner.core.errors import InputError
from raytuner.core.speed_setting import Setting
from raytuner.job.schema import Job
from raytuner.job.settings import AxisSettings, CustomAxis, JobFile, Limits, SpaceSettings, StrategySettings
from raytuner.model.traits import TrainerTraits

_MAX_GPUS, _FEWEST_CYCLES = 1_000_000, 4
_USUAL_TRIAL_STEPS, _STEPS_AFTER_WARMUP, _USUAL_LONG_RUN_STEPS = 20, 11, 60


def require_job(job: object) -> Job:
    if not isinstance(job, Job):
        raise InputError(f"expected a Job, got a {type(job).__name__}; make one with raytuner.load_job(...)")
    return job


def cluster_request(job: Job) -> ClusterRequest:
    return ClusterRequest(job.nodes, job.gpus_per_node, job.gpu_name, job.gpu_memory_gib)


def without_sampler(job: Job) -> Job:
    """For a job that is sent to Ray's workers, as a sampler of the user's may not survive the journey."""
    return job.model_copy(update={"search_algo": job.search_algo.model_copy(update={"sampler": "physics"})})


def cluster_of(job: Job) -> Cluster:
    if job.gpus_per_node is None:
        raise InputError(
            f"{JobFile(job.source)}: the number of GPUs is unknown and none was found here; "
            "pass --gpus-per-node, or set gpus_per_node in the job file"
        )
    keys: dict[str, Any] = {field.name: getattr(job, field.name) for field in fields(Cluster)}
    keys["nodes"] = job.nodes or 1
    cluster = Cluster(**keys)
    if cluster.gpus > _MAX_GPUS:
        raise InputError(f"{JobFile(job.source)}: nodes x gpus_per_node passes the limit of {_MAX_GPUS:,} GPUs")
    return cluster


def is_length_set(job: Job) -> bool:
    return bool(job.framework) or any("{trial_steps}" in word for word in job.trial_args or ())


def trial_steps(job: Job) -> int:
    return max(_USUAL_TRIAL_STEPS, (job.warmup_steps or 0) + _STEPS_AFTER_WARMUP, _steps_of_cycles(job))


def _steps_of_cycles(job: Job) -> int:
    return _FEWEST_CYCLES * (job.model_cfg.generation_cycle_steps or 0)


def strategy_settings(job: Job) -> StrategySettings:
    keys = job.search_algo
    asks_for_an_order = job.schedule_mode or job.schedule_prior or job.need_baseline
    default = "grid" if asks_for_an_order and keys.sampler == "physics" else "optuna"
    return StrategySettings(
        # gbs only says that the batch size is probed for first. The default strategy follows.
        name=default if keys.name is None or keys.name == "gbs" else keys.name,
        sampler=keys.sampler,
        seed=keys.seed,
        stops_when_converged=keys.stop_when_converged,
        prunes_slower=keys.prune_slower,
    )


def limits_of(job: Job) -> Limits:
    memory_mib = max_memory_mib(job)
    if memory_mib and job.buffer is not None:
        # With a buffer the winner must stay strictly below the rest, as in Paddle.
        memory_mib = math.nextafter(memory_mib - job.buffer, 0)
    most_steps = max(job.confirm_steps or _USUAL_LONG_RUN_STEPS, (job.warmup_steps or 0) + _STEPS_AFTER_WARMUP)
    most_steps = max(most_steps, _steps_of_cycles(job))
    return Limits(
        trials=job.task_limit,
        winner_memory_mib=memory_mib,
        trial_s=job.max_time_per_task,
        first_trial_s=job.warmup_time or job.max_time_per_task,
        stall_s=job.max_stall_time,
        search_s=job.max_search_time,
        gpu_wait_s=job.max_wait_time,
        retries=job.max_retries,
        repeats=job.remeasure,
        confirm_steps=job.confirm_steps if job.remeasure else 0,
        long_run_steps=range(min(max((job.warmup_steps or 2) + 2, _steps_of_cycles(job)), most_steps), most_steps + 1),
        is_confirm_length_given="confirm_steps" in job.model_fields_set,
        trial_steps=trial_steps(job),
        gpu_hours=job.max_gpu_hours,
        allows_short_steps=job.short_steps,
        is_length_set=is_length_set(job),
        first_stall_s=max(3 * job.max_stall_time, job.warmup_time or 0),
        concurrent_trials=job.max_concurrent_trials,
        cluster_may_grow=job.autoscaling,
        stops_trials_early=job.early_stop,
        ambiguous_batch=job.ambiguous_batch,
    )


def max_memory_mib(job: Job) -> float | None:
    """Paddle's estimator reads max_mem_usage as GiB. No GPU has 300 of those, and no trainer fits in 300 MiB."""
    limit = job.max_mem_usage
    return limit * 1024 if limit and limit < 300 and job.memory_estimation_tool and job.buffer is None else limit


def space_settings(
    job: Job,
    trainer: TrainerTraits,
    implied_keys: Mapping[str, Any],
    unsearched: Mapping[str, Any],
    speed_settings: Sequence[Setting] = (),
) -> SpaceSettings:
    axes = AxisSettings(
        selectors={name: getattr(job, name) for name in AXIS_BY_NAME},
        custom={name: CustomAxis(axis.value, axis.prune) for name, axis in job.custom_search_dim.items()},
        refined_ops=job.refined_recompute,
        unsearched=unsearched,
        is_fastest_first=(job.schedule_mode or "").lower() == "performance",
        has_pins=bool(job.pin),
        layer_count=job.model_cfg.num_layers,
        # A Search can be pickled, and an adapter's functions cannot.
        speed_settings=tuple(replace(each, write=None) for each in speed_settings),
    )
    left_out = {key: value for key, value in implied_keys.items() if key not in job.model_cfg.model_fields_set}
    return SpaceSettings(
        file=JobFile(job.source),
        model_keys=job.model_cfg,
        implied_keys=left_out,
        trainer=trainer,
        cluster=cluster_of(job),
        axes=axes,
        global_batch_size=job.model_cfg.global_batch_size,
        constraints=job.constraints,
        caps_mp=job.enable_mp_prune,
        caps_pp=job.enable_pp_prune,
        allows_uneven_pipeline=job.uneven_pipeline,
        is_narrowed=job.narrow_auto,
        layouts_csv=job.configs_csv,
        current_layout=job.current_layout,
    )
