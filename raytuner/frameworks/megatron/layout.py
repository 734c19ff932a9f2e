"""Writes a layout's pipeline, experts, sharding and recompute as Megatron-LM's flags."""

import re
from itertools import accumulate, pairwise
from pathlib import Path

from raytuner import Candidate
from raytuner.frameworks import Fact, Flags, Invocation, chunk_layers

PIPELINE_SPLITS = (
    *("--num-virtual-stages-per-pipeline-rank", "--num-layers-per-virtual-pipeline-stage"),
    *("--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"),
    *("--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"),
    *("--pipeline-model-parallel-layout", "--microbatch-group-size-per-virtual-pipeline-stage"),
)
HYBRID_PATTERNS = ("--hybrid-layer-pattern", "--hybrid-override-pattern")
CUDA_GRAPH_FLAGS = (
    "--cuda-graph-impl",
    "--cuda-graph-modules",
    "--cuda-graph-scope",
    "--enable-cuda-graph",
    "--external-cuda-graph",
)
_BLACKWELL = 10
_FSDP_GRADIENTS, _FIRST_WITH_FSDP_GRADIENTS = "--megatron-fsdp-main-grads-dtype", (0, 17)
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def with_scripts_flags(call: Invocation) -> Flags:
    return Flags([*(call.script.words if call.script else ()), *call.words])


def release_of(call: Invocation) -> tuple[int, ...] | None:
    """Most people run Megatron-LM from a checkout, whose release no package records."""
    script = next((word for word in call.words if word.endswith(".py")), "")
    info = call.text(str(Path(script).parent / "megatron/core/package_info.py")) or ""
    return tuple(map(int, re.findall(r"(?m)^(?:MAJOR|MINOR) = ([0-9]+)", info))) or call.version("megatron-core")


def has_cuda_graphs(flags: Flags) -> bool:
    return flags.get("--cuda-graph-impl") not in (None, "none") or flags.has(*CUDA_GRAPH_FLAGS[-2:])


def splits_optimizer_over_context(call: Invocation) -> bool:
    """Whether a layout with cp, but no other data parallelism, gets the distributed optimizer."""
    stages = call.job.sharding_stage
    may_shard = any(stages) if isinstance(stages, tuple) else bool(stages or call.job.sharding_degree)
    return may_shard or (stages is None and call.has("--use-distributed-optimizer"))


def set_pipeline(call: Invocation, layout: Candidate) -> None:
    call.remove(*PIPELINE_SPLITS)
    call.set("--pipeline-model-parallel-size", layout.pp_degree)
    layers, chunks = call.job.model_cfg.num_layers, layout.pp_degree * layout.vpp_degree
    if layout.vpp_degree == 1:
        call.remove("--overlap-param-gather-with-optimizer-step")
    if flag := next(filter(call.has, HYBRID_PATTERNS), None):
        # A hybrid model takes its chunks from the bars in its pattern, and from nothing else.
        main, slash, prediction = (call.get(flag) or "").replace("|", "").partition("/")
        edges = accumulate(chunk_layers(len(main), chunks), initial=0)
        call.set(flag, "|".join(main[start:end] for start, end in pairwise(edges)) + slash + prediction)
    elif layers % chunks:
        parts = "|".join(f"t*{count}" if count else "" for count in chunk_layers(layers, chunks))
        call.set("--pipeline-model-parallel-layout", f"E{parts}{'m' * int(call.get('--mtp-num-layers') or 0)}L")
    elif layout.vpp_degree > 1:
        call.set("--num-virtual-stages-per-pipeline-rank", layout.vpp_degree)


def set_experts(call: Invocation, layout: Candidate) -> None:
    ep = layout.ep_degree or 1
    call.set("--expert-model-parallel-size", ep)
    if call.job.model_cfg.num_experts:
        call.set("--num-experts", call.job.model_cfg.num_experts)
    data_ranks = (layout.sharding_degree if layout.sharding_stage else layout.dp_degree) * (layout.cp_degree or 1)
    if data_ranks % ep:
        # Whole experts free the tensor-parallel ranks for expert parallelism.
        call.set("--expert-tensor-parallel-size", 1)
    elif call.get("--expert-tensor-parallel-size") != "1":
        # A size of 1 fits every layout. Any other is dropped, so that it follows mp.
        call.remove("--expert-tensor-parallel-size")
    recomputes_layers = layout.recompute_granularity == "full"
    if ep == 1 or recomputes_layers or (layout.pp_degree > 1 and layout.vpp_degree == 1):
        call.remove("--overlap-moe-expert-parallel-comm", "--delay-wgrad-compute")


