"""axolotl. It is built on the Hugging Face Trainer, but has keys of its own in one YAML file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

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
)
from raytuner.frameworks.axolotl.config import AxolotlLauncher, config_of, deepspeed_keys, own_sharding, set_fsdp
from raytuner.frameworks.axolotl.settings import axolotl_settings
from raytuner.frameworks.deepspeed.config import set_batch_and_stage, shorten_config
from raytuner.frameworks.huggingface import trainer_traits_under
from raytuner.frameworks.state_sharding import sharding_cautions, sharding_rules

_OTHER_DEGREES = ("tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree", "expert_parallel_size")
_NOT_IN_TRIALS = (
    *("saves_per_epoch", "save_steps", "save_first_step", "evals_per_epoch", "eval_steps", "early_stopping_patience"),
    *(
        "resume_from_checkpoint",
        "auto_resume_from_checkpoints",
        "load_best_model_at_end",
        "hub_model_id",
        "hub_strategy",
    ),
    *("wandb_project", "use_wandb", "use_mlflow", "mlflow_experiment_name", "use_comet", "comet_project_name"),
    *("use_tensorboard", "use_trackio", "trackio_project_name", "do_bench_eval", "do_causal_lm_eval", "profiler_steps"),
)
_FUSED_LOSSES = ("liger_fused_linear_cross_entropy", "cut_cross_entropy", "chunked_cross_entropy")


class Axolotl(Framework):
    axes: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("dp_degree", "sharding_degree", "sharding_stage", "micro_batch_size", "use_recompute", "offload"), "auto"
    )
    example_command = "axolotl train config.yaml"
    log_style = LogStyle("samples_per_second", is_observed=True)
    defaults: ClassVar[dict[str, Any]] = {"sharding_stage": "auto"}
    prepares_data_once = True
    launchers = (AxolotlLauncher(),)

    def recognize_command(self, call: Invocation) -> Fact | None:
        is_ours = "axolotl.cli.train" in " ".join(call.words[:3]).replace("/", ".")
        return Fact(Evidence.MODULE, "the module axolotl.cli.train") if is_ours else None

    def read_training(self, call: Invocation, ranks: Ranks) -> Training:
        training, given, config = super().read_training(call, ranks), call.arguments, config_of(call)
        training.model = training.model and training.model._replace(is_guess=False)
        micro_batch = given.number("micro_batch_size") or Fact(1, "axolotl's default")
        # Its batch_size is that of one rank, with the accumulation in it.
        passes = (local := given.number("batch_size")) and Fact(local.value // micro_batch.value, local.origin).whole()
        training.state_batch(micro_batch, given.number("gradient_accumulation_steps") or passes, ranks.total)
        training.state(fused_loss=given.switched_on(*_FUSED_LOSSES))
        training.assume(seq_length=Fact(512, "axolotl's default"), precision=Fact("bf16", "axolotl's default"))
        if "ora" not in given.word("adapter"):
            training.state(lora_rank=None)
        training.state_objective(given, [], "")
        recomputes = _is_set(config.get("gradient_checkpointing")) or _fsdp_recomputes(config.get("fsdp_config"))
        layout = own_sharding(call).as_layout(ranks, micro_batch) | {"use_recompute": recomputes}
        return replace(training, layout=layout, is_distributed=True)

    def trainer_traits(self, call: Invocation) -> TrainerTraits:
        return trainer_traits_under(call, own_sharding(call), config_of(call).get("optimizer") == "adamw_torch")

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        return {"axolotl": "0.12"}

    def constraints(self, call: Invocation) -> Iterator[Constraint]:
        own = own_sharding(call)
        if own.engine != "DeepSpeed" and call.lacks(gpu=0):
            yield Constraint("fsdp_needs_gpu", "FSDP needs GPUs", lambda c: not c.is_sharded, "sharding_stage")
        yield from sharding_rules(own, call.job)

    def settings(self, call: Invocation) -> Iterator[Setting]:
        return axolotl_settings(call)

    def configure(self, call: Invocation, layout: Candidate) -> None:
        config = config_of(call)
        found = [name for name in (*_OTHER_DEGREES, "dp_replicate_size") if str(config.get(name)) not in ("None", "1")]
        if found := found + [name for name in ("use_ray", "cloud", "sweep") if _is_set(config.get(name))]:
            raise call.error(
                f"the command uses {found[0]}, which this adapter does not tune, and with which its layouts would be "
                "wrong. Tune it without a framework (`init --framework none`)"
            )
        config.remove("batch_size", "auto_find_batch_size", "dp_shard_size")
        config.set(
            micro_batch_size=layout.micro_batch_size, gradient_accumulation_steps=layout.gradient_accumulation_steps
        )
        was_in_fsdp = _fsdp_recomputes(config.get("fsdp_config"))
        if (zero := deepspeed_keys(call)) is not None:
            set_batch_and_stage(zero, layout)
        else:
            set_fsdp(call, own_sharding(call).under(layout), layout.use_recompute if was_in_fsdp else None)
        recomputes = (was_in_fsdp or None) if layout.use_recompute is None else layout.use_recompute
        is_trainers = bool(recomputes) and not _fsdp_recomputes(config.get("fsdp_config"))
        if recomputes is not None and is_trainers != _is_set(config.get("gradient_checkpointing")):
            config.set(gradient_checkpointing=is_trainers)
            config.remove(*["activation_offloading"] * (not is_trainers))

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        config = config_of(call)
        config.remove(*_NOT_IN_TRIALS)
        # The observer ends the trial. The training's own length stays, and with it the learning rate's schedule.
        config.set(save_strategy="no", eval_strategy="no", logging_steps=1, output_dir=f"{call.trial_dir}/output")
        call.env["AXOLOTL_DO_NOT_TRACK"] = "1"
        if (zero := deepspeed_keys(call)) is not None:
            shorten_config(zero, call.trial_loss_scale)

    def cpu_environment(self, call: Invocation) -> dict[str, str]:
        return {} if own_sharding(call).engine == "DeepSpeed" else {"ACCELERATE_USE_CPU": "true"}

    def cautions(self, call: Invocation, layout: Candidate) -> Iterator[str]:
        resumed = any(
            _is_set(config_of(call).get(f"{way}resume_from_checkpoint{'s' * bool(way)}")) for way in ("", "auto_")
        )
        return sharding_cautions(own_sharding(call), layout, resumed)


def _is_set(value: object) -> bool:
    return str(value).lower() not in ("none", "false", "")


def _fsdp_recomputes(keys: object) -> bool:
    names = ("activation_checkpointing", "fsdp_activation_checkpointing")
    return isinstance(keys, Mapping) and any(map(keys.get, names))
