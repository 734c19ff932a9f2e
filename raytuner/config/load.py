"""From a file, and overrides, to a validated Job."""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from raytuner.config.documents import read_document
from raytuner.config.ready_made import ready_made_jobs
from raytuner.config.schema import AXES, OPTIONAL_AXES, CustomAxis, Job, Section
from raytuner.config.settings import limit_is_in_gib
from raytuner.errors import InputError, did_you_mean
from raytuner.frameworks.registry import BUILT_IN, find_framework, source_file

logger = logging.getLogger("raytuner")

_MOST_PROBLEMS_SHOWN = 10


def load_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Job:
    """Reads a job from a JSON or YAML file, a ready-made job's name, or a mapping with the same keys.

    `overrides` replaces keys, as `--set` does: `{"nodes": 2, "model_cfg.num_layers": 8}`.
    Raises InputError for a bad job; warnings go to the `raytuner` logger.
    """
    path = None if isinstance(source, Mapping) else _job_file(source)
    label = str(path or "job")
    data = read_document(path) if path else copy.deepcopy(source)
    if not isinstance(data, Mapping):
        raise InputError(f"{label}: a job holds keys such as model_cfg, but this is a {type(data).__name__}")
    unknown: list[tuple[str, list[str]]] = []
    data = _tidy(data, Job, label, "", unknown)
    for key, value in (overrides or {}).items():
        _override(data, key, value)
    data = _tidy(data, Job, label, "", unknown)
    for key, known in unknown[: 5 * _MOST_PROBLEMS_SHOWN]:
        hint = did_you_mean(key.rpartition(".")[2], known)
        logger.warning("%s: the key %r is unknown and ignored%s", label, key, hint)
    _apply_pins(data, label)
    job = _validate(data, path, label)
    if job.framework:
        job = _validate(_with_framework(data, job, label), path, label)
    elif job.uneven_pipeline:
        raise InputError(f"{label}: uneven_pipeline needs a framework that can split the layers unevenly")
    _warn_of_guesses(job, label)
    if job.num_gpus and not job.gpus_per_node and job.num_gpus % (job.nodes or 1) == 0:
        job = job.model_copy(update={"gpus_per_node": job.num_gpus // (job.nodes or 1)})
    return job


def _job_file(source: str | os.PathLike[str]) -> Path:
    path = Path(source)
    if os.path.lexists(path) and not path.is_dir():
        return path
    jobs = ready_made_jobs()
    if str(source) not in jobs and str(source) == path.name and path.suffix not in (".json", ".yaml", ".yml"):
        raise InputError(
            f"{source}: no such file{did_you_mean(source, jobs)}. The ready-made jobs are {', '.join(jobs)}"
        )
    return jobs.get(str(source), path)


def _validate(data: Mapping[str, Any], path: Path | None, label: str) -> Job:
    try:
        return Job.model_validate({**data, "source": path})
    except ValidationError as error:
        problems = [f"{label}: {_describe(problem)}" for problem in error.errors()[:_MOST_PROBLEMS_SHOWN]]
        raise InputError("\n".join(problems)) from None


def _with_framework(data: Mapping[str, Any], job: Job, label: str) -> dict[str, Any]:
    """The user's keys, laid over the framework's defaults."""
    name = str(job.framework)
    try:
        framework = find_framework(name, job)
    except InputError as error:
        raise InputError(f"{label}: {str(error).removeprefix(f'{label}: ')}") from None
    if job.uneven_pipeline and not framework.has_uneven_pipeline:
        raise InputError(f"{label}: uneven_pipeline: {name} has no uneven pipeline stages; remove the key")
    keys = _laid_over(data, framework.defaults)
    metric = job.metric_cfg
    if (style := framework.log_style) and metric.name in (None, style.metric, style.steps_metric):
        direction = "Maximize" if style.maximize else "Minimize"
        keys = _laid_over(keys, {"metric_cfg": {"name": style.metric, "OptimizationDirection": direction}})
    if file := source_file(name, job):
        # Trials run in another working directory.
        keys["framework"] = f"{file}:{name.rpartition(':')[2]}"
    elif name.lower() in BUILT_IN:
        keys["framework"] = name.lower()
    return keys


def _laid_over(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    keys = {**defaults, **given}
    for key in given.keys() & defaults.keys() - {*AXES, *OPTIONAL_AXES}:
        if isinstance(given[key], Mapping) and isinstance(defaults[key], Mapping):
            keys[key] = _laid_over(given[key], defaults[key])
    return keys


def _tidy(
    data: Mapping[Any, Any], section: type[Section], label: str, prefix: str, unknown: list[Any]
) -> dict[str, Any]:
    """Spells known keys as the schema does, drops nulls, and moves unknown keys to `unknown`."""
    known = {name.lower(): name for name in section.model_fields if name != "source"}
    tidy: dict[str, Any] = {}
    for key, value in data.items():
        name = known.get(str(key).strip().lower())
        if name is None:
            if key != "$schema":
                unknown.append((f"{prefix}{key}", list(known.values())))
            continue
        if name in tidy:
            raise InputError(f"{label}: the key {prefix}{name} appears twice; keep one")
        annotation = section.model_fields[name].annotation
        inner = [t for t in (annotation, *get_args(annotation)) if isinstance(t, type) and issubclass(t, Section)]
        if inner == [CustomAxis] and isinstance(value, Mapping):
            value = {
                axis: _tidy(spec, CustomAxis, label, f"{name}.{axis}.", unknown) if isinstance(spec, Mapping) else spec
                for axis, spec in value.items()
            }
        elif inner and isinstance(value, Mapping):
            value = _tidy(value, inner[0], label, f"{prefix}{name}.", unknown)
        if value is not None:
            tidy[name] = value
    return tidy


def _override(data: dict[str, Any], dotted_key: str, value: Any) -> None:
    *parents, last = dotted_key.split(".")
    for parent in parents:
        if parent == "search_algo" and isinstance(data.get(parent), str):
            data[parent] = {"name": data[parent]}
        data = data.setdefault(parent, {})
        if not isinstance(data, dict):
            raise InputError(f"cannot set {dotted_key}: {parent} holds a value, not keys")
    data[last] = value


def _apply_pins(data: dict[str, Any], label: str) -> None:
    pins, custom = data.get("pin"), data.get("custom_search_dim")
    if not pins or not isinstance(pins, Mapping):
        return
    for axis in AXES:
        data.setdefault(axis, "auto")
    for axis, value in pins.items():
        if axis in (*AXES, *OPTIONAL_AXES):
            data[axis] = value
        elif isinstance(custom, dict) and axis in custom:
            custom[axis] = [value]
        else:
            raise InputError(f"{label}: pin: {axis!r} is not an axis{did_you_mean(axis, (*AXES, *OPTIONAL_AXES))}")


def _describe(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{key} is missing; add it" + (", with num_layers" if key == "model_cfg" else "")
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key}: expected keys and values, got a {type(problem['input']).__name__}"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def _warn_of_guesses(job: Job, label: str) -> None:
    metric = job.metric_cfg
    if metric.name and not metric.OptimizationDirection:
        guess = "Maximize" if metric.maximize else "Minimize"
        logger.warning("%s: metric_cfg.OptimizationDirection is missing; taking %s", label, guess)
    if limit_is_in_gib(job):
        logger.warning("%s: max_mem_usage %g is taken as GiB; write it in MiB", label, job.max_mem_usage)
    if job.search_algo.name == "gbs" and job.model_cfg.global_batch_size:
        logger.warning("%s: the batch size is given, so it is not probed; set it to auto for that", label)
    if job.schedule_mode and job.schedule_mode.lower() not in ("memory", "performance"):
        logger.warning("%s: schedule_mode %r is not 'performance', so it means memory", label, job.schedule_mode)
