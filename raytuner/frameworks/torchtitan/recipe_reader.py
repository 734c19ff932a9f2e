"""Prints the keys of model_cfg and the layout of a torchtitan recipe: `MODULE FUNCTION GPUS`. It builds no model."""

import json
import sys
from importlib import import_module
from typing import Any


def look_up(holder: Any, path: str) -> Any:
    for name in path.split("."):
        holder = getattr(holder, name, None)
    return holder


config = getattr(import_module(sys.argv[1]), sys.argv[2])()
model, degrees, training = config.model, config.parallelism, config.training
layer, length = model.layers[-1], training.max_context_length
mp, pp, cp = degrees.tensor_parallel_degree, degrees.pipeline_parallel_degree, degrees.context_parallel_degree
replicas = max(int(sys.argv[3]) // (mp * pp * cp), 1)
micro_batch = training.num_tokens_per_microbatch_per_dp_rank // length
step_tokens = training.num_tokens_per_train_step
one_pass = micro_batch * replicas * (degrees.num_pp_microbatches if pp > 1 else 1)
model_cfg = {
    "global_batch_size": (step_tokens // length if step_tokens > 0 else one_pass) or None,
    "seq_length": length,
    "num_layers": len(model.layers),
    "hidden_size": model.dim,
    "num_attention_heads": look_up(layer, "attention.n_heads"),
    "num_key_value_heads": look_up(layer, "attention.qkv_linear.n_kv_heads"),
    "head_dim": look_up(layer, "attention.qkv_linear.head_dim"),
    "intermediate_size": look_up(layer, "feed_forward.routed_experts.w2.in_features")
    or look_up(layer, "feed_forward.w2.in_features"),
    "num_experts": look_up(layer, "feed_forward.router.num_experts"),
    "num_experts_per_tok": look_up(layer, "feed_forward.router.top_k"),
    "vocab_size": model.vocab_size,
    "gated_mlp": True,
    "tie_word_embeddings": model.enable_weight_tying,
    "precision": "bf16" if training.mixed_precision_param == "bfloat16" else "fp32",
    "fused_loss": "Chunked" in type(config.loss).__qualname__ or None,
}
kinds_of_layer = {(type(look_up(each, "attention")), type(look_up(each, "feed_forward"))) for each in model.layers}
not_read = {
    "attention": look_up(layer, "attention.qkv_linear") is None,
    "shared_experts": look_up(layer, "feed_forward.shared_experts") is not None,
    "unlike layers": len(kinds_of_layer) > 1,
}
model_cfg["unmodelled"] = [name for name, is_there in not_read.items() if is_there] or None
reshards = {"never": False, "always": True}.get(degrees.fsdp_reshard_after_forward, pp == 1)
is_selective = config.activation_remat is not None and "Full" not in type(config.activation_remat).__qualname__
chunks = 1 if degrees.pipeline_parallel_schedule in ("1F1B", "GPipe") else 2
if per_chunk := degrees.pipeline_parallel_layers_per_stage:
    ends = degrees.pipeline_parallel_first_stage_less_layers + degrees.pipeline_parallel_last_stage_less_layers
    chunks = max(-(-(len(model.layers) + ends) // per_chunk) // pp, 1)
layout = {
    "mp_degree": mp,
    "pp_degree": pp,
    "vpp_degree": chunks if pp > 1 else 1,
    "cp_degree": cp,
    "ep_degree": degrees.expert_parallel_degree,
    "sharding_degree": max(replicas // degrees.data_parallel_replicate_degree, 1),
    "sharding_stage": 3 if reshards else 2,
    "sequence_parallel": mp > 1 and degrees.enable_sequence_parallel,
    "micro_batch_size": micro_batch or None,
    "use_recompute": config.activation_remat is not None,
    "recompute_granularity": "core_attn" if is_selective else "full",
    "offload": "all" if training.enable_cpu_offload else "none",
}
print(json.dumps([model_cfg, layout]))
