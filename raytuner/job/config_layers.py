"""Which blocks each layer has, from the many ways in which Hugging Face configs say so."""

from raytuner.job.layer_pattern import LayerKind
from raytuner.job.published_config import PublishedConfig, whole_or_none

BLOCK_OF_LETTER = {"M": "mamba", "G": "linear_attention", "*": "attention", "-": "mlp", "E": "experts"}
"""Nemotron-H and Megatron spell a hybrid model with a letter for each layer, which has only one block."""
_MIXER_OF_TYPE = {
    **dict.fromkeys(("full_attention", "attention", "global", "chunked_attention"), "attention"),
    # In training, sparse attention costs about as much as full attention does.
    "deepseek_sparse_attention": "attention",
    **dict.fromkeys(("sliding_attention", "local"), "sliding_attention"),
    **{"linear_attention": "linear_attention", "mamba": "mamba"},
}
_TYPE_KEYS = ("layer_types", "layers_block_type")


def layer_kinds(config: PublishedConfig, layers: int, has_experts: bool, has_mlp: bool) -> list[LayerKind]:
    if one_block_each := _single_blocks(config):
        return [(name,) for name in one_block_each]
    mlps = _mlps(config, layers) if has_experts else [("mlp",) * has_mlp] * layers
    if config.is_on("is_encoder_decoder") or config.size("num_decoder_layers", "decoder_layers"):
        decoders = config.size("num_decoder_layers", "decoder_layers") or layers
        decoder = [("attention", "cross_attention", *mlps[index % layers]) for index in range(decoders)]
        return [*(("encoder_attention", *mlp) for mlp in mlps), *decoder]
    return [(*mixer, *mlp) for mixer, mlp in zip(_mixers(config, layers), mlps)]


def has_mamba(config: PublishedConfig) -> bool:
    return bool(config.size("ssm_state_size", "mamba_d_state", "state_size"))


def _single_blocks(config: PublishedConfig) -> list[str]:
    letters, types = config.get("hybrid_override_pattern"), config.get("layers_block_type")
    if isinstance(letters, str) and set(letters) <= BLOCK_OF_LETTER.keys():
        return [BLOCK_OF_LETTER[letter] for letter in letters]
    if isinstance(types, list) and {"moe", "mlp"} & {*map(str, types)}:
        own = {"moe": "experts", "mlp": "mlp", "linear_attention": "mamba"}
        return [(_MIXER_OF_TYPE | own).get(str(name), "attention") for name in types]
    config.give_up_on("hybrid_override_pattern")
    return []


def _mixers(config: PublishedConfig, layers: int) -> list[LayerKind]:
    recurrent = "mamba" if has_mamba(config) else "linear_attention"
    window = config.size("sliding_window") and config.is_on("use_sliding_window", default=True)
    full_every = config.size("full_attention_interval", "attn_layer_period")
    global_every = config.size("sliding_window_pattern", "_sliding_window_pattern")
    offset, listed = config.size("attn_layer_offset"), config.numbers("attn_layer_indices")
    if isinstance(types := config.get(*_TYPE_KEYS), list) and types:
        names = [(_MIXER_OF_TYPE | {"linear_attention": recurrent}).get(str(name)) for name in types]
        if not all(names):
            config.give_up_on(*_TYPE_KEYS)
        return [(names[index % len(names)] or "attention",) for index in range(layers)]
    if listed is not None:
        return [("attention" if index in listed else recurrent,) for index in range(layers)]
    if full_every:
        place = full_every - 1 if offset is None else offset
        return [("attention" if index % full_every == place else recurrent,) for index in range(layers)]
    if has_mamba(config):
        return [("mamba", "attention") if config.text("model_type") == "falcon_h1" else ("mamba",)] * layers
    # Without a pattern, Mistral's window is in every layer, and Gemma 2's in every other.
    global_every = global_every or (2 if "gemma" in config.text("model_type") else layers + 1)
    return [("sliding_attention" if window and (n + 1) % global_every else "attention",) for n in range(layers)]


def _mlps(config: PublishedConfig, layers: int) -> list[LayerKind]:
    if config.is_on("enable_moe_block"):
        return [("mlp", "experts")] * layers
    first = config.size("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers", "n_dense_layers") or 0
    last = config.size("moe_layer_end_index") or layers
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "expert_layer_period")
    dense, listed = config.numbers("mlp_only_layers") or [], config.numbers("moe_layers")
    types, frequency = config.get("mlp_layer_types"), config.get("moe_layer_freq")
    config.get("expert_layer_offset")
    if isinstance(types, list) and len(types) >= layers:
        sparse = [name != "dense" for name in types]
    elif isinstance(frequency, list) and len(frequency) >= layers:
        sparse = [bool(whole_or_none(each)) for each in frequency]
    elif listed:
        sparse = [index in listed for index in range(layers)]
    else:
        sparse = [
            first <= n <= last
            and n not in dense
            and not (n + 1) % (step or 1)
            and not n % (whole_or_none(frequency) or 1)
            for n in range(layers)
        ]
    return [("experts" if each else "mlp",) for each in sparse[:layers]]
