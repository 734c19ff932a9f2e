"""The keys of a job that only this package reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytuner.job.schema import Job
from raytuner.job.splitting import (
    max_memory_mib,
    strategy_settings,
)
from raytuner.store.entries import ConversionEntry


@dataclass(frozen=True)
class PaddleSettings:
    mode: str
    """The strategy's name, which may be one of Paddle's modes."""
    run_cmd: Mapping[str, Any]
    sharding_overlap: Mapping[str, Any]
    invalid_strategy: tuple[str, ...]
    schedule_prior: tuple[str, ...]
    needs_baseline: bool
    memory_tool: str | None
    memory_tool_limit_mib: float | None
    estimated_num_gpus: int | None
    step_time_label: str | None
    conversion: ConversionEntry | None
    history_to_resume: str | None


def paddle_settings(job: Job) -> PaddleSettings:
    mode, keys = strategy_settings(job).name, job.search_algo.conversion
    conversion = None
    # A replica's step time needs no conversion, as it is already that of the large cluster.
    if mode == "dp_estimation" and job.metric_cfg.maximize:
        conversion = ConversionEntry(
            job.metric_cfg.name or "metric",
            bandwidths_gb_s=list(keys.comm_bw) if keys.step_time else [],
            gradients_gb=(int(keys.model_size_b) or keys.model_size_b) * (6 if keys.amp else 4),
            tokens_per_sample=None if keys.need_unify else job.model_cfg.max_seq_length or 2048,
        )
    return PaddleSettings(
        mode=mode,
        run_cmd=job.run_cmd,
        sharding_overlap=job.search_algo.sharding_overlap,
        invalid_strategy=job.invalid_strategy,
        schedule_prior=job.schedule_prior,
        needs_baseline=job.need_baseline,
        # The rows of a customize job are run as they are.
        memory_tool=None if mode == "customize" else job.memory_estimation_tool,
        memory_tool_limit_mib=max_memory_mib(job),
        estimated_num_gpus=job.search_algo.estimated_num_gpus,
        step_time_label=keys.step_time,
        conversion=conversion,
        history_to_resume=job.resume_csv_file_path,
    )
