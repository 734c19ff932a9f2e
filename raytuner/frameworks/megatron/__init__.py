"""Megatron-LM."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from raytuner import Candidate
from raytuner.frameworks import (
    Constraint,
    Evidence,
    Fact,
    Flags,
    Framework,
    Invocation,
    LogStyle,
    Ranks,
    Setting,
    TrainerTraits,
    Training,
)
from raytuner.frameworks.megatron.checkpoints import checkpoint_cautions, goes_on_from_checkpoint
from raytuner.frameworks.megatron.layout import (
    PIPELINE_SPLITS,
    has_cuda_graphs,
    set_connections,
    set_experts,
    set_pipeline,
    set_recompute,
    set_sharding,
    splits_optimizer_over_context,
    with_scripts_flags,
)
from raytuner.frameworks.megatron.reading import amend_training, chunks_per_stage
from raytuner.frameworks.megatron.settings import dispatcher_of, megatron_settings

_STEP_TIME = "elapsed time per iteration (ms)"
_OWN_ARGUMENTS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "use_mcore_models", "use_distributed_optimizer"),
)
_RECOMPUTED_PARTS = {
    "core_attn": "attention_core",
    "layernorm": "norms",
    "mla_up_proj": "latent_projections",
    "mlp": "mlp",
    "moe": "experts",
    "moe_act": "expert_activation",
    "shared_experts": "shared_experts",
}
"""By the names that --recompute-modules takes."""
_DATA_FLAGS = ("--data-path", "--train-data-path", "--valid-data-path", "--test-data-path")
_BATCH_SCHEDULES = ("--rampup-batch-size", "--step-batch-size-schedule")
_SCRIPT_OUTPUTS = ("--tensorboard-dir", "--non-persistent-global-ckpt-dir", "--non-persistent-local-ckpt-dir")
_OF_THE_DEEPSPEED_FORK = ("--deepspeed", "--deepspeed_config", "--zero-stage", "--checkpoint-activations")
_FIRST_WITH_FAKE_GROUPS = (0, 16)


class Megatron(Framework):
    axes: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("dp_degree", "mp_degree", "pp_degree", "vpp_degree", "cp_degree", "ep_degree"), "auto"),
        "sharding_degree": "auto",
        "sharding_stage": [1, 2, 3],
        "sequence_parallel": "auto",
        "micro_batch_size": "auto",
        "use_recompute": "auto",
        "recompute_granularity": ["full", "core_attn"],
        "recompute_layers": "auto",
        "offload": ["none", "optimizer"],
    }
    example_command = (
        "python pretrain_gpt.py --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 4096 "
        "--max-position-embeddings 4096 --bf16 --lr 3e-4 --train-iters 1000 --eval-interval 1000 "
        "--mock-data --tokenizer-type NullTokenizer --vocab-size 32000 "
        "--overlap-grad-reduce --overlap-param-gather --tp-comm-overlap"
    )
    example_flags_for_experts = (
        "--moe-token-dispatcher-type flex --moe-router-dtype fp32 --moe-permute-fusion --disable-bias-linear "
        "--overlap-moe-expert-parallel-comm --cuda-graph-impl transformer_engine "
        "--cuda-graph-modules attn moe_router moe_preprocess"
    )
    log_style = LogStyle(
        _STEP_TIME, maximize=False, memory_pattern=r"iterations\) memory \(MB\).*max reserved: *([\d.]+)"
    )
    defaults: ClassVar[dict[str, Any]] = {"use_sequence_parallel": True}
    waived_rules = ("vocab_size", "kv_heads", "interleaving_depth", "expert_ranks")
    has_uneven_pipeline = True
    prepares_data_once = True
    fixed_by_script: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("--use-distributed-optimizer", "--use-megatron-fsdp", "--use-torch-fsdp2"), "sharding_degree"),
        **dict.fromkeys(("--recompute-activations", "--recompute-granularity"), "use_recompute"),
        **dict.fromkeys(PIPELINE_SPLITS, "pp_degree"),
        "--sequence-parallel": "sequence_parallel",
        "--optimizer-cpu-offload": "offload",
    }

    def recognize_command(self, call: Invocation) -> Fact | None:
        if re.search(r"(?m)^\s*from megatron(?!\.bridge)[.\w]*\.training\b", call.source):
            return Fact(Evidence.SOURCE, "the script's source")
        if re.search(r"\bpretrain_(?:gpt|bert|t5|mamba|vlm|hybrid)\.py", " ".join(call.words[:3])):
            return Fact(Evidence.NAME, "the script's name")
        # NeMo and Megatron-Bridge have the same names, but as keys and not as flags.
        fact = call.arguments.get(*_OWN_ARGUMENTS)
        is_flag = fact and fact.origin.startswith("--") and "." not in fact.origin.split()[0]
        return Fact(Evidence.ARGUMENT, fact.origin) if fact and is_flag else None

    def read_training(self, call: Invocation, ranks: Ranks) -> Training:
        training = replace(super().read_training(call, ranks), is_distributed=True)
        amend_training(training, call, ranks)
        return training

    def trainer_traits(self, call: Invocation) -> TrainerTraits:
        flags = with_scripts_flags(call)
        # A job with no command yet is taken to be for a well-configured one.
        is_ideal = not call.job.command
        modules = (flags.values("--recompute-modules") or ["core_attn"]) + ["moe"] * flags.has("--moe-layer-recompute")
        is_local = flags.get("--transformer-impl") == "local" and not flags.has("--use-flash-attn")
        is_unfused = is_local or flags.get("--attention-backend") in ("unfused", "local")
        return TrainerTraits(
            is_known=True,
            has_fastest_attention=True,
            # FlashAttention and cuDNN's fused attention both begin with Ampere.
            has_flash_attention=not is_unfused and (call.compute_capability or 8) >= 8,
            selectively_recomputed=frozenset(_RECOMPUTED_PARTS[name] for name in modules if name in _RECOMPUTED_PARTS),
            offloads_gradients=False,
            context_stage=int(flags.has("--use-distributed-optimizer") or splits_optimizer_over_context(call)),
            experts_ignore_tensor_ranks=flags.get("--expert-tensor-parallel-size") == "1",
            weighs_experts_early=True,
            lightens_end_stages=True,
            overlaps_gradients=is_ideal or flags.has("--overlap-grad-reduce"),
            overlaps_tensor_communication=is_ideal or flags.has("--tp-comm-overlap"),
            overlaps_pipeline_sends=not flags.has("--no-overlap-p2p-communication"),
            overlaps_context_communication=True,
            overlaps_expert_communication=flags.has("--overlap-moe-expert-parallel-comm"),
            has_cuda_graphs=has_cuda_graphs(flags),
            has_fused_dispatcher=is_ideal or dispatcher_of(call, flags) not in ("allgather", "alltoall"),
        )

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        return {"megatron-core": "0.14"}

    def constraints(self, call: Invocation) -> Iterator[Constraint]:
        job, model = call.job, call.job.model_cfg
        if groups := model.num_key_value_heads:
            reason = f"mp must divide num_key_value_heads = {groups}, or be a multiple of it"
            yield Constraint(
                "kv_heads", reason, lambda c: not (groups % c.mp_degree and c.mp_degree % groups), "mp_degree"
            )
        least = 3 if call.has("--no-overlap-p2p-communication") else 2
        reason = f"vpp above 1 needs pp of {least} or more"
        yield Constraint(
            "interleaving_depth", reason, lambda c: c.vpp_degree == 1 or c.pp_degree >= least, "vpp_degree"
        )
        reason = "ep must divide dp x sharding x cp x mp, whose ranks it reuses"
        yield Constraint("expert_ranks", reason, lambda c: _ep_divides(c, c.dp_degree), "ep_degree")
        reason = "with sharding, ep must divide sharding x cp x mp"
        yield Constraint("expert_shards", reason, lambda c: not c.is_sharded or _ep_divides(c, 1), "sharding_stage")
        reason = "--optimizer-cpu-offload needs the distributed optimizer, which is sharding at stage 1"
        if job.offload:
            yield Constraint("offload_sharding", reason, lambda c: c.offload in ("none", None) or _can_offload(c))
        elif call.has("--optimizer-cpu-offload"):
            yield Constraint("offload_sharding", reason, _can_offload, "sharding_stage")
        if model.num_experts:
            always = job.use_sequence_parallel and not job.sequence_parallel
            yield Constraint(
                "expert_sequence_parallel",
                "a mixture of experts with mp above 1 needs sequence parallelism",
                lambda c: c.mp_degree == 1 or always or bool(c.sequence_parallel),
                "sequence_parallel",
            )

    def settings(self, call: Invocation) -> Iterator[Setting]:
        return megatron_settings(call)

    def configure(self, call: Invocation, layout: Candidate) -> None:
        script = call.script
        if flag := next((f for f in _OF_THE_DEEPSPEED_FORK if call.has(f) or (script and script.has(f))), None):
            raise call.error(
                f"{flag} belongs to Megatron-DeepSpeed, whose own batch, ZeRO and recompute settings would contradict "
                "the layout. Use `framework: deepspeed`, and put {mp_degree} and {pp_degree} in the command"
            )
        if call.job.model_cfg.global_batch_size is None and call.job.metric_cfg.name == _STEP_TIME:
            raise call.error("a step time cannot compare batch sizes; set metric_cfg.name to 'throughput per GPU'")
        # This would put the checkpoint's degrees in place of the layout's.
        call.remove("--use-mp-args-from-checkpoint-args")
        call.set("--tensor-model-parallel-size", layout.mp_degree)
        call.set("--context-parallel-size", layout.cp_degree)
        set_experts(call, layout)
        call.switch("--sequence-parallel", bool(layout.sequence_parallel))
        if not layout.sequence_parallel:
            call.remove("--tp-comm-overlap")
        call.set("--micro-batch-size", layout.micro_batch_size)
        if not call.has(*_BATCH_SCHEDULES):
            call.set("--global-batch-size", layout.global_batch_size)
        set_pipeline(call, layout)
        set_sharding(call, layout)
        set_recompute(call, layout)
        set_connections(call, layout)

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        if call.job.model_cfg.num_experts and goes_on_from_checkpoint(call):
            # A trial's router is untrained and sends most tokens to a few experts, unlike the checkpoint's.
            call.switch("--moe-router-force-load-balancing", True)
        call.remove(*_BATCH_SCHEDULES)
        call.set("--global-batch-size", layout.global_batch_size)
        # Unlike --train-iters, this leaves the learning rate's schedule and the data's index as they are.
        call.set("--exit-interval", call.trial_steps)
        call.set("--log-interval", 1)
        call.set("--eval-iters", 0)
        call.switch("--log-throughput", True)
        call.remove("--save", "--save-interval", "--persistent-save-interval", "--save-retain-interval", "--async-save")
        call.remove("--non-persistent-save-interval", "--non-persistent-ckpt-type", "--log-progress")
        call.remove("--tensorboard-dir", "--wandb-project", "--profile")
        # This needs a checkpoint to start from, and one to save to.
        call.remove("--moe-use-upcycling")
        script = call.script
        if call.has("--fp16") or script:
            call.set("--initial-loss-scale", call.trial_loss_scale)
            call.set("--min-loss-scale", 1)
        if call.has("--use-checkpoint-args") or (script and script.has("--use-checkpoint-args")):
            # The model's shape is in the checkpoint. This takes its weights, and starts at step 0.
            call.switch("--finetune", True)
        else:
            call.remove("--load", "--pretrained-checkpoint", "--ckpt-step", "--exit-on-missing-checkpoint")
            if script and not script.has("--exit-on-missing-checkpoint"):
                call.set("--load", f"{call.trial_dir}/no-checkpoint")
        if script:
            _override_outputs(call, script)

    def fake_peers(self, call: Invocation, layout: Candidate) -> None:
        # Megatron-LM is often run from a clone, which no package list knows of.
        clone = re.search(r"MAJOR = (\d+)\s+MINOR = (\d+)", call.text("megatron/core/package_info.py") or "")
        release = tuple(map(int, clone.groups())) if clone else call.version("megatron-core")
        # Older releases lack that flag. The rehearsal's own fakes are enough there.
        is_old = release is not None and release < _FIRST_WITH_FAKE_GROUPS
        call.switch("--disable-gloo-process-groups" if is_old else "--fake-process-group", True)
        # Made-up activations give a made-up loss, which must not end the run.
        call.switch("--no-check-for-nan-in-loss-and-grad", True)
        if call.job.model_cfg.num_experts:
            call.switch("--moe-router-force-load-balancing", True)
        if call.get("--moe-token-dispatcher-type") == "flex":
            call.set("--moe-token-dispatcher-type", "alltoall")
            call.remove("--moe-enable-deepep")
        # Its buffers are shared with real peers.
        call.remove("--tp-comm-overlap")

    def cache_folders(self, call: Invocation) -> Iterator[str]:
        yield from super().cache_folders(call)
        flags = with_scripts_flags(call)
        # Without this flag, each data set's index goes into a folder that has the data set's own name.
        for flag in () if flags.has("--data-cache-path") else _DATA_FLAGS:
            prefixes = [word for value in flags.values(flag) for word in value.split()]
            yield from (f"{each}/cache" for each in prefixes if not re.fullmatch(r"[\d.e+-]+|.*(?:[${]|://).*", each))

    def cautions(self, call: Invocation, layout: Candidate) -> Iterator[str]:
        own = with_scripts_flags(call)
        chunks = chunks_per_stage(call.arguments, call.arguments.whole("pipeline_model_parallel_size", 1))
        self.configure(call, layout)
        return checkpoint_cautions(own, with_scripts_flags(call), (chunks, layout.vpp_degree))


def _ep_divides(c: Candidate, replicas: int) -> bool:
    return replicas * c.sharding_degree * (c.cp_degree or 1) * c.mp_degree % (c.ep_degree or 1) == 0


def _can_offload(c: Candidate) -> bool:
    return c.sharding_stage == 1 if c.is_sharded else c.dp_degree == 1


def _override_outputs(call: Invocation, script: Flags) -> None:
    """The script may take its flags from a file that it sources, so these are given whether or not it shows them."""
    # Megatron saves when --exit-interval ends it. Without the optimizer's state, that is a seventh of the size.
    call.set("--save", f"{call.trial_dir}/checkpoints")
    call.switch("--no-save-optim", True)
    if not script.has("--save-interval"):
        call.set("--save-interval", 10**9)
    for flag in filter(script.has, _SCRIPT_OUTPUTS):
        call.set(flag, f"{call.trial_dir}/{flag.removeprefix('--')}")
    if script.has("--wandb-project"):
        call.set("--wandb-project", "")