def set_sharding(call: Invocation, layout: Candidate) -> None:
    # Offload needs the distributed optimizer even where there is nothing to shard.
    offloads = layout.offload == "optimizer" if layout.offload else call.has("--optimizer-cpu-offload")
    stage, is_only_context = layout.sharding_stage, layout.dp_degree * layout.sharding_degree == 1 != layout.cp_degree
    is_distributed = stage == 1 or offloads or (is_only_context and splits_optimizer_over_context(call))
    _set_offload(call, layout)
    call.remove("--use-torch-fsdp2", "--use-custom-fsdp", "--data-parallel-sharding-strategy")
    call.remove("--num-distributed-optimizer-instances", "--outer-dp-sharding-strategy")
    call.switch("--use-distributed-optimizer", is_distributed)
    call.switch("--use-megatron-fsdp", stage > 1)
    if stage and layout.dp_degree > 1:
        call.set("--num-distributed-optimizer-instances", layout.dp_degree)
    if not stage and not is_distributed:
        call.remove("--overlap-param-gather", "--overlap-param-gather-with-optimizer-step")
        call.remove("--fp8-param-gather", "--fp4-param-gather", "--use-precision-aware-optimizer")
    if stage > 1:
        call.set("--data-parallel-sharding-strategy", "optim_grads" if stage == 2 else "optim_grads_params")
        call.set("--ckpt-format", "fsdp_dtensor")
        if _needs_gradient_type(call):
            call.set(_FSDP_GRADIENTS, "fp32")
    elif call.get("--ckpt-format") in ("fsdp_dtensor", "torch_dcp"):
        call.remove("--ckpt-format")


def _needs_gradient_type(call: Invocation) -> bool:
    """Megatron accumulates bf16 gradients in fp32, and its FSDP refuses to start unless it is told so too."""
    flags = with_scripts_flags(call)
    is_narrow = flags.has("--grad-reduce-in-bf16", "--fp16") or flags.get("--main-grads-dtype") not in (None, "fp32")
    is_wide = not is_narrow or flags.has("--accumulate-allreduce-grads-in-fp32")
    release = release_of(call)
    return is_wide and not flags.has(_FSDP_GRADIENTS) and (release is None or release >= _FIRST_WITH_FSDP_GRADIENTS)


def set_connections(call: Invocation, layout: Candidate) -> None:
    """For a command that has all its other flags."""
    own = call.variable(_CONNECTIONS)
    if layout.sharding_stage > 1:
        # FSDP rejects 1, which many shells export. 8 is CUDA's default.
        call.env[_CONNECTIONS] = "8" if own in (None, "1") else str(own)
    elif (layout.mp_degree > 1 or layout.cp_degree != 1) and (call.compute_capability or 0) < _BLACKWELL:
        # Megatron demands 1 here, unless the experts' communication is overlapped, which wants more.
        is_free = with_scripts_flags(call).has("--overlap-moe-expert-parallel-comm")
        call.env[_CONNECTIONS] = own if own and is_free else "1"


def _set_offload(call: Invocation, layout: Candidate) -> None:
    if layout.offload == "none":
        call.remove("--optimizer-cpu-offload", "--optimizer-offload-fraction", "--overlap-cpu-optimizer-d2h-h2d")
    elif layout.offload:
        call.switch("--optimizer-cpu-offload", True)
        call.switch("--use-precision-aware-optimizer", True)
        if call.get("--fp8-recipe") not in (None, "delayed"):
            call.remove("--fp8-param-gather", "--reuse-grad-buf-for-mxfp8-param-ag")


def set_recompute(call: Invocation, layout: Candidate) -> None:
    granularity = layout.recompute_granularity
    if layout.mp_degree == 1 or (layout.use_recompute is not None and granularity != "full"):
        call.remove("--distribute-saved-activations")
    if layout.use_recompute is None:
        return
    layers = max(chunk_layers(call.job.model_cfg.num_layers, layout.pp_degree * layout.vpp_degree))
    own_group = (
        Fact(call.get("--recompute-num-layers"), "").whole() if call.get("--recompute-method") == "uniform" else None
    )
    call.remove("--recompute-activations", "--recompute-granularity", "--recompute-method", "--recompute-num-layers")
    if granularity != "core_attn":
        call.remove("--recompute-modules", "--moe-layer-recompute")
    if granularity:
        call.set("--recompute-granularity", "full" if granularity == "full" else "selective")
    if granularity == "full":
        if "full_iteration" not in (call.get("--cuda-graph-impl"), call.get("--cuda-graph-scope")):
            # A layer's graph cannot be run again for its backward pass.
            call.remove(*CUDA_GRAPH_FLAGS)
        is_partial = 0 < (layout.recompute_layers or 0) < layers
        group = own_group.value if own_group and layers % own_group.value == 0 else 1
        call.set("--recompute-method", "block" if is_partial else "uniform")
        call.set("--recompute-num-layers", layout.recompute_layers if is_partial else group)
