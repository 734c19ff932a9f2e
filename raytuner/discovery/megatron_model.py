"""The keys of model_cfg that only Megatron-LM's flags give."""

import re

from raytuner.discovery.arguments import Arguments, Fact
from raytuner.model.layer_pattern import BLOCK_OF_LETTER, LayerKind, shortest_pattern

_LATENT_DEFAULTS = {"kv_lora_rank": 32, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}
_MAMBA_DEFAULTS = {"mamba_state_dim": 128, "mamba_num_groups": 8, "mamba_head_dim": 64}
_MOST_LAYERS = 10_000


def megatron_facts(arguments: Arguments) -> dict[str, Fact | None]:
    is_gated, is_untied = arguments.has("swiglu", "quick_geglu"), arguments.has("untie_embeddings_and_output_weights")
    untied = "--untie-embeddings-and-output-weights"
    facts = {
        "num_key_value_heads": arguments.number("num_query_groups") if arguments.has("group_query_attention") else None,
        "gated_mlp": Fact(is_gated, "--swiglu" if is_gated else "Megatron's default"),
        "tie_word_embeddings": Fact(not is_untied, untied if is_untied else "Megatron's default"),
        "shared_expert_intermediate_size": arguments.number("moe_shared_expert_intermediate_size"),
        "expert_latent_size": arguments.number("moe_latent_size"),
        "attention_output_gate": arguments.switched_on("attention_output_gate"),
    }
    if arguments.has("multi_latent_attention"):
        rank, plain, rotary, value = (_or_default(arguments, *each) for each in _LATENT_DEFAULTS.items())
        facts |= {"kv_lora_rank": rank, "q_lora_rank": arguments.number("q_lora_rank"), "v_head_dim": value}
        facts |= {"qk_rope_head_dim": rotary, "head_dim": plain._replace(value=plain.value + rotary.value)}
    kinds, origin = _hybrid_layers(arguments) or _expert_layers(arguments) or ([], "")
    if len({*kinds}) > 1:
        facts |= {"num_layers": Fact(len(kinds), origin), "layer_pattern": Fact(shortest_pattern(kinds), origin)}
        facts["dense_intermediate_size"] = arguments.number("ffn_hidden_size")
    if ("mamba",) in kinds:
        state, groups, width = (_or_default(arguments, *each) for each in _MAMBA_DEFAULTS.items())
        facts |= {"mamba_state_size": state, "mamba_groups": groups}
        if heads := arguments.number("mamba_num_heads"):
            facts["mamba_inner_size"] = heads._replace(value=heads.value * width.value)
    return facts


def _or_default(arguments: Arguments, name: str, default: int) -> Fact:
    return arguments.number(name) or Fact(default, "Megatron's default")


def _hybrid_layers(arguments: Arguments) -> tuple[list[LayerKind], str] | None:
    if not (fact := arguments.get("hybrid_layer_pattern", "hybrid_override_pattern")):
        return None
    letters = str(fact.value).partition("/")[0].replace("|", "")
    return [(BLOCK_OF_LETTER.get(letter, "attention"),) for letter in letters], fact.origin


def _expert_layers(arguments: Arguments) -> tuple[list[LayerKind], str] | None:
    fact, layers = arguments.get("moe_layer_freq"), arguments.number("num_layers")
    if not (fact and layers and layers.value <= _MOST_LAYERS):
        return None
    text = re.sub(r"\s", "", str(fact.value))
    flags = [n % max(int(text), 1) == 0 for n in range(layers.value)] if text.isdecimal() else _expanded(text)
    kinds: list[LayerKind] = [("attention", "experts" if flag else "mlp") for flag in flags]
    return (kinds, fact.origin) if len(kinds) == layers.value else None


def _expanded(text: str) -> list[bool]:
    """Megatron takes a Python expression of lists, such as `([0]*3+[1]*58)`. This expands it as a row of digits."""
    text = re.sub(r"\[([01,]*)\]", lambda match: f"({match[1].replace(',', '')})", text)
    while len(text) <= 4 * _MOST_LAYERS and (match := re.search(r"\(([01+]*)\)(?:\*(\d{1,4}))?", text)):
        text = text[: match.start()] + match[1] * int(match[2] or 1) + text[match.end() :]
    digits = text.replace("+", "")
    return [digit == "1" for digit in digits] if set(digits) <= {"0", "1"} else []
