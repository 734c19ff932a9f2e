"""The Hugging Face Trainer: with DeepSpeed if the command has it, and otherwise with DDP and FSDP."""

import json
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, ClassVar

from raytuner.core.candidate import Candidate
from raytuner.core.rule import Rule
from raytuner.frameworks.base import Framework
from raytuner.frameworks.deepspeed import ZERO_SPANS_ALL, set_batch_and_stage, shorten_config
from raytuner.frameworks.invocation import Invocation, script_of
from raytuner.frameworks.trainer_arguments import TrainerArguments
from raytuner.frameworks.trainer_rules import is_sharded
from raytuner.logs.formats import LogStyle


class HuggingFace(Framework):
    axes: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("dp_degree", "sharding_degree", "sharding_stage", "micro_batch_size", "use_recompute"), "auto"
    )
    example_command = "python train.py --output_dir output --bf16"
    log_style = LogStyle(
        "train_tokens_per_second",
        totals=("num_input_tokens_seen", "train_runtime"),
        steps_metric="train_steps_per_second",
    )
    # FSDP lacks stage 1, which a job without the key would mean.
    defaults: ClassVar[dict[str, Any]] = {"sharding_stage": "auto"}

    def constraints(self, call: Invocation) -> Iterator[Rule]:
        arguments = TrainerArguments(call)
        yield ZERO_SPANS_ALL
        if arguments.get("deepspeed"):
            return
        if arguments.is_on("use_cpu") or call.launcher.has("--cpu"):
            reason = "on CPU the Trainer ignores FSDP and runs DDP; add --deepspeed FILE to shard"
            yield Rule("fsdp_needs_gpu", reason, lambda c: not is_sharded(c), "sharding_stage")
        reason = "FSDP has only stages 2 and 3; add --deepspeed FILE for stage 1"
        yield Rule("fsdp_stage", reason, lambda c: not is_sharded(c) or c.sharding_stage > 1, "sharding_stage")

    def configure(self, call: Invocation, layout: Candidate) -> None:
        _check_accelerate(call)
        arguments = TrainerArguments(call)
        arguments.remove("auto_find_batch_size", "per_gpu_train_batch_size")
        arguments.set(
            per_device_train_batch_size=layout.micro_batch_size,
            gradient_accumulation_steps=layout.gradient_accumulation_steps,
        )
        fsdp_recomputes = False
        if arguments.get("deepspeed"):
            if arguments.is_on("use_cpu"):
                raise call.error("the Trainer ignores DeepSpeed under --use_cpu; set DS_ACCELERATOR=cpu in its place")
            set_batch_and_stage(_settings(call, arguments, "deepspeed"), layout)
        else:
            fsdp_recomputes = _set_fsdp(call, arguments, layout)
        if layout.use_recompute is not None:
            # Every release knows the old name, and only recent ones the new.
            name = "activation" if arguments.get("activation_checkpointing") is not None else "gradient"
            arguments.remove("gradient_checkpointing")
            arguments.set(**{f"{name}_checkpointing": layout.use_recompute and not fsdp_recomputes})

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        arguments = TrainerArguments(call)
        arguments.remove("resume_from_checkpoint", "load_best_model_at_end", "push_to_hub", "logging_dir")
        arguments.remove("do_eval", "do_predict", "eval_on_start", "eval_strategy", "evaluation_strategy")
        arguments.set(
            max_steps=call.trial_steps + 1,
            logging_strategy="steps",
            logging_steps=1,
            # Its parser takes only a truth value here, not the documented `all`.
            include_num_input_tokens_seen=True,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
            output_dir=f"{call.trial_dir}/output",
        )
        if script := script_of(call):
            # The script's own flags cannot be removed, so those that would do harm are switched off.
            overrides = {"push_to_hub": False, "load_best_model_at_end": False, "logging_dir": f"{call.trial_dir}/logs"}
            arguments.set(**{name: value for name, value in overrides.items() if script.has(f"--{name}")})
        if arguments.get("deepspeed"):
            shorten_config(_settings(call, arguments, "deepspeed"))


def _check_accelerate(call: Invocation) -> None:
    """Its plug-ins would take the place of the settings that a trial varies."""
    if call.launcher_name != "accelerate":
        return
    path = call.launcher.get("--config_file")
    kind = str(call.read(path).get("distributed_type")) if path else ""
    if kind in ("DEEPSPEED", "FSDP") or call.launcher.has("--use_deepspeed", "--use_fsdp"):
        raise call.error(
            "DeepSpeed or FSDP is set up through accelerate, where it cannot be tuned; "
            "give the script --deepspeed FILE or --fsdp_config FILE instead"
        )


def _set_fsdp(call: Invocation, arguments: TrainerArguments, layout: Candidate) -> bool:
    """Returns whether FSDP's own setting does the recompute, which saves an all-gather."""
    offloads = "offload" in str(arguments.get("fsdp"))
    config = _settings(call, arguments, "fsdp_config")
    if not layout.sharding_stage:
        arguments.remove("fsdp", "fsdp_config")
        return False
    arguments.switch_on("fsdp")
    # The Trainer lets a prefixed key win over a plain one.
    for key in [key for key in config if key.startswith("fsdp_")]:
        config[key.removeprefix("fsdp_")] = config.pop(key)
    reshards = layout.sharding_stage == 3
    is_first_version = str(config.get("version")) == "1"
    config["reshard_after_forward"] = ("full_shard" if reshards else "shard_grad_op") if is_first_version else reshards
    if offloads:
        config["cpu_offload"] = True
    if layout.use_recompute is not None:
        config["activation_checkpointing"] = layout.use_recompute
    return True


def _settings(call: Invocation, arguments: TrainerArguments, name: str) -> MutableMapping[str, Any]:
    """The trial's own file for an argument that is a path, JSON text, keys, or absent."""
    given = arguments.get(name) or {}
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            given = json.loads(given)
        except ValueError as error:
            raise call.error(f"--{name} is not valid JSON: {error}") from None
    if isinstance(given, Mapping):
        config: MutableMapping[str, Any] = dict(given)
        path = call.write(f"{name}.json", config)
    elif isinstance(given, str):
        path, config = call.edit(given)
    else:
        raise call.error(f"--{name} needs a file")
    arguments.set(**{name: path})
    return config
