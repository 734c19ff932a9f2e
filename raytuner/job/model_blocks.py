"""From the keys of model_cfg to a Model made of blocks."""

from dataclasses import replace

from raytuner.core.blocks import Attention, Block, LatentAttention, Mlp, Recurrence
from raytuner.core.model import Layers, Model
from raytuner.job.layer_pattern import layer_runs
from raytuner.job.model_keys import ModelKeys

_USUAL_TOKENS = 2048
_USUAL_VOCABULARY = 32_000
_USUAL_HEAD_DIM = 128
_USUAL_WIDTH_PER_LAYER = 128
_MOMENT_BYTES = {"adam": 8, "adam_bf16": 4, "adam_8bit": 2, "muon": 4, "adafactor": 0, "sgd": 4}
_SCALE_BITS_PER_WEIGHT = 0.5
"""Quantised weights share one fp32 scale per block of 64."""


def model_of(keys: ModelKeys) -> Model:
    heads, head_dim = keys.num_attention_heads, keys.head_dim or _USUAL_HEAD_DIM
    hidden = keys.hidden_size or (heads * head_dim if heads else _USUAL_WIDTH_PER_LAYER * keys.num_layers)
    is_gated = keys.intermediate_size not in (None, 4 * hidden) if keys.gated_mlp is None else keys.gated_mlp
    blocks = _token_mixers(keys, hidden, heads or max(hidden // head_dim, 1)) | _mlps(keys, hidden, is_gated)
    runs = layer_runs(keys.layer_pattern or ["attention + experts"], keys.num_layers)
    is_half, is_all_half = keys.precision != "fp32", keys.optimizer == "adam_bf16"
    has_wide_gradients = keys.fp32_gradients and (not is_all_half or "fp32_gradients" in keys.model_fields_set)
    master_bytes = 4 * (is_half and not is_all_half)
    needed = {"hidden_size": keys.hidden_size, "seq_length": keys.tokens_per_sample}
    fully_trained = Model(
        layers=tuple(Layers(count, tuple(blocks[name] for name in names)) for count, names in runs),
        hidden=float(hidden),
        vocabulary=float(keys.vocab_size or _USUAL_VOCABULARY),
        tokens=float(keys.tokens_per_sample or _USUAL_TOKENS),
        has_tied_embeddings=keys.tie_word_embeddings,
        has_dropout=not is_gated if keys.has_dropout is None else keys.has_dropout,
        value_bytes=2 if is_half else 4,
        gradient_bytes=4 if has_wide_gradients or not is_half else 2,
        optimizer_bytes=_MOMENT_BYTES[keys.optimizer] + master_bytes,
        master_bytes=master_bytes,
        layer_weight_bytes=(keys.weight_bits + _SCALE_BITS_PER_WEIGHT) / 8 if keys.weight_bits else None,
        has_fused_loss=keys.fused_loss,
        has_adapters=bool(keys.lora_rank),
        multiplies_in_fp8=keys.precision == "fp8",
        prediction_layers=keys.mtp_layers or 0,
        vision_parameters=keys.vision_parameters or 0,
        counted_parameters=keys.counted_parameters,
        stated={key: value for key, value in keys if isinstance(value, int) and key != "global_batch_size"},
        missing=tuple(key for key, value in needed.items() if value is None),
        unmodelled=keys.unmodelled,
    )
    is_lora = keys.lora_rank and keys.trainable_share == 1
    share = _lora_share(keys.lora_rank or 0, fully_trained) if is_lora else keys.trainable_share
    return replace(
        fully_trained,
        trained_share=share,
        gradient_bytes=fully_trained.gradient_bytes * share,
        optimizer_bytes=fully_trained.optimizer_bytes * share,
        master_bytes=master_bytes * share,
    )


def _token_mixers(keys: ModelKeys, hidden: int, heads: int) -> dict[str, Block]:
    attention = Attention(
        heads=float(heads),
        kv_heads=float(keys.num_key_value_heads or heads),
        head_dim=keys.head_dim or hidden / heads,
        keeps_scores=not keys.flash_attention,
        has_output_gate=keys.attention_output_gate,
    )
    latent = LatentAttention(
        heads=attention.heads,
        head_dim=attention.head_dim,
        rotary_dim=min(keys.qk_rope_head_dim or 0, attention.head_dim),
        value_dim=keys.v_head_dim or attention.head_dim,
        query_rank=keys.q_lora_rank or 0,
        key_value_rank=keys.kv_lora_rank or 0,
        keeps_scores=attention.keeps_scores,
    )
    sliding = replace(
        attention,
        window=keys.sliding_window,
        kv_heads=keys.sliding_key_value_heads or attention.kv_heads,
        head_dim=keys.sliding_head_dim or attention.head_dim,
    )
    inner, state = keys.mamba_inner_size or 2 * hidden, keys.mamba_state_size or _USUAL_HEAD_DIM
    key, value = keys.linear_key_size or hidden, keys.linear_value_size or hidden
    return {
        "attention": latent if keys.kv_lora_rank else attention,
        "sliding_attention": sliding,
        "encoder_attention": replace(attention, is_causal=False),
        "cross_attention": replace(attention, is_causal=False),
        "linear_attention": Recurrence(2 * (key + value), value, _USUAL_HEAD_DIM),
        "mamba": Recurrence(2 * (inner + (keys.mamba_groups or 1) * state), inner, state),
    }


def _mlps(keys: ModelKeys, hidden: int, is_gated: bool) -> dict[str, Block]:
    width = keys.intermediate_size or hidden * (8 / 3 if is_gated else 4.0)
    experts = Mlp(
        width=width,
        is_gated=is_gated,
        experts=keys.num_experts or 1,
        active_experts=min(keys.num_experts_per_tok, keys.num_experts or 1),
        shared_width=keys.shared_expert_intermediate_size or 0,
        latent=keys.expert_latent_size or 0,
    )
    dense = Mlp(keys.dense_intermediate_size or width, is_gated)
    return {"mlp": dense, "experts": experts if experts.experts > 1 else Mlp(width, is_gated)}


def _lora_share(rank: int, model: Model) -> float:
    """With an adapter on every matrix of a layer, which is the most that LoRA trains."""
    adapters = model.sum_over_matrices(lambda each: rank * (each.rows + each.columns) * each.copies)
    return min(adapters / model.sum_over_matrices(lambda each: each.rows * each.columns * each.copies), 1)
