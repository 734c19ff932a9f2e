"""torchtitan. It has no flag for a layout, so each one gets a recipe that wraps the user's."""

from collections.abc import Iterator
from pprint import pformat
from typing import Any, ClassVar

from raytuner.core.candidate import Candidate
from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.trainer_rules import is_sharded
from raytuner.logs.formats import LogStyle
from raytuner.space.rules import Rule

_MODULE = "raytuner_recipe"
_RECIPE = '''"""Written by raytuner: the recipe {module}.{function} in one layout."""

from importlib import import_module
from math import ceil
from unittest.mock import patch

from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.activation_remat import FullActivationRematConfig

PARALLELISM = {parallelism}
MICRO_BATCH_SIZE = {layout.micro_batch_size}
GLOBAL_BATCH_SIZE = {layout.global_batch_size}
RECOMPUTE = {layout.use_recompute}
OFFLOAD = {layout.offload!r}


def tuned():
    config = _own_recipe()
    for name, value in PARALLELISM.items():
        setattr(config.parallelism, name, value)
    training, loader = config.training, config.dataloader
    tokens = MICRO_BATCH_SIZE * training.max_context_length
    if getattr(loader, "max_num_documents", None):
        share = tokens / training.num_tokens_per_microbatch_per_dp_rank
        loader.max_num_documents = ceil(loader.max_num_documents * share)
    training.num_tokens_per_microbatch_per_dp_rank = tokens
    training.num_tokens_per_train_step = GLOBAL_BATCH_SIZE * training.max_context_length
    if OFFLOAD is not None:
        training.enable_cpu_offload = OFFLOAD == "all"
    if training.enable_cpu_offload and "dp_shard" not in config.debug.distinct_seed_mesh_axes:
        # On the host, the shards would otherwise all be initialised with the same random numbers.
        config.debug.distinct_seed_mesh_axes.append("dp_shard")
    if RECOMPUTE is not None:
        config.activation_remat = FullActivationRematConfig() if RECOMPUTE else None
    if config.parallelism.context_parallel_degree > 1:
        return _with_context_parallel_attention(config)
    config.__post_init__()
    return config


def trial():
    config = tuned()
    # Otherwise the learning rate's whole warm-up would be squeezed into the trial, which may then diverge.
    scheduler = config.optim.lr_scheduler
    scheduler.total_steps = max(scheduler.total_steps or config.training.steps, {steps})
    config.training.steps = {steps}
    config.metrics.log_freq = 1
    config.metrics.enable_tensorboard = config.metrics.enable_wandb = config.profiler.enable_profiling = False
    config.checkpointer = config.validator = None
    return config


def rehearsal():
    config = trial()
    config.comm.backend = "fake"
    return config


def _own_recipe():
    # A recipe builds its model's config from these, so they have to hold from the start.
    names = ("tensor_parallel_degree", "expert_parallel_degree", "enable_sequence_parallel")
    early = {{name: PARALLELISM[name] for name in names if name in PARALLELISM}}
    initialize = ParallelismConfig.__init__
    with patch.object(ParallelismConfig, "__init__", lambda self, **keys: initialize(self, **(keys | early))):
        return getattr(import_module({module!r}), {function!r})()


def _with_context_parallel_attention(config):
    from torchtitan.config.transform import ContextParallelTransform, apply_transforms
    from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention, cp_attention

    if any(config.model.traverse(cp_attention.CPInnerAttention.Config)):
        return apply_transforms(config, [])
    kinds = {{
        FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
        VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
    }}
    return apply_transforms(config, [ContextParallelTransform(inner_attention_map=kinds)])
'''


