"""`load_job`: a job file with the defaults of its framework."""

import os
from collections.abc import Mapping
from typing import Any

from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.errors import InputError
from raytuner.frameworks.registry import BUILT_IN, find_framework, source_file
from raytuner.job.paths import JobFile
from raytuner.job.reader import read_keys, validate, warn_of_guesses
from raytuner.job.schema import Job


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
