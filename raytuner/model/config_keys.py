"""The keys of model_cfg, from a model's Hugging Face config.json. No code is run."""

from typing import Any

from raytuner.core.errors import InputError
from raytuner.model.layer_pattern import has_mamba, layer_kinds, shortest_pattern
from raytuner.model.published_config import PublishedConfig, config_path, plain_keys, whole_or_none

_SPELLINGS = {
    "num_layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers"),
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model", "dim"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"),
    "num_key_value_heads": ("num_key_value_heads", "num_kv_heads", "multi_query_group_num", "kv_n_heads"),
    "head_dim": ("head_dim", "d_kv", "kv_channels", "attention_head_dim"),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "seq_length": ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length"),
}
_MLP_WIDTHS = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", "encoder_ffn_dim")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k", "moe_topk", "moe_top_k")
_SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_SHARED_COUNTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
_ACTIVATIONS = (
    *("mlp_hidden_act", "feed_forward_proj", "hidden_act", "hidden_activation", "activation_function", "ffn_act_fn"),
)
_OF_OTHER_MODELS = (
    *("num_mel_bins", "conv_dim", "input_feat_per_channel", "depths", "hidden_sizes", "num_frames"),
    *("_diffusers_version", "decoder_hidden_size", "backbone", "backbone_config", "pretrained_cfg"),
)
"""Keys of speech, convolutional, hierarchical, video, diffusion and detection models."""
_MOST_LAYERS = 10_000
# These types have a property that their configs do not show.
_GATED_TYPES = ("gemma", "chatglm", "bitnet", "dbrx", "lfm2", "modernbert")
_OUTPUT_GATED_TYPES = ("qwen3_next", "qwen3_5", "afmoe")
_TIED_TYPES = ("gemma", "cohere", "mamba")


class NoEstimatesError(InputError):
    """The config is sound, but of a kind of model that the estimates do not describe."""


def model_shape(model: str) -> dict[str, Any]:
    """For a config.json, a folder with one, or a name on the Hub. seq_length is the longest that the model takes."""
    return shape_of(PublishedConfig(config_path(model)))


def shape_of(config: PublishedConfig) -> dict[str, Any]:
    shape: dict[str, Any] = {key: size for key, names in _SPELLINGS.items() if (size := config.size(*names))}
    has_two_towers = config.get("logit_scale_init_value") or _is_of_type(config, ("clip", "siglip"))
    if has_two_towers or config.get(*_OF_OTHER_MODELS) or (config.get("image_size") and "vocab_size" not in shape):
        return _image_encoder(config, shape)
    if isinstance(types := config.get("layers_block_type"), list) and types:
        shape = {"num_layers": len(types)} | shape
    for key in ("num_layers", "hidden_size", *["num_attention_heads"] * (not has_mamba(config))):
        if key not in shape:
            raise InputError(f"{config.path} has none of {', '.join(_SPELLINGS[key])}; is it a transformer's config?")
    if max(shape["num_layers"], config.size("num_decoder_layers", "decoder_layers") or 0) > _MOST_LAYERS:
        raise InputError(f"{config.path} has more than {_MOST_LAYERS:,} layers; is it a transformer's config?")
    shape |= _mlp_keys(config, shape["hidden_size"])
    has_mlp = not has_mamba(config) or "mamba" not in config.text("model_type")
    kinds = layer_kinds(config, shape["num_layers"], "num_experts" in shape, has_mlp)
    used = {name for kind in kinds for name in kind}
    shape |= {"num_layers": len(kinds), **_attention_keys(config, shape, used)}
    shape |= _recurrence_keys(config, shape["hidden_size"], used)
    if "mlp" not in used:
        shape["dense_intermediate_size"] = None
    if {*kinds} != {("attention", "experts" if "num_experts" in shape else "mlp")}:
        shape["layer_pattern"] = shortest_pattern(kinds)
    if shape.get("head_dim") == shape["hidden_size"] / shape.get("num_attention_heads", 1):
        del shape["head_dim"]
    # A config leaves the key out where it is true, which is Transformers' default; Llama and its kin default to false.
    is_usually_tied = not shape["gated_mlp"] or _is_of_type(config, _TIED_TYPES) or "cross_attention" in used
    shape["tie_word_embeddings"] = config.is_on("tie_word_embeddings", default=is_usually_tied)
    has_dropout = bool(config.get("resid_pdrop", "hidden_dropout", "hidden_dropout_prob", "dropout", "dropout_rate"))
    shape["has_dropout"] = has_dropout if has_dropout == shape["gated_mlp"] else None
    shape["vision_parameters"] = sum(_tower_parameters(config.get(f"{n}_config")) for n in ("vision", "audio")) or None
    shape["unmodelled"] = config.unread_sizes() or None
    return {key: value for key, value in shape.items() if value is not None}


