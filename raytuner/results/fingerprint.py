"""What must stay the same for old results to hold. Only digests are stored, never the values."""

import hashlib
import json
from typing import Any

from raytuner.config.schema import Job
from raytuner.frameworks.registry import source_file
from raytuner.launch.command import CommandBuilder, starts_own_ranks


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _given(**values: Any) -> dict[str, Any]:
    """Unset keys are left out, so that a key added in a later release changes no digest."""
    return {key: value for key, value in values.items() if value}


def _framework_identity(job: Job) -> Any:
    """An adapter in a file of the user's counts by its text, wherever the file lies."""
    if job.framework and (file := source_file(job.framework, job)):
        return [job.framework.rpartition(":")[2], file.read_bytes()]
    return job.framework


def job_fingerprint(builder: CommandBuilder) -> dict[str, str]:
    job = builder.job
    # The final run's settings play no part in a trial.
    run_cmd = {key: entry for key, entry in job.run_cmd.items() if key not in ("run_best_stage", "generate_launch_cfg")}
    command = _given(
        words=job.command,
        run_cmd=run_cmd,
        overlap=job.search_algo.sharding_overlap,
        per_node=starts_own_ranks(job),
        framework=_framework_identity(job),
        uneven_pipeline=job.uneven_pipeline,
    )
    return {
        "model": digest(job.model_cfg.model_dump(exclude_defaults=True)),
        "command": digest(command),
        "trainer config files": digest([file.text for file in (*builder.files, *builder.framework_files)]),
        "env": digest(job.env),
        "cwd": digest(job.cwd),
        "metric": digest(
            _given(name=job.metric_cfg.name, maximize=job.metric_cfg.maximize, pattern=job.metric_cfg.pattern)
        ),
    }


def cluster_facts(cluster: dict[str, Any]) -> dict[str, Any]:
    memory_gib = cluster["gpu_memory_gib"]
    return {
        "GPU model": cluster["gpu_name"],
        # In whole GiB, as drivers differ a little in what they report.
        "GPU memory": memory_gib and round(memory_gib),
        "node count": cluster["nodes"],
        "GPU count": cluster["nodes"] * cluster["gpus_per_node"],
    }


def cluster_fingerprint(cluster: dict[str, Any]) -> dict[str, str]:
    return {part: digest(fact) for part, fact in cluster_facts(cluster).items()}


def differences(stored: dict[str, str], current: dict[str, str]) -> list[str]:
    """Parts that a later release added are not compared."""
    return [part for part, value in stored.items() if current.get(part, value) != value]
