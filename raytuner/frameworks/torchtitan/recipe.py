"""Written by raytuner: your recipe in one layout."""

import os
from importlib import import_module
from math import ceil
from typing import Any
from unittest.mock import patch

from torch.distributed.pipelining import schedules
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.activation_remat import DefaultActivationRematConfig, FullActivationRematConfig

LAYOUT: dict[str, Any] = {}


def tuned() -> Any:
    config = _own_recipe()
    if LAYOUT["parallelism"]["pipeline_parallel_degree"] > 1:
        _fit_schedule(config.parallelism)
    for name, value in LAYOUT["parallelism"].items():
        setattr(config.parallelism, name, value)
    training, loader = config.training, config.dataloader
    tokens = LAYOUT["micro_batch_size"] * training.max_context_length
    if getattr(loader, "max_num_documents", None):
        share = tokens / training.num_tokens_per_microbatch_per_dp_rank
        loader.max_num_documents = ceil(loader.max_num_documents * share)
    training.num_tokens_per_microbatch_per_dp_rank = tokens
    training.num_tokens_per_train_step = LAYOUT["global_batch_size"] * training.max_context_length
    if LAYOUT["offload"] is not None:
        training.enable_cpu_offload = LAYOUT["offload"] == "all"
    if training.enable_cpu_offload and "dp_shard" not in config.debug.distinct_seed_mesh_axes:
        # On the host, the shards would otherwise all be initialised with the same random numbers.
        config.debug.distinct_seed_mesh_axes.append("dp_shard")
    if LAYOUT["recompute"] is not None:
        config.activation_remat = _remat(config.activation_remat)
    config = _with_settings(config, LAYOUT["settings"])
    if config.parallelism.context_parallel_degree > 1:
        return _with_context_parallel_attention(config)
    config.__post_init__()
    return config


def trial() -> Any:
    config = tuned()
    # Otherwise the learning rate's whole warm-up would be squeezed into the trial, which may then diverge.
    scheduler = config.optim.lr_scheduler
    scheduler.total_steps = max(scheduler.total_steps or config.training.steps, LAYOUT["trial_steps"])
    config.training.steps = LAYOUT["trial_steps"]
    config.metrics.log_freq = 1
    config.metrics.enable_tensorboard = config.metrics.enable_wandb = config.profiler.enable_profiling = False
    config.checkpointer = config.validator = None
    return config


def rehearsal() -> Any:
    config = trial()
    config.comm.backend = "fake"
    stage = int(os.environ.get("RANK", "0")) * config.parallelism.pipeline_parallel_degree // int(os.environ["NGPU"])
    os.environ["FAKE_PP_RANK"] = str(stage)
    return config


def _own_recipe() -> Any:
    # A recipe builds its model's config from these, so they have to hold from the start.
    names = ("tensor_parallel_degree", "expert_parallel_degree", "enable_sequence_parallel")
    early = {name: LAYOUT["parallelism"][name] for name in names}
    initialize = ParallelismConfig.__init__
    with patch.object(ParallelismConfig, "__init__", lambda self, **keys: initialize(self, **(keys | early))):
        return getattr(import_module(LAYOUT["module"]), LAYOUT["function"])()


def _with_settings(config: Any, settings: dict[str, Any]) -> Any:
    parallelism = config.parallelism
    if schedule := settings.get("pipeline_schedule"):
        names = {"zero_bubble": "InterleavedZeroBubble", "zero_bubble_v": "ZBVZeroBubble"}
        parallelism.pipeline_parallel_schedule, parallelism.pipeline_parallel_schedule_csv = names[schedule], ""
    if settings.get("defer_gradient_reduction"):
        parallelism.fsdp_defer_gradient_reduction = True
    if settings.get("cuda_graphs") is False:
        config.training.disable_cuda_graphs, config.optim.enable_cuda_graph = True, False
    if settings.get("async_tensor_parallel") and parallelism.enable_sequence_parallel:
        from torchtitan.config.transform import AsyncTensorParallelTransform, apply_transforms

        transform = AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)
        return apply_transforms(config, [transform])
    return config


def _fit_schedule(own: Any) -> None:
    """The recipe's pipeline schedule stays, unless it cannot run this many stages on each rank."""
    name, file, chunks = own.pipeline_parallel_schedule, own.pipeline_parallel_schedule_csv, LAYOUT["vpp_degree"]
    stages, micro_batches = (LAYOUT["parallelism"][key] for key in ("pipeline_parallel_degree", "num_pp_microbatches"))
    schedule = schedules.get_schedule_class(name)
    fits = issubclass(schedule, schedules.PipelineScheduleSingle) == (chunks == 1)
    if schedule in (schedules.ScheduleZBVZeroBubble, schedules.ScheduleDualPipeV):
        fits = chunks == 2 and micro_batches >= 2 * stages
    if file:
        # A file lists every action of every rank.
        fits &= (own.pipeline_parallel_degree, own.num_pp_microbatches) == (stages, micro_batches) and chunks <= 2
    if not fits:
        own.pipeline_parallel_schedule = usual = "Interleaved1F1B" if chunks > 1 else "1F1B"
        own.pipeline_parallel_schedule_csv = ""
        if file or "1F1B" not in name:
            print(f"raytuner: your schedule {file or name} cannot run this layout, which uses {usual}")


def _remat(own: Any) -> Any:
    if LAYOUT["recompute"] == "selective":
        return DefaultActivationRematConfig() if own is None or isinstance(own, FullActivationRematConfig) else own
    return FullActivationRematConfig() if LAYOUT["recompute"] == "full" else None


def _with_context_parallel_attention(config: Any) -> Any:
    from torchtitan.config.transform import ContextParallelTransform, apply_transforms
    from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention, cp_attention

    if any(config.model.traverse(cp_attention.CPInnerAttention.Config)):
        return apply_transforms(config, [])
    kinds = {
        FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
        VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
    }
    return apply_transforms(config, [ContextParallelTransform(inner_attention_map=kinds)])
