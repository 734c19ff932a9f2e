"""Which blocks each layer has: as model_cfg.layer_pattern spells it, and as Hugging Face configs do."""

import re
from collections.abc import Sequence
from itertools import cycle, groupby
from typing import Any

from raytuner.core.errors import brief, did_you_mean
from raytuner.core.values import parse_text, parse_whole
from raytuner.model.published_config import PublishedConfig, whole_or_none

BLOCK_NAMES = (
    *("attention", "sliding_attention", "encoder_attention", "cross_attention"),
    *("linear_attention", "mamba", "mlp", "experts"),
)
_MOST_RUNS = 2000

LayerKind = tuple[str, ...]
"""The names of a layer's blocks."""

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


def parse_pattern(value: Any) -> tuple[str, ...]:
    """Checks a list of runs, or one text with commas between them, and gives each run in its plain spelling."""
    entries = value if isinstance(value, list | tuple) else [] if value is None else parse_text(value).split(",")
    return tuple(_spelled(*parse_run(parse_text(entry))) for entry in entries)


def layer_runs(pattern: Sequence[str], layers: int) -> list[tuple[int, LayerKind]]:
    """The pattern is repeated, or cut short, to give this many layers."""
    runs: list[tuple[int, LayerKind]] = []
    parsed = [*map(parse_run, pattern)]
    # Only a mistyped num_layers has more runs than any model. Its last run then takes all the rest.
    for count, kind in cycle(parsed):
        runs.append((layers if len(parsed) == 1 or len(runs) == _MOST_RUNS else min(count, layers), kind))
        if not (layers := layers - runs[-1][0]):
            break
    return runs


def shortest_pattern(kinds: Sequence[LayerKind]) -> list[str]:
    """From the kind of each layer."""
    period = next(n for n in range(1, len(kinds) + 1) if all(a == b for a, b in zip(kinds, kinds[n:])))
    runs = [kinds[:period], kinds]
    return min(([_spelled(len([*run]), kind) for kind, run in groupby(each)] for each in runs[::-1]), key=len)


def parse_run(entry: str) -> tuple[int, LayerKind]:
    match = re.fullmatch(r"(?:(\d+)\s*[x*\u00d7]\s*)?(.*)", entry.strip().lower(), re.DOTALL)
    assert match
    names = tuple(re.sub(r"[\s-]+", "_", name.strip()) for name in match[2].split("+"))
    if unknown := [name for name in names if name not in BLOCK_NAMES]:
        raise ValueError(
            f"{brief(unknown[0])} is no block{did_you_mean(unknown[0], BLOCK_NAMES)}; write runs of layers such as "
            f"`3 x attention + mlp`, from {', '.join(BLOCK_NAMES)}"
        )
    return parse_whole(match[1] or 1), names


def _spelled(count: int, kind: LayerKind) -> str:
    return f"{count} x " * (count > 1) + " + ".join(kind)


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