def _image_encoder(config: PublishedConfig, shape: dict[str, Any]) -> dict[str, Any]:
    """A plain vision transformer. Raises NoEstimatesError for any other model that is no language model."""
    image, patch = config.size("image_size"), config.size("patch_size")
    sizes = {key: shape.get(key) for key in ("num_layers", "hidden_size", "num_attention_heads")}
    if not (image and patch and all(sizes.values())) or config.get(*_OF_OTHER_MODELS) or "vocab_size" in shape:
        raise NoEstimatesError(f"{config.path} is of neither a language model nor a plain vision transformer")
    tokens = (image // patch) ** 2 + 1 + (config.size("num_register_tokens") or 0)
    width = config.size("intermediate_size") or (config.size("mlp_ratio") or 4) * shape["hidden_size"]
    keys = {"intermediate_size": width, "gated_mlp": config.is_on("use_swiglu_ffn"), "has_dropout": False}
    return sizes | keys | {"vocab_size": 0, "seq_length": tokens, "layer_pattern": ["encoder_attention + mlp"]}


def _is_of_type(config: PublishedConfig, names: tuple[str, ...]) -> bool:
    return any(name in config.text("model_type") for name in names)


def _mlp_keys(config: PublishedConfig, hidden: int) -> dict[str, Any]:
    activation = config.text(*_ACTIVATIONS)
    is_gated = any(word in activation for word in ("silu", "swish", "glu", "gated")) or _is_of_type(
        config, _GATED_TYPES
    )
    width = config.size(*_MLP_WIDTHS) or (config.size("expansion_ratio") or 4) * hidden
    config.size("decoder_ffn_dim", "decoder_attention_heads")
    experts, active = config.size(*_EXPERT_COUNTS) or 1, config.size(*_ACTIVE_EXPERTS)
    expert_width = config.size("moe_intermediate_size", "expert_ffn_hidden_size") or width
    shared_width, shared_count = config.size(*_SHARED_WIDTHS), config.size(*_SHARED_COUNTS)
    if experts == 1 or not config.is_on("is_moe", default=True):
        width = config.size("intermediate_size_mlp") or shared_width or width
        return {"intermediate_size": width, "gated_mlp": is_gated}
    # Llama 4 has one shared expert, and no key for it.
    shared_count = shared_count or _is_of_type(config, ("llama4",))
    return {
        "intermediate_size": expert_width,
        "gated_mlp": is_gated,
        "num_experts": experts,
        "num_experts_per_tok": active,
        "dense_intermediate_size": config.size("intermediate_size_mlp", "dense_intermediate_size") or width,
        "shared_expert_intermediate_size": shared_width or shared_count * expert_width or None,
        "expert_latent_size": config.size("moe_latent_size"),
    }


def _attention_keys(config: PublishedConfig, shape: dict[str, Any], used: set[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if config.is_on("multi_query") and not config.is_on("new_decoder_architecture"):
        keys["num_key_value_heads"] = 1
    if config.is_on("attn_output_gate", default=_is_of_type(config, _OUTPUT_GATED_TYPES)):
        keys["attention_output_gate"] = True
    if config.size("kv_lora_rank"):
        keys |= {key: config.size(key) for key in ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim")}
        parts = (config.size("qk_nope_head_dim") or 0) + (keys["qk_rope_head_dim"] or 0)
        keys["head_dim"] = config.size("qk_head_dim") or parts or shape.get("head_dim")
    if "sliding_attention" in used:
        keys["sliding_window"] = config.size("sliding_window")
    for name, own_name, sliding_name in (
        ("global_head_dim", "head_dim", "sliding_head_dim"),
        ("num_global_key_value_heads", "num_key_value_heads", "sliding_key_value_heads"),
    ):
        if size := config.size(name):
            keys |= {own_name: size, sliding_name: shape.get(own_name)}
    return keys


def _recurrence_keys(config: PublishedConfig, hidden: int, used: set[str]) -> dict[str, Any]:
    def product(heads: tuple[str, ...], width: tuple[str, ...]) -> int | None:
        return (config.size(*heads) or 0) * (config.size(*width) or 0) or None

    keys: dict[str, Any] = {}
    if "linear_attention" in used:
        for part in ("key", "value"):
            keys[f"linear_{part}_size"] = product((f"linear_num_{part}_heads",), (f"linear_{part}_head_dim",))
    if "mamba" in used:
        by_heads = product(("mamba_num_heads", "mamba_n_heads"), ("mamba_head_dim", "mamba_d_head"))
        expanded = hidden * (config.size("mamba_expand", "expand") or 2)
        keys["mamba_inner_size"] = config.size("mamba_d_ssm") or by_heads or expanded
        keys["mamba_state_size"] = config.size("ssm_state_size", "mamba_d_state", "state_size")
        keys["mamba_groups"] = config.size("mamba_n_groups", "n_groups")
    return keys


def _tower_parameters(section: Any) -> int:
    """As a plain transformer, which is within a third for the usual towers."""
    keys = plain_keys(section)

    def size(*names: str) -> int:
        return next(filter(None, (whole_or_none(keys.get(name)) for name in names)), 0)

    hidden = size("embed_dim", "hidden_size", "d_model")
    width = size("intermediate_size", "encoder_ffn_dim") or 4 * hidden
    return size("depth", "num_hidden_layers", "encoder_layers") * hidden * (4 * hidden + 2 * width)
