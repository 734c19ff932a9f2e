"""The Hugging Face Trainer, and the trainers that are built on it: TRL, LLaMA-Factory and ms-swift."""

import math
import re
from collections.abc import Iterator, MutableMapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

from raytuner import Candidate
from raytuner.frameworks import (
    Constraint,
    Evidence,
    Fact,
    Framework,
    Invocation,
    LogStyle,
    Ranks,
    Setting,
    TrainerTraits,
    Training,
    generation_batch,
)
from raytuner.frameworks.deepspeed.config import assume_numerics
from raytuner.frameworks.deepspeed.settings import zero_settings
from raytuner.frameworks.huggingface.arguments import TrainerArguments, has_own_parser
from raytuner.frameworks.huggingface.engines import Engine, sharding_engine
from raytuner.frameworks.huggingface.launchers import Accelerate, AccelerateSettings, LlamaFactory, Swift, Trl
from raytuner.frameworks.huggingface.settings import trainer_settings
from raytuner.frameworks.state_sharding import StateSharding, sharding_cautions, sharding_rules

_OTHER_DEGREES = (
    *("sequence_parallel_size", "context_parallel_size", "tensor_parallel_size", "tp_size", "deepspeed_autotp_size"),
    *(f"parallelism_config_{name}_size" for name in ("tp", "cp", "sp")),
    *(f"{name}_model_parallel_size" for name in ("tensor", "pipeline", "expert")),
)
_PARSERS = r"(?m)\b(?:HfArgumentParser|TrlParser|H4ArgumentParser)\b|^\s*from llamafactory\.train"
_OWN_ARGUMENTS = ("per_device_train_batch_size", "fsdp", "model_name_or_path", "finetuning_type")
_OTHERS_BATCHES = ("batch_size", "train_batch_size", "micro_batch_size", "micro_train_batch_size", "global_batch_size")
_USUAL_MICRO_BATCH, _SWIFTS_BATCH = 8, 16
_DEFAULTS = {"trl": (1024, 16), "llamafactory": (2048, 8), "swift": (None, 8)}
"""The sequence length and the LoRA rank of a command that gives none."""
_RECOMPUTE = ("activation_checkpointing", "gradient_checkpointing")
_SCRIPTS_OWN_RECOMPUTE = "grad_checkpoint"


