"""The keys of model_cfg that a command's arguments give: the model, its sequence length, and how it is trained."""

import re

from raytuner.discovery.arguments import Arguments, Fact
from raytuner.discovery.megatron_model import megatron_facts

_MODEL_NAMES = (
    *("model_name_or_path", "pretrained_model_name_or_path", "model_config_name", "config_name", "model_id"),
    *("model", "model_name", "model_path", "base_model", "pretrain"),
)
_SHAPE_NAMES = {
    "num_layers": ("num_layers", "num_hidden_layers", "n_layer", "n_layers"),
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_key_value_heads", "n_kv_heads"),
    "head_dim": ("kv_channels", "head_dim"),
    "intermediate_size": ("moe_ffn_hidden_size", "ffn_hidden_size", "intermediate_size"),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "num_experts": ("num_experts",),
    "num_experts_per_tok": ("moe_router_topk", "num_experts_per_tok"),
}
_LENGTH_NAMES = (
    *("seq_length", "cutoff_len", "max_seq_length", "max_seq_len", "seq_len", "sequence_length", "sequence_len"),
    *("block_size", "max_length", "model_max_length", "context_length", "max_len"),
)
_OPTIMIZERS = {r"8bit": "adam_8bit", r"adafactor": "adafactor", r"muon": "muon", r"sgd": "sgd", r"adam": "adam"}
_USUAL_LORA_RANK = 16
_OWN_DEFAULTS = {"trl": (1024, 16), "llamafactory": (2048, 8), "swift": (None, 8)}
"""The sequence length and the LoRA rank of a command that gives none."""


def model_name(arguments: Arguments, framework: str | None) -> Fact | None:
    """A folder, a config.json, or a name on the Hub."""
    for fact in filter(None, map(arguments.get, _MODEL_NAMES)):
        # For other trainers, a bare word such as `small` is one of their own presets.
        is_name = isinstance(fact.value, str) and (
            framework == "huggingface" or "/" in fact.value or "path" in fact.origin
        )
        if is_name and not re.search(r"[${]|\.(?:ya?ml|pt|pth|ckpt)$", fact.value):
            return fact
    return None


def shape_facts(arguments: Arguments, framework: str | None) -> dict[str, Fact]:
    facts = {key: arguments.number(*names) for key, names in _SHAPE_NAMES.items()}
    if framework == "megatron":
        facts["mtp_layers"] = arguments.number("mtp_num_layers")
        if facts["num_layers"] or arguments.has("hybrid_layer_pattern"):
            facts |= megatron_facts(arguments)
    return {key: fact for key, fact in facts.items() if fact}


def training_facts(arguments: Arguments, framework: str | None, dialect: str) -> dict[str, Fact]:
    """`dialect` names the trainer that is built on Hugging Face's, if any."""
    length, rank = _OWN_DEFAULTS.get(dialect, (None, None))
    facts = {
        "seq_length": arguments.number(*_LENGTH_NAMES)
        or _length_in_parts(arguments)
        or (Fact(length, f"{dialect}'s default", True) if length else None),
        "precision": _precision(arguments, framework, dialect),
        "fp32_gradients": _negated(arguments.switched_on("grad_reduce_in_bf16", "pure_bf16")),
        "optimizer": _optimizer(arguments),
        "lora_rank": _lora_rank(arguments, dialect, rank),
        "weight_bits": _weight_bits(arguments),
        "fused_loss": arguments.switched_on("use_liger_kernel", "enable_liger_kernel", "use_liger", "use_unsloth"),
    }
    if arguments.word("attn_implementation", "attn_impl") == "eager":
        facts["flash_attention"] = Fact(False, "eager attention")
    return {key: fact for key, fact in facts.items() if fact}


def _length_in_parts(arguments: Arguments) -> Fact | None:
    for names in (("max_prompt_length", "max_completion_length"), ("source_max_len", "target_max_len")):
        if len(parts := [*filter(None, map(arguments.number, names))]) == 2:
            return Fact(sum(part.value for part in parts), " + ".join(part.origin for part in parts))
    return None


def _negated(fact: Fact | None) -> Fact | None:
    return fact and fact._replace(value=not fact.value)


def precision_of(word: object) -> str | None:
    """For each trainer's spellings, such as `bfloat16`, `bf16-mixed`, `16-true` and `32`."""
    text = str(word).lower()
    if "fp8" in text or "transformer-engine" in text:
        return "fp8"
    return "bf16" if re.search(r"bf(loat)?16", text) else "fp16" if "16" in text else "fp32" if "32" in text else None


def _precision(arguments: Arguments, framework: str | None, dialect: str) -> Fact | None:
    if fact := arguments.get("fp8_format") or arguments.switched_on("fp8"):
        return fact._replace(value="fp8")
    for precision, names in (("bf16", ("bf16", "pure_bf16")), ("fp16", ("fp16",))):
        if fact := arguments.switched_on(*names):
            return fact._replace(value=precision)
    for fact in filter(None, map(arguments.get, ("precision", "torch_dtype", "dtype", "mixed_precision"))):
        if named := precision_of(fact.value):
            return fact._replace(value=named)
    if fact := arguments.switch("bf16") or arguments.switched_on("use_cpu"):
        return fact._replace(value="fp32")
    if dialect == "trl":
        return Fact("bf16", "trl's default")
    return Fact("fp32", "Lightning's default", True) if framework == "lightning" else None


def optimizer_of(word: object) -> str | None:
    return next((name for pattern, name in _OPTIMIZERS.items() if pattern in str(word).lower()), None)


def _optimizer(arguments: Arguments) -> Fact | None:
    for flag, name in (("pure_bf16", "adam_bf16"), ("use_muon", "muon"), ("adafactor", "adafactor")):
        if fact := arguments.switched_on(flag):
            return fact._replace(value=name)
    fact = arguments.get("optim", "optimizer", "optimizer.class_path")
    return fact._replace(value=named) if fact and (named := optimizer_of(fact.value)) else None


def _lora_rank(arguments: Arguments, dialect: str, usual_rank: int | None) -> Fact | None:
    kind, rank = (
        arguments.get("finetuning_type", "tuner_type", "train_type", "sft_type"),
        arguments.number("lora_r", "lora_rank", "lora_dim"),
    )
    if switch := arguments.switch("use_peft", "lora_enable", "use_lora", "use_peft_lora", "lora"):
        is_on = switch.value
    elif kind:
        is_on = "ora" in str(kind.value).lower()
    else:
        # LLaMA-Factory and ms-swift train LoRA unless they are told otherwise; TRL only when it is told to.
        is_on = dialect in ("llamafactory", "swift") or (bool(rank) and dialect != "trl")
    if not is_on:
        return None
    return rank or (
        Fact(usual_rank, f"{dialect}'s default") if usual_rank else Fact(_USUAL_LORA_RANK, "a usual rank", True)
    )


def _weight_bits(arguments: Arguments) -> Fact | None:
    for bits in (4, 8):
        if fact := arguments.switched_on(f"load_in_{bits}bit", f"use_{bits}bit_quantization", f"use_{bits}bit"):
            return fact._replace(value=bits)
    fact = arguments.number("quantization_bit", "quant_bits", "bits")
    return fact if fact and fact.value < 16 else None
