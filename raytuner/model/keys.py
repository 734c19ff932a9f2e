"""The model_cfg section of a job file, and the Model that it describes. Field docstrings become the JSON Schema."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from raytuner.core import field_types as f
from raytuner.model.blocks import Attention, Block, LatentAttention, Mlp, Recurrence
from raytuner.model.description import Layers, Model
from raytuner.model.layer_pattern import layer_runs, parse_pattern

OPTIMIZERS = ("adam", "adam_bf16", "adam_8bit", "muon", "adafactor", "sgd")
_LayerPattern = Annotated[
    tuple[str, ...],
    PlainValidator(parse_pattern),
    f.AS_IT_IS,
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}),
]

_USUAL_TOKENS = 2048
_USUAL_VOCABULARY = 32_000
_USUAL_HEAD_DIM = 128
_USUAL_WIDTH_PER_LAYER = 128
_MOMENT_BYTES = {"adam": 8, "adam_bf16": 4, "adam_8bit": 2, "muon": 4, "adafactor": 0, "sgd": 4}
_SCALE_BITS_PER_WEIGHT = 0.5
"""Quantised weights share one fp32 scale per block of 64."""


class ModelKeys(f.Section):
    num_layers: f.Whole
    global_batch_size: f.Batch = None
    """Sequences per optimizer step. "auto" probes for one first."""
    hidden_size: f.Whole | None = None
    num_attention_heads: f.Whole | None = None
    num_key_value_heads: f.Whole | None = None
    """Default: as many as attention heads."""
    intermediate_size: f.Whole | None = None
    """Width of the MLP, or of one expert."""
    gated_mlp: f.Bool | None = None
    """Three MLP matrices (SwiGLU). Default: true unless the MLP is four times the hidden size."""
    vocab_size: f.Count | None = None
    """0 for a model without one, such as a vision transformer."""
    seq_length: f.Whole | None = None
    max_sequence_length: f.Whole | None = None
    """Stands in for seq_length in estimates."""
    max_seq_length: f.Whole | None = None
    """Tokens per sample in the unified columns of dp_estimation (default 2048)."""
    num_experts: f.Whole | None = None
    """Experts per layer of a mixture-of-experts model."""
    num_experts_per_tok: f.Whole = 2
    head_dim: f.Whole | None = None
    """Default: the hidden size over the heads."""
    tie_word_embeddings: f.Bool = False
    has_dropout: f.Bool | None = None
    """After each block. Default: true unless the MLP is gated, as GPT has it and Llama does not."""

    layer_pattern: _LayerPattern = ()
    """Runs of layers, such as "3 x attention + mlp", which repeat to fill num_layers. Default: all alike."""
    dense_intermediate_size: f.Count | None = None
    """Width of the dense MLPs of a model that also has experts."""
    shared_expert_intermediate_size: f.Count | None = None
    """Width of a layer's shared experts together."""
    expert_latent_size: f.Count | None = None
    """The width to which tokens are narrowed on their way to the experts."""
    kv_lora_rank: f.Count | None = None
    """Makes the attention latent, as DeepSeek's is. head_dim then includes qk_rope_head_dim."""
    q_lora_rank: f.Count | None = None
    qk_rope_head_dim: f.Count | None = None
    v_head_dim: f.Count | None = None
    attention_output_gate: f.Bool = False
    sliding_window: f.Count | None = None
    """The tokens that a sliding_attention block sees."""
    sliding_head_dim: f.Count | None = None
    sliding_key_value_heads: f.Count | None = None
    linear_key_size: f.Count | None = None
    """Of a linear_attention block, over all its heads."""
    linear_value_size: f.Count | None = None
    mamba_inner_size: f.Count | None = None
    mamba_state_size: f.Count | None = None
    mamba_groups: f.Count | None = None
    mtp_layers: f.Count | None = None
    """The multi-token-prediction layers that are trained."""
    vision_parameters: f.NotNegative | None = None
    """Of a vision or audio tower, which counts as extra weight."""
    counted_parameters: f.Positive | None = None
    """The language model's true size, where the keys above do not account for it."""
    unmodelled: f.Words = ()
    """Keys of the model's config that nothing here accounts for. They make the estimates less sure."""

    precision: Annotated[Literal["bf16", "fp16", "fp32", "fp8"], f.choice("bf16", "fp16", "fp32", "fp8")] = "bf16"
    """Of weights and activations. Under fp8, the layers' matrices multiply in 8 bits, and the rest is bf16."""
    optimizer: Annotated[str, f.choice(*OPTIMIZERS), Field(json_schema_extra={"enum": [*OPTIMIZERS]})] = "adam"
    """adam has fp32 master weights and moments; adam_bf16 has neither."""
    fp32_gradients: f.Bool = True
    """Default: true, except with adam_bf16."""
    flash_attention: f.Bool = True
    """False if attention keeps its score matrices."""
    trainable_share: Annotated[f.Positive, Field(le=1)] = 1
    """The share of the parameters that is trained; with lora_rank, it is worked out."""
    lora_rank: f.Whole | None = None
    """The model's own weights are frozen, and adapters of this rank are trained."""
    weight_bits: Annotated[f.Whole, Field(le=16)] | None = None
    """Of the frozen weights, if they are quantised: usually 4 or 8."""
    fused_loss: f.Bool = False
    """The loss never holds all logits at once, as with Liger's kernel."""
    sequences_per_sample: f.Whole = 1
    """2 where a sample is a chosen and a rejected answer, as under DPO."""
    reference_model: f.Bool = False
    """A frozen copy of the model is held too, and runs every sample."""
    generator_memory_share: Annotated[f.NotNegative, Field(lt=1)] = 0
    """The share of each GPU's memory that a generator on the same GPUs takes, such as a colocated vLLM."""
    generation_cycle_steps: f.Whole | None = None
    """For a training that generates its samples: the steps from one generation to the next. Whole cycles are timed."""

    @property
    def whole_numbers(self) -> dict[str, int]:
        return {key: value for key, value in self if isinstance(value, int) and key != "global_batch_size"}

    @property
    def tokens_per_sample(self) -> int | None:
        return self.seq_length or self.max_sequence_length or self.max_seq_length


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
        vocabulary=float(_USUAL_VOCABULARY if keys.vocab_size is None else keys.vocab_size),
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
        sequences_per_sample=keys.sequences_per_sample,
        has_reference_model=keys.reference_model,
        generator_memory_share=keys.generator_memory_share,
        stated=keys.whole_numbers,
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
