"""What is checked, and what is said of a job's command, before anything is launched."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from raytuner.build import JobParts
from raytuner.command.builder import CommandBuilder
from raytuner.command.containers import container_options, is_in_container, srun_line
from raytuner.command.placeholders import passed_names
from raytuner.core.errors import InputError, logger
from raytuner.frameworks.adaptation import unwired_degrees
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.training import Training
from raytuner.job.schema import Job
from raytuner.job.settings import Isolation
from raytuner.model.config_keys import model_shape
from raytuner.node.isolation import NO_FENCE
from raytuner.node.mirror import MOST_TOP_ENTRIES, can_be_mirrored

_NAMES_OF_DEGREES = {"mp_degree": "tp|tensor|mp|model.parallel", "pp_degree": "pp|pipe", "cp_degree": "cp|context"}
_SIZES = ("num_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "num_experts")


def check_launchable(parts: JobParts, needs_metric: bool = True) -> None:
    if not parts.job.command:
        raise InputError(f"{parts.file}: no command; add the key `command`, or end the line with -- COMMAND")
    style = parts.framework and parts.framework.log_style
    is_unlogged = not parts.job.metric_cfg.name or (style and style.is_observed and style.metric == parts.metric.name)
    if needs_metric and is_unlogged and not (parts.job.observe or parts.job.metric_cfg.pattern):
        raise InputError(
            f"{parts.file}: with `observe: false`, the job needs metric_cfg.name; give the label of the speed metric "
            "in your trainer's log, and try it with `raytuner check-log`"
        )
    if needs_metric and parts.job.metric_cfg.pattern and not parts.job.metric_cfg.name:
        raise InputError(f"{parts.file}: metric_cfg.name is missing; give the metric that the pattern finds a name")
    if parts.builder.obstacles:
        raise InputError(parts.builder.obstacles[0])


def check_isolation(parts: JobParts, hosts_without_fence: Callable[[Isolation], list[str]]) -> None:
    if (isolation := parts.isolation) is None:
        return
    if hosts := hosts_without_fence(isolation):
        cause = (
            "the command starts a container, and read-only mounts are not allowed"
            if isolation.starts_containers
            else NO_FENCE
        )
        problem = f"trials cannot be fenced on {', '.join(hosts[:5])}, as {cause}"
        if isolation.is_required:
            raise InputError(f"{parts.file}: isolation is required, but {problem}")
        logger.warning(f"{problem}. They run in a mirror, but can still change large files and absolute paths")
    if not can_be_mirrored(cwd := parts.builder.cwd):
        logger.warning(f"{cwd} has over {MOST_TOP_ENTRIES:,} entries, too many to mirror, so trials cannot write there")


def check_program_exists(builder: CommandBuilder) -> None:
    """Only meaningful where the trials run on this machine."""
    program = builder.settings.words[0]
    where = str(builder.cwd / program) if os.sep in program else program
    if "{" not in program and not shutil.which(where, path=builder.settings.env.get("PATH")):
        hint = "; start a script as `python script.py`" if program.endswith(".py") else ""
        raise InputError(f"the command's program {program!r} was not found or is not executable{hint}")


def scripts_of(builder: CommandBuilder) -> tuple[str, ...]:
    """The files that the command's program is given to run, as far as they are known before a trial."""
    # A container may bring its own.
    words = [] if builder.settings.container else builder.settings.parts.script[:2]
    return tuple(word for word in words if word.endswith((".py", ".sh")) and "{" not in word)


def warn_of_command(builder: CommandBuilder, on_cpu: bool, is_local: bool) -> None:
    """Before trials or rehearsals are launched. `is_local` if that will be on this machine."""
    for warning in builder.warnings:
        logger.warning("%s", warning)
    for name in scripts_of(builder) if is_local else ():
        if not ((builder.cwd / name).exists() or shutil.which(name, path=builder.settings.env.get("PATH"))):
            logger.warning("%s is not in %s, so trials may fail; correct the command, or set cwd", name, builder.cwd)
    if on_cpu and builder.cpu_env:
        logger.warning(
            "the command is written for GPUs, so under --cpu it is run with %s. Sharded layouts may then run "
            "unsharded, and the best command needs that variable too if it is to train on the CPU",
            " ".join(f"{name}={value}" for name, value in builder.cpu_env.items()),
        )