class HuggingFace(Framework):
    axes: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("dp_degree", "sharding_degree", "sharding_stage", "micro_batch_size", "use_recompute", "offload"), "auto"
    )
    example_command = "python train.py --output_dir output --bf16"
    log_style = LogStyle(
        "train_tokens_per_second",
        totals=("num_input_tokens_seen", "train_runtime"),
        steps_metric="train_steps_per_second",
    )
    # FSDP lacks stage 1, which a job without the key would mean.
    defaults: ClassVar[dict[str, Any]] = {"sharding_stage": "auto"}
    fixed_by_script: ClassVar[dict[str, str]] = dict.fromkeys(
        ("--deepspeed", "--fsdp", "--config_file"), "sharding_degree"
    )
    launchers = (Accelerate(), Trl(), LlamaFactory(), Swift())

    def recognize_command(self, call: Invocation) -> Fact | None:
        if module := re.search(r"trl\.scripts|swift\.cli", " ".join(call.words[:3]).replace("/", ".")):
            return Fact(Evidence.MODULE, f"the module {module[0]}")
        if re.search(_PARSERS, call.source):
            return Fact(Evidence.SOURCE, "the script's source")
        # A script with a parser of its own may borrow the Trainer's names, but lacks the flags that trials need.
        if has_own_parser(call) or call.arguments.has("deepspeed_config", "ds_config"):
            return None
        is_batched_otherwise = call.arguments.has(*_OTHERS_BATCHES) and not call.arguments.has(_OWN_ARGUMENTS[0])
        if is_batched_otherwise or "no_trainer" in " ".join(call.words[:3]):
            return None
        return (fact := call.arguments.get(*_OWN_ARGUMENTS)) and Fact(Evidence.ARGUMENT, fact.origin)

    def read_training(self, call: Invocation, ranks: Ranks) -> Training:
        training, given, trainer = super().read_training(call, ranks), call.arguments, TrainerArguments(call)
        dialect, engine = _dialect_of(call, trainer), _trainer_engine(call, trainer)
        training.model = training.model and training.model._replace(is_guess=False)
        micro_batch, accumulation = map(given.number, ("per_device_train_batch_size", "gradient_accumulation_steps"))
        if not given.has("per_device_train_batch_size"):
            # A script may have a default of its own, which the programs of the well-known trainers do not.
            usual = 1 if dialect == "swift" else _USUAL_MICRO_BATCH
            micro_batch = Fact(usual, f"{dialect or 'the Trainer'}'s default", is_guess=not dialect)
        if dialect == "swift" and micro_batch and not accumulation:
            accumulation = Fact(math.ceil(_SWIFTS_BATCH / micro_batch.value / ranks.total), "swift's default")
        training.state_batch(micro_batch, accumulation, ranks.total)
        assume_numerics(training, engine.deepspeed_config(), "DeepSpeed's file")
        training.assume(precision=Fact(AccelerateSettings(call).get("mixed_precision"), "accelerate's mixed_precision"))
        if dialect:
            _assume_defaults(training, call, dialect)
        if dialect == "llamafactory":
            recomputes = not given.switched_on("disable_gradient_checkpointing")
        else:
            recomputes = (
                switch.value if (switch := given.switch(_SCRIPTS_OWN_RECOMPUTE, *_RECOMPUTE)) else bool(dialect)
            )
        training.layout = engine.own.as_layout(ranks, micro_batch) | {"use_recompute": recomputes or engine.recomputes}
        training.state_objective(call.arguments, call.words, call.source)
        if not given.has("block_size"):
            # The Trainer counts padding as tokens, which would flatter large micro batches.
            training.job_keys["metric_cfg"] = {"name": "train_steps_per_second"}
        return training

    def trainer_traits(self, call: Invocation) -> TrainerTraits:
        arguments = TrainerArguments(call)
        traits = trainer_traits_under(
            call, _trainer_engine(call, arguments).own, arguments.get("optim") in (None, "adamw_torch")
        )
        syncs_each_batch = "sync_each_batch" in str(arguments.get("accelerator_config"))
        return replace(traits, accumulates_whole_gradients=False) if syncs_each_batch else traits

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        own = {"trl": {"trl": "0.24"}, "llamafactory": {"llamafactory": "0.9.5"}, "swift": {"ms-swift": "4.6"}}
        return {"transformers": "4.51", **own.get(_dialect_of(call, TrainerArguments(call)), {})}

    def constraints(self, call: Invocation) -> Iterator[Constraint]:
        arguments = TrainerArguments(call)
        engine = _trainer_engine(call, arguments)
        if engine.own.engine != "DeepSpeed" and (arguments.is_on("use_cpu") or call.launcher.has("--cpu")):
            reason = "on CPU the Trainer ignores FSDP and runs DDP; add --deepspeed FILE to shard"
            yield Constraint("fsdp_needs_gpu", reason, lambda c: not c.is_sharded, "sharding_stage")
        yield from sharding_rules(engine.own, call.job)
        yield from engine.rules()
        if samples := _generation_batch(call) or call.arguments.whole("generation_batch_size", 0):
            reason = f"dp x sharding x micro batch must divide the {samples} samples that are generated at a time"
            yield Constraint(
                "generation_batch", reason, lambda c: samples % _samples_per_pass(c) == 0, "micro_batch_size"
            )

    def settings(self, call: Invocation) -> Iterator[Setting]:
        def deepspeed_file(call: Invocation) -> MutableMapping[str, Any]:
            return cast(MutableMapping[str, Any], _trainer_engine(call, TrainerArguments(call)).deepspeed_config())

        config = deepspeed_file(call)
        yield from trainer_settings(call, _dialect_of(call, TrainerArguments(call)), "optimizer" in config)
        yield from zero_settings(call, config, deepspeed_file) if config else ()

    def configure(self, call: Invocation, layout: Candidate) -> None:
        # Stored results have a digest of the files in the order of their reading, in which accelerate's comes first.
        accelerate, arguments = AccelerateSettings(call), TrainerArguments(call)
        dialect, engine = _dialect_of(call, arguments), _trainer_engine(call, arguments)
        _refuse_what_is_not_tuned(call, arguments, accelerate, engine)
        if engine.own.engine == "DeepSpeed" and arguments.is_on("use_cpu"):
            raise call.error("the Trainer ignores DeepSpeed under --use_cpu; set DS_ACCELERATOR=cpu in its place")
        if samples := _generation_batch(call):
            arguments.set(steps_per_generation=max(samples // _samples_per_pass(layout), 1))
        arguments.remove("auto_find_batch_size", "per_gpu_train_batch_size")
        arguments.set(
            per_device_train_batch_size=layout.micro_batch_size,
            gradient_accumulation_steps=layout.gradient_accumulation_steps,
        )
        has_own_recompute = dialect == "llamafactory" or any(
            map(arguments.is_on, (*_RECOMPUTE, _SCRIPTS_OWN_RECOMPUTE))
        )
        fsdp_recomputes = engine.configure(layout, may_recompute=not has_own_recompute)
        # Recompute that is not searched has to survive a layout without FSDP.
        recomputes = (engine.recomputes or None) if layout.use_recompute is None else layout.use_recompute
        if recomputes is not None and arguments.get(_SCRIPTS_OWN_RECOMPUTE) is not None:
            arguments.set(**{_SCRIPTS_OWN_RECOMPUTE: recomputes and not fsdp_recomputes})
        elif recomputes is not None:
            # Every release knows the old name, and only recent ones the new.
            name = _RECOMPUTE[arguments.get("activation_checkpointing") is None]
            arguments.remove("gradient_checkpointing")
            if dialect == "llamafactory":
                # LLaMA-Factory switches recompute on by itself, whatever the Trainer's argument says.
                arguments.set(disable_gradient_checkpointing=not recomputes or fsdp_recomputes)
            else:
                arguments.set(**{name: recomputes and not fsdp_recomputes})

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        arguments = TrainerArguments(call)
        arguments.remove("push_to_hub", "eval_on_start", "eval_strategy", "evaluation_strategy")
        arguments.remove("use_swanlab", "plot_loss", "early_stopping_steps", "early_stop_interval", "resume_only_model")
        # Its parser takes only a truth value here, not the documented `all`.
        arguments.set(include_num_input_tokens_seen=True)
        arguments.shorten(call.trial_steps + 1)
        if script := call.script:
            # The script's own flags cannot be removed, so those that would do harm are switched off.
            overrides = {"push_to_hub": False, "load_best_model_at_end": False, "logging_dir": f"{call.trial_dir}/logs"}
            arguments.set(**{name: value for name, value in overrides.items() if script.has(f"--{name}")})
        if arguments.get("deepspeed") or AccelerateSettings(call).plugin == "DEEPSPEED":
            _trainer_engine(call, arguments).shorten(call.trial_loss_scale)

    def cpu_environment(self, call: Invocation) -> dict[str, str]:
        # Without a GPU each of the Trainer's processes trains alone, unless it is told that the CPU is meant.
        arguments = TrainerArguments(call)
        is_told = arguments.is_on("use_cpu") or call.launcher.has("--cpu")
        is_deepspeed = _trainer_engine(call, arguments).own.engine == "DeepSpeed"
        return {} if is_told or is_deepspeed else {"ACCELERATE_USE_CPU": "true"}

    def cautions(self, call: Invocation, layout: Candidate) -> Iterator[str]:
        arguments = TrainerArguments(call)
        resumed = str(arguments.get("resume_from_checkpoint")).lower() not in ("none", "false")
        return sharding_cautions(_trainer_engine(call, arguments).own, layout, resumed)


def trainer_traits_under(call: Invocation, sharding: StateSharding, is_optimizer_unfused: bool) -> TrainerTraits:
    is_deepspeed = sharding.engine == "DeepSpeed"
    return TrainerTraits(
        is_known=True,
        follows_the_job=not call.job.command,
        has_fused_kernels=False,
        has_fastest_attention=False,
        frees_gradients=not is_deepspeed,
        has_gradient_buckets=not is_deepspeed,
        # The Trainer runs all but the last micro-batch under no_sync.
        accumulates_whole_gradients=not is_deepspeed,
        optimizer_copies_state=not is_deepspeed and is_optimizer_unfused,
        overlaps_gradients=True,
    )


def _generation_batch(call: Invocation) -> int | None:
    """For a command that counts it in micro-batches, which each layout has to count anew."""
    batch = call.job.model_cfg.global_batch_size
    return generation_batch(call.arguments, batch) if batch and call.arguments.number("steps_per_generation") else None


def _samples_per_pass(layout: Candidate) -> int:
    return layout.dp_degree * layout.sharding_degree * layout.micro_batch_size


def _dialect_of(call: Invocation, arguments: TrainerArguments) -> str:
    """trl, llamafactory or swift, also where a launcher starts their scripts directly. Otherwise empty."""
    program = " ".join(call.words[:3]).replace("/", ".")
    if call.launcher_name == "swift" or "swift.cli." in program:
        return "swift"
    if (
        call.launcher_name == "llamafactory"
        or arguments.get("finetuning_type")
        or all(map(arguments.get, ("stage", "template")))
    ):
        return "llamafactory"
    return "trl" if call.launcher_name == "trl" or "trl.scripts." in program else ""


def _assume_defaults(training: Training, call: Invocation, dialect: str) -> None:
    (length, usual_rank), origin = _DEFAULTS[dialect], f"{dialect}'s default"
    training.assume(seq_length=Fact(length, origin, True), precision=Fact("bf16", origin) if dialect == "trl" else None)
    # TRL trains LoRA only when it is told to. LLaMA-Factory and ms-swift do unless they are told otherwise.
    if dialect == "trl" and not call.arguments.has("use_peft"):
        training.state(lora_rank=None)
    elif dialect != "trl" and not call.arguments.has("finetuning_type", "tuner_type", "train_type", "sft_type"):
        training.assume(lora_rank=Fact(usual_rank, origin))
    if (rank := training.model_cfg.get("lora_rank")) and rank.is_guess:
        training.state(lora_rank=Fact(usual_rank, origin))


def _trainer_engine(call: Invocation, arguments: TrainerArguments) -> Engine:
    return sharding_engine(call, arguments, is_swift=_dialect_of(call, arguments) == "swift")


def _refuse_what_is_not_tuned(
    call: Invocation, arguments: TrainerArguments, accelerate: AccelerateSettings, engine: Engine
) -> None:
    """Ranks that share their samples would shrink the global batch, without the layout knowing of it."""
    values = {name: arguments.get(name) or accelerate.get(name) for name in _OTHER_DEGREES} | engine.other_degrees()
    found = [f"{name} {value}" for name, value in values.items() if str(value).isdecimal() and int(value) > 1]
    found += [name for name in ("parallelism_config", "ray_num_workers", "dist_config") if arguments.get(name)]
    found += ["use_ray"] * arguments.is_on("use_ray")
    found += [name for name in ("USE_MCA", "USE_V1", "USE_RAY") if str(call.variable(name)).lower() in ("1", "true")]
    found += ["Megatron"] * (accelerate.plugin == "MEGATRON_LM" or Path(call.words[0]).name == "megatron")
    # ms-swift splits the model over the GPUs of a process, if it has several.
    devices, ranks = str(call.variable("CUDA_VISIBLE_DEVICES")).count(",") + 1, call.variable("NPROC_PER_NODE") or "1"
    if call.launcher_name == "swift" and ranks.isdecimal() and devices > int(ranks):
        found.append(f"a device map, with {devices} GPUs for NPROC_PER_NODE={ranks}")
    if found:
        raise call.error(
            f"the command uses {found[0]}, which this adapter does not tune, and with which its layouts would be "
            "wrong. Tune it without a framework (`init --framework none`), with placeholders such as {micro_batch_size}"
        )
