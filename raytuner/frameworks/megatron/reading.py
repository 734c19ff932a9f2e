"""The model, the batch and the layout that Megatron-LM's flags describe."""

import re

from raytuner.frameworks import Arguments, Fact, Invocation, Ranks, Training

_LATENT_DEFAULTS = {"kv_lora_rank": 32, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}
_MAMBA_DEFAULTS = {"mamba_state_dim": 128, "mamba_num_groups": 8, "mamba_head_dim": 64}
_BLOCK_OF_LETTER = {"M": "mamba", "G": "linear_attention", "-": "mlp", "E": "experts"}
_MOST_LAYERS = 10_000


def amend_training(training: Training, call: Invocation, ranks: Ranks) -> None:
    arguments, layout = call.arguments, training.layout
    training.state(mtp_layers=arguments.number("mtp_num_layers"))
    if arguments.number("num_layers") or arguments.has("hybrid_layer_pattern"):
        training.state(**_shape(arguments))
        if not call.script:
            training.assume(precision=Fact("fp32", "Megatron's default"))
    names = ("tensor_model", "pipeline_model", "context", "expert_model")
    mp, pp, cp, ep = (arguments.whole(f"{name}_parallel_size", 1) for name in names)
    replicas, micro_batch = max(ranks.total // (mp * pp * cp), 1), arguments.number("micro_batch_size")
    if arguments.has("global_batch_size", "step_batch_size_schedule"):
        training.state(global_batch_size=arguments.number("global_batch_size"))
    else:
        training.state_batch(micro_batch, None, replicas)
    layout |= {"mp_degree": mp, "pp_degree": pp, "vpp_degree": chunks_per_stage(arguments, pp), "cp_degree": cp}
    layout |= {"ep_degree": ep, "sequence_parallel": mp > 1 and arguments.has("sequence_parallel")}
    layout["micro_batch_size"] = micro_batch and micro_batch.value
    is_fsdp = arguments.has("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2")
    if is_fsdp or arguments.has("use_distributed_optimizer"):
        stage = {"optim": 1, "optim_grads": 2}.get(arguments.word("data_parallel_sharding_strategy"), 3)
        layout["sharding_degree"] = max(replicas // arguments.whole("num_distributed_optimizer_instances", 1), 1)
        layout["sharding_stage"] = stage if is_fsdp else 1
    is_selective = arguments.has("recompute_activations", "moe_layer_recompute")
    granularity = "selective" if is_selective else arguments.word("recompute_granularity")
    layout["use_recompute"] = bool(granularity)
    layout |= {"recompute_granularity": "full" if granularity == "full" else "core_attn"} if granularity else {}
    if granularity == "full" and arguments.word("recompute_method") == "block":
        layout["recompute_layers"] = arguments.whole("recompute_num_layers", 1)
    layout["offload"] = "optimizer" if arguments.has("optimizer_cpu_offload") else "none"


def chunks_per_stage(arguments: Arguments, pp: int) -> int:
    if split := arguments.word("pipeline_model_parallel_layout", "hybrid_layer_pattern"):
        # A part in brackets is repeated, with the bars in it.
        repeated = sum(part.count("|") * (int(n) - 1) for part, n in re.findall(r"\(([^()]*)\)\*(\d+)", split))
        return max((split.count("|") + repeated + 1) // pp, 1)
    if chunk := arguments.whole("num_layers_per_virtual_pipeline_stage", 0):
        ends = sum(arguments.has(f"account_for_{end}_in_pipeline_split") for end in ("embedding", "loss"))
        return max((arguments.whole("num_layers", 1) + ends) // (pp * chunk), 1)
    return arguments.whole("num_virtual_stages_per_pipeline_rank", 1)


def _shape(arguments: Arguments) -> dict[str, Fact | None]:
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
        facts |= {"num_layers": Fact(len(kinds), origin), "layer_pattern": Fact(kinds, origin)}
        facts["dense_intermediate_size"] = arguments.number("ffn_hidden_size")
    if "mamba" in kinds:
        state, groups, width = (_or_default(arguments, *each) for each in _MAMBA_DEFAULTS.items())
        facts |= {"mamba_state_size": state, "mamba_groups": groups}
        if heads := arguments.number("mamba_num_heads"):
            facts["mamba_inner_size"] = heads._replace(value=heads.value * width.value)
    return facts


def _or_default(arguments: Arguments, name: str, default: int) -> Fact:
    return arguments.number(name) or Fact(default, "Megatron's default")


def _hybrid_layers(arguments: Arguments) -> tuple[list[str], str] | None:
    if not (fact := arguments.get("hybrid_layer_pattern", "hybrid_override_pattern")):
        return None
    letters = str(fact.value).partition("/")[0].replace("|", "")
    return [_BLOCK_OF_LETTER.get(letter, "attention") for letter in letters], fact.origin


def _expert_layers(arguments: Arguments) -> tuple[list[str], str] | None:
    fact, layers = arguments.get("moe_layer_freq"), arguments.number("num_layers")
    if not (fact and layers and layers.value <= _MOST_LAYERS):
        return None
    text = re.sub(r"\s", "", str(fact.value))
    flags = [n % max(int(text), 1) == 0 for n in range(layers.value)] if text.isdecimal() else _expanded(text)
    kinds: list[str] = ["attention + experts" if flag else "attention + mlp" for flag in flags]
    return (kinds, fact.origin) if len(kinds) == layers.value else None


def _expanded(text: str) -> list[bool]:
    """Megatron takes a Python expression of lists, such as `([0]*3+[1]*58)`. This expands it as a row of digits."""
    text = re.sub(r"\[([01,]*)\]", lambda match: f"({match[1].replace(',', '')})", text)
    while len(text) <= 4 * _MOST_LAYERS and (match := re.search(r"\(([01+]*)\)(?:\*(\d{1,4}))?", text)):
        text = text[: match.start()] + match[1] * int(match[2] or 1) + text[match.end() :]
    digits = text.replace("+", "")
    return [digit == "1" for digit in digits] if set(digits) <= {"0", "1"} else []
