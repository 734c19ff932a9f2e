"""Which parts of a job its stored results, and its saved plan, depend on."""

import contextlib
import os
from typing import Any

from raytuner.command.builder import CommandBuilder
from raytuner.command.config_files import paths_in
from raytuner.command.output_guard import is_output_flag, named_values
from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.documents import MAX_JSON_BYTES, read_text
from raytuner.core.errors import InputError
from raytuner.frameworks.registry import source_file
from raytuner.job.schema import Job
from raytuner.job.settings import JobFile
from raytuner.store.entries import Fingerprint, digest

_CONFIG_SUFFIXES = (".json", ".jsonnet", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin")
_SPACE_KEYS = (
    *(*AXIS_BY_NAME, "refined_recompute", "custom_search_dim", "constraints", "invalid_strategy"),
    *("use_sequence_parallel", "enable_mp_prune", "enable_pp_prune", "max_mem_usage", "buffer", "configs_csv"),
    *("narrow_auto", "nvlink_domain", "settings", "allow_numerics"),
)


def job_fingerprint(job: Job, builder: CommandBuilder) -> Fingerprint:
    # The final run's settings play no part in a trial.
    run_cmd = {key: entry for key, entry in job.run_cmd.items() if key not in ("run_best_stage", "generate_launch_cfg")}
    command = _given(
        words=job.command,
        run_cmd=run_cmd,
        overlap=job.search_algo.sharding_overlap,
        per_node=builder.is_per_node,
        framework=_framework_identity(job),
        uneven_pipeline=job.uneven_pipeline,
        trial_args=job.trial_args,
        config_edits=job.config_edits,
    )
    keys = job.metric_cfg
    metric = _given(name=keys.name, maximize=keys.maximize, pattern=keys.pattern)
    # These decide how a log is read. `per` does not, as it is applied to the stored metrics.
    reading = {"running_average": keys.running_average, "warmup_steps": job.warmup_steps}
    metric |= {key: value for key, value in reading.items() if value is not None}
    return {
        "model": digest(job.model_cfg.model_dump(exclude_defaults=True)),
        "command": digest(command),
        # Stored digests have the files of run_cmd, which is the last editor, before those of the framework.
        "trainer config files": digest([file.text for editor in reversed(builder.editors) for file in editor.files]),
        "env": digest(job.env),
        "cwd": digest(job.cwd),
        "metric": digest(metric),
        **_named_config_files(builder),
    }


def _named_config_files(builder: CommandBuilder) -> Fingerprint:
    """The settings files that the trainer reads by itself. Each is a part of its own, so that a message can name it."""
    settings, edited = builder.settings, {file.path for editor in builder.editors for file in editor.files}
    words = [*settings.words, *settings.trial_args]
    outputs = {index for index, name, _ in named_values(words) if is_output_flag(name)}
    texts = [*(word for index, word in enumerate(words) if index not in outputs), *settings.env.values()]
    parts = {}
    for name in dict.fromkeys(name for text in texts for name in paths_in(text)):
        path = builder.cwd / os.path.expanduser(name)  # noqa: PTH111
        with contextlib.suppress(OSError, InputError):
            if path.suffix.lower() in _CONFIG_SUFFIXES and path.is_file() and path.resolve() not in edited:
                parts[f"file {name}"] = digest(read_text(path, MAX_JSON_BYTES))
    return parts


def space_fingerprint(job: Job) -> Fingerprint:
    """Only a saved plan has this part, as results outlive a change of the space, but a winner does not."""
    keys = {key: getattr(job, key) for key in _SPACE_KEYS if getattr(job, key) != Job.model_fields[key].default}
    if job.custom_search_dim:
        keys["custom_search_dim"] = {name: axis.value for name, axis in job.custom_search_dim.items()}
    for key in ("configs_csv", "memory_estimation_tool"):
        if name := getattr(job, key):
            keys[key] = JobFile(job.source).find(key, name).read_bytes()
    if job.search_algo.name == "dp_estimation":
        keys["estimated_num_gpus"] = job.search_algo.estimated_num_gpus
    return {"search space": digest(keys)}


def _given(**values: Any) -> dict[str, Any]:
    """Unset keys are left out, so that a key added in a later release changes no digest."""
    return {key: value for key, value in values.items() if value}


def _framework_identity(job: Job) -> Any:
    """An adapter in a file of the user's counts by its text, wherever the file lies."""
    if job.framework and (file := source_file(job.framework, job)):
        return [job.framework.rpartition(":")[2], file.read_bytes()]
    return job.framework
