"""From a file, and overrides, to a validated Job."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from raytuner.core.axis_table import AXES, AXIS_BY_NAME
from raytuner.core.documents import read_document
from raytuner.core.errors import InputError, did_you_mean, logger
from raytuner.core.field_types import Section
from raytuner.job.schema import CustomAxisKeys, Job
from raytuner.job.settings import JobFile
from raytuner.job.splitting import max_memory_mib, strategy_settings

_MOST_PROBLEMS_SHOWN = 10

_PACKAGE = Path(__file__).parent.parent


def read_keys(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], JobFile]:
    """The job's keys, spelled as the schema spells them, and the file that they came from."""
    file = JobFile(None if isinstance(source, Mapping) else _job_file(source))
    label = str(file)
    data = read_document(file.path) if file.path else _copied(source)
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
    return data, file


def _copied(value: Any) -> Any:
    """Copies lists and mappings, but not the objects in them: a user's sampler must stay the user's own."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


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


def validate(keys: Mapping[str, Any], file: JobFile) -> Job:
    try:
        return Job.model_validate({**keys, "source": file.path})
    except ValidationError as error:
        problems = [f"{file}: {_describe(problem)}" for problem in error.errors()[:_MOST_PROBLEMS_SHOWN]]
        raise InputError("\n".join(problems)) from None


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
        if inner == [CustomAxisKeys] and isinstance(value, Mapping):
            specs = {axis: spec for axis, spec in value.items() if isinstance(spec, Mapping)}
            tidied = {a: _tidy(spec, CustomAxisKeys, label, f"{name}.{a}.", unknown) for a, spec in specs.items()}
            value = {**value, **tidied}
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
    for row in AXES:
        if not row.is_optional:
            data.setdefault(row.name, "auto")
    for axis, value in pins.items():
        if isinstance(custom, dict) and axis in custom:
            custom[axis] = [value]
        elif axis in AXIS_BY_NAME:
            data[axis] = value
        else:
            raise InputError(f"{label}: pin: {axis!r} is not an axis{did_you_mean(axis, AXIS_BY_NAME)}")


def _describe(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{key} is missing; add it" + (", with num_layers" if key == "model_cfg" else "")
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key}: expected keys and values, got a {type(problem['input']).__name__}"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def warn_of_guesses(job: Job) -> None:
    label, metric, strategy = JobFile(job.source), job.metric_cfg, strategy_settings(job)
    if metric.name and not metric.OptimizationDirection:
        guess = "Maximize" if metric.maximize else "Minimize"
        logger.warning("%s: metric_cfg.OptimizationDirection is missing; taking %s", label, guess)
    if max_memory_mib(job) != job.max_mem_usage:
        logger.warning("%s: max_mem_usage %g is taken as GiB; write it in MiB", label, job.max_mem_usage)
    if job.search_algo.name == "gbs" and job.model_cfg.global_batch_size:
        logger.warning("%s: the batch size is given, so it is not probed; set it to auto for that", label)
    if job.schedule_mode and job.schedule_mode.lower() not in ("memory", "performance"):
        logger.warning("%s: schedule_mode %r is not 'performance', so it means memory", label, job.schedule_mode)
    if strategy.sampler != "physics" and strategy.name != "optuna":
        logger.warning("%s: search_algo.sampler has no effect under %s; only optuna uses it", label, strategy.name)


def ready_made_jobs() -> dict[str, Path]:
    # Inside the package once installed, and beside it in a checkout.
    folder = _PACKAGE / "search_spaces" if (_PACKAGE / "search_spaces").is_dir() else _PACKAGE.parent / "search_spaces"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
