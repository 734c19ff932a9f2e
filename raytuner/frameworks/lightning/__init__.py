"""PyTorch Lightning, through LightningCLI: `python main.py fit --config config.yaml`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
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
    TrainerTraits,
    Training,
)
from raytuner.frameworks.lightning.settings import LightningSettings
from raytuner.frameworks.state_sharding import StateSharding, fsdp_strategy, sharding_cautions, sharding_rules

_CALLBACK_MODULE = "raytuner_lightning"


class Lightning(Framework):
    axes: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("dp_degree", "sharding_degree", "sharding_stage", "micro_batch_size", "offload"), "auto"
    )
    example_command = "python main.py fit --trainer.strategy deepspeed_stage_2 --data.batch_size 4"
    log_style = LogStyle("samples_per_second", step_pattern=r"optimizer step (\d+)", is_observed=True)
    defaults: ClassVar[dict[str, Any]] = {"sharding_stage": "auto"}

    def recognize_command(self, call: Invocation) -> Fact | None:
        if re.search(r"\bLightningCLI\b", call.source):
            return Fact(Evidence.SOURCE, "the script's source")
        has_settings = call.has("--config", "-c") or any(word.startswith("--trainer.") for word in call.words)
        return Fact(Evidence.NAME, "the subcommand fit") if "fit" in call.words[1:4] and has_settings else None

    def read_training(self, call: Invocation, ranks: Ranks) -> Training:
        training, settings = super().read_training(call, ranks), LightningSettings(call)
        keys = (settings.micro_batch_key, "trainer.accumulate_grad_batches")
        micro_batch, accumulation = (Fact(settings.get(key), key).whole() for key in keys)
        training.state_batch(micro_batch, accumulation, ranks.total)
        training.assume(precision=Fact("fp32", "Lightning's default", is_guess=True))
        return replace(training, layout=settings.sharding.as_layout(ranks, micro_batch), is_distributed=True)

    def trainer_traits(self, call: Invocation) -> TrainerTraits:
        usual = super().trainer_traits(call)
        return replace(usual, frees_gradients=True, has_gradient_buckets=True, overlaps_gradients=True)

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        return {"lightning": "2.2", "pytorch-lightning": "2.2"}

    def constraints(self, call: Invocation) -> Iterator[Constraint]:
        own = LightningSettings(call).sharding
        if own.engine != "DDP":
            yield from sharding_rules(own, call.job)
            return
        # A LightningModule has to be written for sharding, so that is never switched on unasked.
        reason = "sharding and offload are searched only if trainer.strategy is DeepSpeed or FSDP"
        yield Constraint("lightning_strategy", reason, lambda c: not c.is_sharded and c.offload in (None, "none"))

    def configure(self, call: Invocation, layout: Candidate) -> None:
        settings = LightningSettings(call)
        if not any("{micro_batch_size}" in word for word in call.job.command or ()):
            settings.set(settings.micro_batch_key, layout.micro_batch_size)
        settings.set("trainer.accumulate_grad_batches", layout.gradient_accumulation_steps)
        settings.set("trainer.devices", layout.num_gpus // layout.nodes)
        settings.set("trainer.num_nodes", layout.nodes)
        if settings.sharding.engine != "DDP":
            _set_strategy(settings, settings.sharding.under(layout), layout)
        elif "spawn" in settings.strategy or "fork" in settings.strategy:
            # The ranks are started from outside.
            settings.set("trainer.strategy", "ddp" + "_find_unused_parameters_true" * ("true" in settings.strategy))

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        settings = LightningSettings(call)
        source = Path(__file__).with_name("callback.py").read_text(encoding="utf-8")
        call.write_module(_CALLBACK_MODULE, source.replace("STEPS = 0", f"STEPS = {call.trial_steps}"))
        call.words.append(f"--trainer.callbacks+={_CALLBACK_MODULE}.Trial")
        # `true` stands for a logger that writes below default_root_dir, and callbacks may insist on having one.
        trainer = {"logger": "true", "default_root_dir": f"{call.trial_dir}/output"}
        trainer |= {"min_epochs": "null", "min_steps": "null"}
        for name, value in (trainer | {"limit_val_batches": 0, "num_sanity_val_steps": 0}).items():
            settings.set(f"trainer.{name}", value)
        if settings.get("ckpt_path"):
            call.remove("--ckpt_path")
            settings.set("ckpt_path", "null")

    def fake_peers(self, call: Invocation, layout: Candidate) -> None:
        # Lightning refuses more devices than it sees, so each rank is a node of its own.
        settings = LightningSettings(call)
        settings.set("trainer.devices", 1)
        settings.set("trainer.num_nodes", layout.num_gpus)
        # Under this name it takes the job for an interactive one, and does not compare its counts with Slurm's.
        call.env["SLURM_JOB_NAME"] = "bash"

    def cautions(self, call: Invocation, layout: Candidate) -> Iterator[str]:
        settings = LightningSettings(call)
        # Lightning's usual FSDP checkpoint is one whole file, as under DDP.
        if settings.sharding.engine == "DeepSpeed" or settings.get("trainer.strategy.state_dict_type") == "sharded":
            yield from sharding_cautions(settings.sharding, layout, settings.get("ckpt_path"))


def _set_strategy(settings: LightningSettings, new: StateSharding, layout: Candidate) -> None:
    own, key = settings.sharding, "trainer.strategy"
    if new.engine == "DDP":
        settings.set(key, "ddp")
        return
    if not settings.strategy.endswith("Strategy"):
        # Only the class takes arguments, and its names cover few of the layouts.
        settings.set(key, f"{new.engine}Strategy")
        settings.carry_over_named_strategy()
    if new.engine == "FSDP":
        settings.set(
            f"{key}.sharding_strategy", fsdp_strategy(new).upper().replace("HYBRID_SHARD_Z", "_HYBRID_SHARD_Z")
        )
        if new.offload == "all" or own.offload == "all":
            settings.set(f"{key}.cpu_offload", str(new.offload == "all").lower())
    elif not settings.edit_deepspeed_file(layout):
        settings.set(f"{key}.stage", new.stage)
        if new.offload != own.offload:
            settings.set(f"{key}.offload_optimizer", str(new.offload != "none").lower())
            settings.set(f"{key}.offload_parameters", str(new.offload == "all").lower())
