"""What a job's command says of its training, and where the job's own keys contradict that."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raytuner.command.placeholders import passed_names
from raytuner.command.wrappers import runnable
from raytuner.core.errors import InputError
from raytuner.discovery.arguments import Arguments, Fact
from raytuner.discovery.batch_and_layout import Ranks, batch_and_layout
from raytuner.discovery.model_facts import model_name, shape_facts, training_facts
from raytuner.discovery.resources import stated_resources
from raytuner.frameworks.huggingface import dialect_of
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.trainer_arguments import TrainerArguments
from raytuner.job.schema import Job
from raytuner.job.splitting import command_settings
from raytuner.model.config_keys import model_shape

logger = logging.getLogger("raytuner")

_SIZES = ("num_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "num_experts")


@dataclass(frozen=True)
class Training:
    ranks: Ranks
    """As the command states them, and otherwise as the job does."""
    are_ranks_assumed: bool
    """The command has neither a number of GPUs nor a launcher that would take them all."""
    model: Fact | None
    """The name or the folder of a Hugging Face model."""
    model_cfg: dict[str, Fact]
    layout: dict[str, Any]
    """The command's own, on the job's GPUs."""
    has_even_samples: bool
    """All samples have the same length, so that no padding is counted among the tokens."""


def as_written(job: Job) -> Invocation:
    return Invocation(job, runnable(command_settings(job)).settings.words)


def read_training(job: Job) -> Training:
    arguments, call = Arguments(as_written(job)), as_written(job)
    stated = {key: fact.value for key, fact in stated_resources(call, [*(job.command or ())], job.env).items()}
    per_node = stated.get("gpus_per_node", job.gpus_per_node or 1)
    ranks = Ranks(per_node * stated.get("nodes", job.nodes or 1), per_node)
    today = batch_and_layout(job.framework, as_written(job), arguments, ranks)
    takes_all = call.launcher_name not in (None, "swift") or job.framework in ("lightning", "megatron", "deepspeed")
    are_ranks_assumed = (
        ranks.total > 1 and "gpus_per_node" not in stated and not (takes_all or arguments.has("deepspeed", "fsdp"))
    )
    on_cluster = Ranks((job.gpus_per_node or 1) * (job.nodes or 1), job.gpus_per_node or 1)
    layout = batch_and_layout(job.framework, as_written(job), arguments, on_cluster).layout
    dialect = dialect_of(call, TrainerArguments(call)) if job.framework == "huggingface" else ""
    facts = {key: fact for key, fact in today.model_cfg.items() if fact} | shape_facts(arguments, job.framework)
    facts |= {
        key: fact
        for key, fact in training_facts(arguments, job.framework, dialect).items()
        if not (fact.is_guess and key in facts)
    }
    return Training(
        ranks, are_ranks_assumed, model_name(arguments, job.framework), facts, layout, arguments.has("block_size")
    )


def warn_of_contradictions(job: Job) -> None:
    # run_cmd rewrites the command in ways that are not followed here.
    if job.command and not job.run_cmd:
        for warning in _contradictions(job, read_training(job)):
            logger.warning("%s", warning)


def _contradictions(job: Job, training: Training) -> Iterator[str]:
    keys, facts = job.model_cfg, {key: fact for key, fact in training.model_cfg.items() if not fact.is_guess}
    if (batch := facts.pop("global_batch_size", None)) and batch.value != keys.global_batch_size:
        result = (
            "The trials and the best command use the job's"
            if job.framework
            else "The rules and the estimates use the job's"
        )
        yield (
            f"model_cfg.global_batch_size is {keys.global_batch_size or 'auto'}, but the command trains with "
            f"{batch.value}, from {batch.origin}. {result}; set it to {batch.value} to keep your training as it is"
        )
    for key, fact in (_local_shape(job, training) | facts).items():
        own = keys.tokens_per_sample if key == "seq_length" else getattr(keys, key)
        is_only_left_out = key not in keys.model_fields_set and (
            key not in ("lora_rank", "weight_bits") or keys.trainable_share < 1
        )
        if own != (tuple(fact.value) if isinstance(fact.value, list) else fact.value) and not is_only_left_out:
            yield (
                f"model_cfg.{key} is {'left out' if own is None else own}, but the command has {fact.value}, "
                f"from {fact.origin}; the estimates use the job's"
            )
    settings = command_settings(job)
    accumulation = Arguments(as_written(job)).number(
        "gradient_accumulation_steps", "accumulate_grad_batches", "grad_accum_steps"
    )
    if accumulation and not job.framework and job.micro_batch_size and "micro_batch_size" in passed_names(settings):
        yield (
            f"{accumulation.origin} stays at {accumulation.value} while the micro batch varies, so the global batch "
            "would differ between trials; write {gradient_accumulation_steps} in its place"
        )


def _local_shape(job: Job, training: Training) -> dict[str, Fact]:
    """Only for a model that is a folder here, as a plan must not wait for the Hub."""
    if not training.model or not (folder := command_settings(job).working_directory / training.model.value).is_dir():
        return {}
    try:
        shape = model_shape(str(folder))
    except InputError:
        return {}
    return {key: Fact(shape[key], f"{training.model.value}/config.json") for key in _SIZES if key in shape}
