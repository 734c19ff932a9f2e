"""The Hugging Face Trainer, and the trainers that are built on it: TRL, LLaMA-Factory and ms-swift."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from raytuner.command.accelerate_settings import AccelerateSettings
from raytuner.command.wrappers import assigned_variables
from raytuner.core.candidate import Candidate
from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation, script_of
from raytuner.frameworks.state_sharding import checkpoint_cautions, sharding_rules
from raytuner.frameworks.trainer_arguments import TrainerArguments
from raytuner.frameworks.trainer_engines import Engine, engine_of
from raytuner.frameworks.trainer_rules import is_sharded
from raytuner.logs.formats import LogStyle
from raytuner.space.rules import Rule

_OTHER_DEGREES = (
    *("sequence_parallel_size", "context_parallel_size", "tensor_parallel_size", "tp_size", "deepspeed_autotp_size"),
    *(f"parallelism_config_{name}_size" for name in ("tp", "cp", "sp")),
    *(f"{name}_model_parallel_size" for name in ("tensor", "pipeline", "expert")),
)
_RECOMPUTE = ("activation_checkpointing", "gradient_checkpointing")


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

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        own = {"trl": {"trl": "0.24"}, "llamafactory": {"llamafactory": "0.9.5"}, "swift": {"ms-swift": "4.6"}}
        return {"transformers": "4.51", **own.get(dialect_of(call, TrainerArguments(call)), {})}

    def constraints(self, call: Invocation) -> Iterator[Rule]:
        arguments = TrainerArguments(call)
        engine = trainer_engine(call, arguments)
        if engine.own.engine != "DeepSpeed" and (arguments.is_on("use_cpu") or call.launcher.has("--cpu")):
            reason = "on CPU the Trainer ignores FSDP and runs DDP; add --deepspeed FILE to shard"
            yield Rule("fsdp_needs_gpu", reason, lambda c: not is_sharded(c), "sharding_stage")
        yield from sharding_rules(engine.own, call.job)
        yield from engine.rules()

    def configure(self, call: Invocation, layout: Candidate) -> None:
        # Stored results have a digest of the files in the order of their reading, in which accelerate's comes first.
        accelerate, arguments = AccelerateSettings(call), TrainerArguments(call)
        dialect, engine = dialect_of(call, arguments), trainer_engine(call, arguments)
        _refuse_what_is_not_tuned(call, arguments, accelerate, engine)
        if engine.own.engine == "DeepSpeed" and arguments.is_on("use_cpu"):
            raise call.error("the Trainer ignores DeepSpeed under --use_cpu; set DS_ACCELERATOR=cpu in its place")
        arguments.remove("auto_find_batch_size", "per_gpu_train_batch_size")
        arguments.set(
            per_device_train_batch_size=layout.micro_batch_size,
            gradient_accumulation_steps=layout.gradient_accumulation_steps,
        )
        has_own_recompute = dialect == "llamafactory" or any(map(arguments.is_on, _RECOMPUTE))
        fsdp_recomputes = engine.configure(layout, may_recompute=not has_own_recompute)
        # Recompute that is not searched has to survive a layout without FSDP.
        recomputes = (engine.recomputes or None) if layout.use_recompute is None else layout.use_recompute
        if recomputes is not None:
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
        arguments.remove("resume_from_checkpoint", "load_best_model_at_end", "push_to_hub", "logging_dir")
        arguments.remove("do_eval", "do_predict", "eval_on_start", "eval_strategy", "evaluation_strategy")
        arguments.remove("use_swanlab", "plot_loss", "early_stopping_steps", "early_stop_interval", "resume_only_model")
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
        if arguments.get("deepspeed") or AccelerateSettings(call).plugin == "DEEPSPEED":
            trainer_engine(call, arguments).shorten()

    def cpu_environment(self, call: Invocation) -> dict[str, str]:
        # Without a GPU each of the Trainer's processes trains alone, unless it is told that the CPU is meant.
        arguments = TrainerArguments(call)
        is_told = arguments.is_on("use_cpu") or call.launcher.has("--cpu")
        is_deepspeed = trainer_engine(call, arguments).own.engine == "DeepSpeed"
        return {} if is_told or is_deepspeed else {"ACCELERATE_USE_CPU": "true"}

    def cautions(self, call: Invocation, layout: Candidate) -> Iterator[str]:
        arguments = TrainerArguments(call)
        resumed = str(arguments.get("resume_from_checkpoint")).lower() not in ("none", "false")
        return checkpoint_cautions(trainer_engine(call, arguments).own, layout, resumed)


def dialect_of(call: Invocation, arguments: TrainerArguments) -> str:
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


def trainer_engine(call: Invocation, arguments: TrainerArguments) -> Engine:
    return engine_of(call, arguments, is_swift=dialect_of(call, arguments) == "swift")


def _refuse_what_is_not_tuned(
    call: Invocation, arguments: TrainerArguments, accelerate: AccelerateSettings, engine: Engine
) -> None:
    """Ranks that share their samples would shrink the global batch, without the layout knowing of it."""
    variables = {**call.job.env, **assigned_variables(call.job.command or ())}
    values = {name: arguments.get(name) or accelerate.get(name) for name in _OTHER_DEGREES} | engine.other_degrees()
    found = [f"{name} {value}" for name, value in values.items() if str(value).isdecimal() and int(value) > 1]
    found += [name for name in ("parallelism_config", "ray_num_workers", "dist_config") if arguments.get(name)]
    found += ["use_ray"] * arguments.is_on("use_ray")
    found += [name for name in ("USE_MCA", "USE_V1", "USE_RAY") if variables.get(name, "0").lower() in ("1", "true")]
    found += ["Megatron"] * (accelerate.plugin == "MEGATRON_LM" or Path(call.words[0]).name == "megatron")
    # ms-swift splits the model over the GPUs of a process, if it has several.
    devices, ranks = variables.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1, variables.get("NPROC_PER_NODE", "1")
    if call.launcher_name == "swift" and ranks.isdecimal() and devices > int(ranks):
        found.append(f"a device map, with {devices} GPUs for NPROC_PER_NODE={ranks}")
    if found:
        raise call.error(
            f"the command uses {found[0]}, which this adapter does not tune, and with which its layouts would be "
            "wrong. Tune it without a framework (`init --framework none`), with placeholders such as {micro_batch_size}"
        )
