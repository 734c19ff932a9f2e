"""PaddleNLP's Trainer."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from raytuner import Candidate
from raytuner.frameworks import (
    Constraint,
    Evidence,
    Fact,
    Framework,
    Invocation,
    Launcher,
    LogStyle,
    Ranks,
    TrainerTraits,
    Training,
)
from raytuner.frameworks.huggingface.arguments import TrainerArguments, has_own_parser


class PaddleLauncher(Launcher):
    name, commands, starts_ranks = "paddle", ("-m paddle.distributed.launch",), False

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        """Trials run without it, and the best command is given a new one."""


class PaddleNLP(Framework):
    axes: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("dp_degree", "mp_degree", "pp_degree", "vpp_degree", "cp_degree", "ep_degree"), "auto"),
        "sharding_degree": "auto",
        "sharding_stage": [1, 2, 3],
        "sequence_parallel": "auto",
        "micro_batch_size": "auto",
        "use_recompute": "auto",
        "recompute_granularity": ["full", "full_attn", "core_attn"],
    }
    example_command = "python run_pretrain.py pretrain_argument.json"
    # The memory pattern must not match gpu_max_memory_reserved, which is in MiB and not in GiB.
    log_style = LogStyle(
        "interval_samples_per_second", memory_pattern=r"\bmax_memory_reserved: ([\d.]+)", memory_unit_mib=1024
    )
    waived_rules = ("kv_heads",)
    has_uneven_pipeline = True
    uses_paddle_launcher = True
    launchers = (PaddleLauncher(),)

    def recognize_command(self, call: Invocation) -> Fact | None:
        if re.search(r"\bPdArgumentParser\b", call.source):
            return Fact(Evidence.SOURCE, "the script's source")
        fact = call.arguments.get("tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree")
        return Fact(Evidence.ARGUMENT, fact.origin) if fact and not has_own_parser(call) else None

    def read_training(self, call: Invocation, ranks: Ranks) -> Training:
        training, given = super().read_training(call, ranks), call.arguments
        names = ("tensor_parallel", "pipeline_parallel", "context_parallel", "virtual_pp")
        mp, pp, cp, vpp = (given.whole(f"{name}_degree", 1) for name in names)
        replicas, micro_batch = max(ranks.total // (mp * pp * cp), 1), given.number("per_device_train_batch_size")
        training.state_batch(micro_batch, given.number("gradient_accumulation_steps"), replicas)
        layout = training.layout
        layout |= {"mp_degree": mp, "pp_degree": pp, "cp_degree": cp, "vpp_degree": vpp}
        if (stage := given.word("sharding").removeprefix("stage")[:1]).isdecimal():
            layout |= {
                "sharding_degree": given.whole("sharding_parallel_degree", replicas),
                "sharding_stage": int(stage),
            }
        layout["micro_batch_size"] = micro_batch and micro_batch.value
        layout["use_recompute"] = bool(given.switched_on("recompute"))
        if layout["use_recompute"]:
            layout["recompute_granularity"] = given.word("recompute_granularity") or "full"
        layout["sequence_parallel"] = mp > 1 and bool(given.switched_on("sequence_parallel"))
        return training

    def trainer_traits(self, call: Invocation) -> TrainerTraits:
        return replace(super().trainer_traits(call), context_stage=0)

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        return {"paddlenlp": "3.0"}

    def constraints(self, call: Invocation) -> Iterator[Constraint]:
        if heads := call.job.model_cfg.num_key_value_heads:
            reason = f"with fuse_attention_qkv, mp must divide num_key_value_heads = {heads}"
            if TrainerArguments(call).is_on("fuse_attention_qkv"):
                yield Constraint("kv_heads", reason, lambda c: heads % c.mp_degree == 0, "mp_degree")
        yield Constraint(
            "expert_shards",
            "ep above 1 needs dp 1, and must divide the sharding degree",
            lambda c: (
                (c.ep_degree or 1) == 1
                or (c.dp_degree == 1 and c.is_sharded and c.sharding_degree % (c.ep_degree or 1) == 0)
            ),
            "sharding_stage",
        )

    def cache_folders(self, call: Invocation) -> list[str]:
        return [*super().cache_folders(call), "~/.paddlenlp"]

    def configure(self, call: Invocation, layout: Candidate) -> None:
        arguments = TrainerArguments(call)
        arguments.remove("sharding", "sharding_degree", "sep_parallel_degree")
        arguments.set(
            tensor_parallel_degree=layout.mp_degree,
            pipeline_parallel_degree=layout.pp_degree,
            sharding_parallel_degree=layout.sharding_degree,
            per_device_train_batch_size=layout.micro_batch_size,
            gradient_accumulation_steps=layout.gradient_accumulation_steps,
        )
        if layout.sharding_stage:
            arguments.set(sharding=f"stage{layout.sharding_stage}")
        if layout.dp_degree < layout.num_gpus:
            # Its hybrid mode asserts that this is empty.
            arguments.remove("data_parallel_config")
        # Not every script's parser has these, so one that is off is left out.
        optional = {
            "virtual_pp_degree": layout.vpp_degree,
            "context_parallel_degree": layout.cp_degree,
            "expert_parallel_degree": layout.ep_degree,
        }
        arguments.set(**{name: n for name, n in optional.items() if n != 1 or arguments.get(name) is not None})
        if layout.ep_degree != 1 or arguments.get("use_expert_parallel") is not None:
            arguments.set(use_expert_parallel=layout.ep_degree != 1)
        if layout.sequence_parallel or (layout.sequence_parallel is False and arguments.is_on("sequence_parallel")):
            arguments.set(sequence_parallel=layout.sequence_parallel)
        if layout.use_recompute is not None:
            arguments.set(recompute=layout.use_recompute)
        granularity = layout.recompute_granularity
        if granularity and (granularity != "full" or arguments.get("recompute_granularity")):
            arguments.set(recompute_granularity=granularity)

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        arguments = TrainerArguments(call)
        arguments.remove("output_signal_dir", "do_export", "autotuner_benchmark")
        arguments.set(evaluation_strategy="no")
        arguments.shorten(call.trial_steps)
        if arguments.is_on("fp16"):
            arguments.set(scale_loss=call.trial_loss_scale)

    def cautions(self, call: Invocation, layout: Candidate) -> Iterator[str]:
        arguments = TrainerArguments(call)
        degrees = {"tensor_parallel_degree": layout.mp_degree, "pipeline_parallel_degree": layout.pp_degree}
        is_changed = any(str(arguments.get(name) or 1).lstrip("-") != str(n) for name, n in degrees.items())
        is_changed |= (arguments.get("sharding") or "stage0") != f"stage{layout.sharding_stage}"
        if is_changed and arguments.get("resume_from_checkpoint") and not arguments.is_on("unified_checkpoint"):
            yield (
                "the winner splits the model differently from your command, so it cannot load the checkpoint that it "
                "resumes from. Save once with your own layout and unified_checkpoint, and train with that setting"
            )