class TorchTitan(Framework):
    axes: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("dp_degree", "mp_degree", "pp_degree", "vpp_degree", "cp_degree", "ep_degree"), "auto"),
        "sharding_degree": "auto",
        "sharding_stage": [2, 3],
        "sequence_parallel": "auto",
        "micro_batch_size": "auto",
        "use_recompute": "auto",
        "offload": ["none", "all"],
    }
    example_command = "python -m torchtitan.train --module torchtitan_recipes.models.llama3 --config llama3_8b"
    log_style = LogStyle(
        "tps", step_pattern=r"step: *(\d+)", memory_pattern=r"memory: *([\d.]+)GiB\(", memory_unit_mib=1024
    )
    defaults: ClassVar[dict[str, Any]] = {"use_sequence_parallel": True, "sharding_stage": "auto"}
    waived_rules = ("pipeline_stage", "interleaving_depth", "expert_ranks")
    has_uneven_pipeline = True

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        return {"torchtitan": "0.4"}

    def constraints(self, call: Invocation) -> Iterator[Rule]:
        model = call.job.model_cfg
        reason = "vpp above 1 needs pp of 2 or more"
        yield Rule("interleaving_depth", reason, lambda c: c.vpp_degree == 1 or c.pp_degree > 1, "vpp_degree")
        yield Rule(
            "expert_ranks",
            "ep must divide sharding x cp x mp, whose ranks it reuses",
            lambda c: (
                (c.sharding_degree if is_sharded(c) else 1) * (c.cp_degree or 1) * c.mp_degree % (c.ep_degree or 1) == 0
            ),
            "sharding_stage",
        )
        yield Rule(
            "interleaving_chunks",
            "torchtitan takes a number of layers per chunk, and none gives exactly pp x vpp chunks",
            lambda c: c.vpp_degree == 1 or _interleaved_split(model.num_layers, c.pp_degree * c.vpp_degree) is not None,
            "vpp_degree",
        )
        if call.job.offload:
            yield Rule("offload_sharding", "offload needs sharding", lambda c: c.offload != "all" or is_sharded(c))
        if model.num_experts:
            reason = "a mixture of experts needs ep of at least mp"
            yield Rule("expert_width", reason, lambda c: (c.ep_degree or 1) >= c.mp_degree, "ep_degree")
        if model.tie_word_embeddings:
            reason = "tied embeddings rule out a pipeline"
            yield Rule("tied_embeddings", reason, lambda c: c.pp_degree == 1, "pp_degree")
        if heads := model.num_key_value_heads or model.num_attention_heads:
            yield Rule(
                "context_heads",
                f"cp splits the heads of the default attention, so mp x cp must divide the {heads} key-value heads",
                lambda c: heads % (c.mp_degree * (c.cp_degree or 1)) == 0,
                "cp_degree",
            )

    def configure(self, call: Invocation, layout: Candidate) -> None:
        module, function = call.get("--module"), call.get("--config")
        if not (module and function):
            raise call.error("the command needs --module and --config, as torchtitan 0.4 takes them")
        parallelism = pformat(_parallelism(layout, call.job.model_cfg.num_layers), sort_dicts=False)
        values = {"module": module, "function": function, "parallelism": parallelism}
        call.write_module(_MODULE, _RECIPE.format(layout=layout, steps=call.trial_steps, **values))
        call.set("--module", _MODULE)
        call.set("--config", "tuned")

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        call.set("--config", "trial")
        call.set("--output-dir", f"{call.trial_dir}/output")
        call.remove("--resume-step")

    def fake_peers(self, call: Invocation, layout: Candidate) -> None:
        call.set("--config", "rehearsal")
        call.env["NGPU"] = str(layout.num_gpus)


def _interleaved_split(layers: int, chunks: int) -> tuple[int, int] | None:
    """The layers per chunk, and as how many layers the embedding and the loss count together."""
    per_chunk = -(-layers // chunks)
    ends = min(per_chunk * chunks - layers, 2)
    return (per_chunk, ends) if -(-(layers + ends) // per_chunk) == chunks else None


def _parallelism(c: Candidate, layers: int) -> dict[str, Any]:
    has_pipeline, interleaves = c.pp_degree > 1, c.vpp_degree > 1
    per_chunk, ends = (interleaves and _interleaved_split(layers, c.pp_degree * c.vpp_degree)) or (None, 0)
    # By default torchtitan reshards after the forward pass, except in a pipeline.
    reshard = "never" if c.sharding_stage == 2 else "always" if c.sharding_stage == 3 and has_pipeline else "default"
    return {
        "data_parallel_replicate_degree": c.dp_degree,
        "data_parallel_shard_degree": c.sharding_degree,
        "fsdp_reshard_after_forward": reshard,
        "tensor_parallel_degree": c.mp_degree,
        "enable_sequence_parallel": bool(c.sequence_parallel),
        "context_parallel_degree": c.cp_degree,
        "expert_parallel_degree": c.ep_degree,
        "pipeline_parallel_degree": c.pp_degree,
        "num_pp_microbatches": c.gradient_accumulation_steps if has_pipeline else 1,
        "pipeline_parallel_schedule": "Interleaved1F1B" if interleaves else "1F1B",
        "pipeline_parallel_layers_per_stage": per_chunk,
        "pipeline_parallel_module_fqns_per_model_part": None,
        "pipeline_parallel_first_stage_less_layers": int(ends == 2),
        "pipeline_parallel_last_stage_less_layers": int(ends > 0),
    }