def warn_of_contradictions(parts: JobParts) -> None:
    """Where the job's own keys contradict its command."""
    # run_cmd rewrites the command in ways that are not followed here.
    if parts.job.command and not parts.job.run_cmd:
        for warning in _contradictions(parts):
            logger.warning("%s", warning)


def _contradictions(parts: JobParts) -> Iterator[str]:
    job, training, settings = parts.job, parts.training, parts.command.settings
    keys, facts = job.model_cfg, {key: fact for key, fact in training.model_cfg.items() if not fact.is_guess}
    if (batch := facts.pop("global_batch_size", None)) and batch.value != keys.global_batch_size:
        users = "The trials and the best command" if job.framework else "The rules and the estimates"
        yield (
            f"model_cfg.global_batch_size is {keys.global_batch_size or 'auto'}, but the command trains with "
            f"{batch.value}, from {batch.origin}. {users} use the job's; set it to {batch.value} to keep your "
            "training as it is"
        )
    for key, fact in (_local_shape(training, settings.working_directory) | facts).items():
        own = keys.tokens_per_sample if key == "seq_length" else getattr(keys, key)
        is_only_left_out = key not in keys.model_fields_set and (
            key not in ("lora_rank", "weight_bits") or keys.trainable_share < 1
        )
        if own != (tuple(fact.value) if isinstance(fact.value, list) else fact.value) and not is_only_left_out:
            yield (
                f"model_cfg.{key} is {'left out' if own is None else own}, but the command has {fact.value}, "
                f"from {fact.origin}; the estimates use the job's"
            )
    yield from () if job.framework else _unwired_degree_warnings(parts)
    accumulation = parts.call().arguments.number(
        "gradient_accumulation_steps", "accumulate_grad_batches", "grad_accum_steps"
    )
    if accumulation and not job.framework and job.micro_batch_size and "micro_batch_size" in passed_names(settings):
        yield (
            f"{accumulation.origin} stays at {accumulation.value} while the micro batch varies, so the global batch "
            "would differ between trials; write {gradient_accumulation_steps} in its place"
        )


def _unwired_degree_warnings(parts: JobParts) -> Iterator[str]:
    settings = parts.command.settings
    for name in unwired_degrees(parts.call(), passed_names(settings)):
        selector, usual_name = getattr(parts.job, name), rf"(?i)(?<![a-z])(?:{_NAMES_OF_DEGREES[name]})"
        is_written = settings.config_edits or re.search(usual_name, " ".join([*settings.words, *settings.env]))
        if selector == "auto" or (isinstance(selector, tuple) and min(selector) > 1 and not is_written):
            state = "not searched, as it" if selector == "auto" else f"{min(selector)}, but"
            yield (
                f"{name} is {state} never reaches the trainer. Unless the script has that degree itself, it would "
                f"only change the global batch; put {{{name}}} in the command"
            )


def _local_shape(training: Training, cwd: Path) -> dict[str, Fact]:
    """Only for a model that is a folder here, as a plan must not wait for the Hub."""
    if not training.model or training.model.is_guess or not (folder := cwd / training.model.value).is_dir():
        return {}
    try:
        shape = model_shape(str(folder))
    except InputError:
        return {}
    return {key: Fact(shape[key], f"{training.model.value}/config.json") for key in _SIZES if key in shape}


def missing_container(job: Job) -> str | None:
    """What to say if the job names a container for srun, but this process is outside it."""
    if (options := container_options(job.srun_options or ())) and not is_in_container():
        line = srun_line(options, str(job.source or "job.yaml"))
        return f"the job trains in a container, but raytuner is running outside it, and so would the trials; use {line}"
    return None
