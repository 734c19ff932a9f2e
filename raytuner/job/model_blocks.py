"""From the keys of model_cfg to a Model made of blocks."""

from raytuner.core.model import Attention, Layers, Mlp, Model
from raytuner.job.schema import ModelKeys

_USUAL_TOKENS = 2048
_USUAL_VOCABULARY = 32_000
_USUAL_HEAD_DIM = 128
_USUAL_WIDTH_PER_LAYER = 128
_MOMENT_BYTES = {"adam": 8, "adam_8bit": 2, "muon": 4, "adafactor": 0, "sgd": 4}
_SCALE_BITS_PER_WEIGHT = 0.5
"""Quantised weights share one fp32 scale per block of 64."""


def model_of(keys: ModelKeys) -> Model:
    heads, head_dim = keys.num_attention_heads, keys.head_dim or _USUAL_HEAD_DIM
    hidden = keys.hidden_size or (heads * head_dim if heads else _USUAL_WIDTH_PER_LAYER * keys.num_layers)
    heads = heads or max(hidden // head_dim, 1)
    is_gated = keys.intermediate_size not in (None, 4 * hidden) if keys.gated_mlp is None else keys.gated_mlp
    attention = Attention(
        heads=float(heads),
        kv_heads=float(keys.num_key_value_heads or heads),
        head_dim=keys.head_dim or hidden / heads,
        keeps_scores=not keys.flash_attention,
    )
    mlp = Mlp(
        width=keys.intermediate_size or hidden * (8 / 3 if is_gated else 4.0),
        is_gated=is_gated,
        experts=keys.num_experts or 1,
        active_experts=min(keys.num_experts_per_tok, keys.num_experts or 1),
    )
    is_half = keys.precision != "fp32"
    share = keys.trainable_share
    if keys.lora_rank and share == 1:
        share = _lora_share(keys.lora_rank, hidden, attention, mlp)
    needed = {"hidden_size": keys.hidden_size, "seq_length": keys.tokens_per_sample}
    return Model(
        layers=(Layers(keys.num_layers, (attention, mlp)),),
        hidden=float(hidden),
        vocabulary=float(keys.vocab_size or _USUAL_VOCABULARY),
        tokens=float(keys.tokens_per_sample or _USUAL_TOKENS),
        has_tied_embeddings=keys.tie_word_embeddings,
        # GPT-style models have dropout. Those with a gated MLP, such as Llama, have none.
        has_dropout=not is_gated,
        value_bytes=2 if is_half else 4,
        gradient_bytes=(4 if keys.fp32_gradients or not is_half else 2) * share,
        optimizer_bytes=_optimizer_bytes(keys.optimizer, is_half) * share,
        layer_weight_bytes=(keys.weight_bits + _SCALE_BITS_PER_WEIGHT) / 8 if keys.weight_bits else None,
        has_fused_loss=keys.fused_loss,
        stated={key: value for key, value in keys if isinstance(value, int) and key != "global_batch_size"},
        missing=tuple(key for key, value in needed.items() if value is None),
    )


def _optimizer_bytes(optimizer: str, is_half: bool) -> int:
    """The moments, and a master copy of half-precision weights. adam_bf16 has two bf16 moments and no such copy."""
    return 4 if optimizer == "adam_bf16" else _MOMENT_BYTES[optimizer] + 4 * is_half


def _lora_share(rank: int, hidden: float, attention: Attention, mlp: Mlp) -> float:
    """With an adapter on every matrix of a layer, which is the most that LoRA trains."""
    query, key_value = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    widths = [query, query, key_value, key_value, *[mlp.width] * (2 + mlp.is_gated) * mlp.experts]
    return min(sum(rank * (hidden + width) for width in widths) / sum(hidden * width for width in widths), 1)
