"""What a command trains, and how to read that from the argument names that many trainers share."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytuner.core.errors import counted
from raytuner.frameworks.arguments import Arguments, Fact
from raytuner.frameworks.launcher import Ranks
from raytuner.frameworks.objectives import generation_cycle, objective_keys, objective_of
from raytuner.model.keys import OPTIMIZERS
from raytuner.model.layer_pattern import parse_run, shortest_pattern

_MODEL_NAMES = (
    *("model_name_or_path", "pretrained_model_name_or_path", "model_config_name", "config_name", "model_id"),
    *("model", "model_name", "model_path", "base_model", "pretrain", "model.name", "model.path", "partial_pretrain"),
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
    *("encoder_seq_length", "max_sequence_length"),
)
_OPTIMIZERS = {r"8bit": "adam_8bit", r"adafactor": "adafactor", r"muon": "muon", r"sgd": "sgd", r"adam": "adam"}
_USUAL_LORA_RANK = 16


@dataclass
class Training:
    model: Fact | None = None
    """A Hugging Face name, folder or config.json. `init` passes over one that is only a guess."""
    model_cfg: dict[str, Fact] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    """The value of each axis in the command. dp_degree is left out, as it takes up the other GPUs."""
    job_keys: dict[str, Any] = field(default_factory=dict)
    """Further keys for the job that `init` writes."""
    is_distributed: bool = False
    """The command is meant for several GPUs, even if it names neither their number nor a launcher."""
    has_batch_per_rank: bool = False
    """The global batch was worked out from the number of ranks."""

    def state(self, **facts: Fact | None) -> None:
        """Sets keys of model_cfg, or with None removes them. Precisions and optimizers may be spelled in any way."""
        for key, fact in facts.items():
            if fact and key in _SPELLINGS:
                fact = fact._replace(value=_SPELLINGS[key](fact.value))
            if fact and fact.value is not None:
                self.model_cfg[key] = fact
            else:
                self.model_cfg.pop(key, None)
        self.has_batch_per_rank &= "global_batch_size" not in facts

    def assume(self, **facts: Fact | None) -> None:
        """The same for the keys that have no value yet, as for a trainer's defaults."""
        self.state(**{key: fact for key, fact in facts.items() if key not in self.model_cfg})

    def state_objective(self, arguments: Arguments, words: list[str], source: str) -> None:
        """Adds what DPO, GRPO and their relatives hold. Call it once the batch and LoRA are stated."""
        if objective := objective_of(arguments, words, source):
            self.state(**objective_keys(objective, arguments, "lora_rank" in self.model_cfg))
            batch = self.model_cfg.get("global_batch_size")
            self.state(generation_cycle_steps=batch and generation_cycle(objective, arguments, batch.value))

    def state_batch(self, micro_batch: Fact | None, accumulation: Fact | None, replicas: int) -> None:
        """Sets the global batch to the product of the three, or removes it if the micro batch is not known."""
        factors = [fact for fact in (micro_batch, accumulation) if fact]
        origin = " x ".join([*(f"{f.value} ({f.origin})" for f in factors), counted(replicas, "data-parallel rank")])
        total = math.prod(fact.value for fact in factors) * replicas
        self.state(global_batch_size=micro_batch and Fact(total, origin, micro_batch.is_guess))
        self.has_batch_per_rank = micro_batch is not None


def usual_training(arguments: Arguments, ranks: Ranks) -> Training:
    training = Training(_model_name(arguments), is_distributed=arguments.has("deepspeed", "fsdp"))
    accumulation = arguments.get("gradient_accumulation_steps")
    if batch := arguments.number("global_batch_size", "global_train_batch_size", "total_batch_size"):
        training.state(global_batch_size=batch)
    elif accumulation is None or (accumulation := accumulation.whole()):
        training.state_batch(arguments.number("per_device_train_batch_size"), accumulation, ranks.total)
    is_eager = arguments.word("attn_implementation", "attn_impl") == "eager"
    training.state(
        **{key: arguments.number(*names) for key, names in _SHAPE_NAMES.items()},
        seq_length=arguments.number(*_LENGTH_NAMES) or _length_in_parts(arguments),
        precision=_precision(arguments),
        fp32_gradients=_negated(arguments.switched_on("grad_reduce_in_bf16", "pure_bf16")),
        optimizer=_optimizer(arguments),
        lora_rank=_lora_rank(arguments),
        weight_bits=_weight_bits(arguments),
        fused_loss=arguments.switched_on("use_liger_kernel", "enable_liger_kernel", "use_liger", "use_unsloth"),
        flash_attention=Fact(False, "eager attention") if is_eager else None,
    )
    return training


def _model_name(arguments: Arguments) -> Fact | None:
    # A bare word such as `small` may be one of the trainer's own presets.
    names = [
        fact._replace(is_guess="/" not in fact.value and "path" not in fact.origin)
        for fact in map(arguments.get, _MODEL_NAMES)
        if fact and isinstance(fact.value, str) and not re.search(r"[${]|\.(?:ya?ml|pt|pth|ckpt)$", fact.value)
    ]
    return min(names, key=lambda fact: fact.is_guess, default=None)


def _length_in_parts(arguments: Arguments) -> Fact | None:
    for names in (("max_prompt_length", "max_completion_length"), ("source_max_len", "target_max_len")):
        if len(parts := [*filter(None, map(arguments.number, names))]) == 2:
            return Fact(sum(part.value for part in parts), " + ".join(part.origin for part in parts))
    return None


def _negated(fact: Fact | None) -> Fact | None:
    return fact and fact._replace(value=not fact.value)


def _precision_of(word: object) -> str | None:
    """For each trainer's spellings, such as `bfloat16`, `bf16-mixed`, `16-true` and `32`."""
    text = str(word).lower()
    if "fp8" in text or "transformer-engine" in text:
        return "fp8"
    return "bf16" if re.search(r"bf(loat)?16", text) else "fp16" if "16" in text else "fp32" if "32" in text else None


def _precision(arguments: Arguments) -> Fact | None:
    if fact := arguments.get("fp8_format") or arguments.switched_on("fp8"):
        return fact._replace(value="fp8")
    for precision, names in (("bf16", ("bf16", "pure_bf16")), ("fp16", ("fp16",))):
        if fact := arguments.switched_on(*names):
            return fact._replace(value=precision)
    for fact in filter(None, map(arguments.get, ("precision", "torch_dtype", "dtype", "mixed_precision"))):
        if named := _precision_of(fact.value):
            return fact._replace(value=named)
    if fact := arguments.switch("bf16") or arguments.switched_on("use_cpu"):
        return fact._replace(value="fp32")
    return None


def _optimizer_of(word: object) -> str | None:
    text = str(word).lower()
    return text if text in OPTIMIZERS else next((name for part, name in _OPTIMIZERS.items() if part in text), None)


def _optimizer(arguments: Arguments) -> Fact | None:
    for flag, name in (("pure_bf16", "adam_bf16"), ("use_muon", "muon"), ("adafactor", "adafactor")):
        if fact := arguments.switched_on(flag):
            return fact._replace(value=name)
    return arguments.get("optim", "optimizer", "optimizer.class_path")


def _lora_rank(arguments: Arguments) -> Fact | None:
    kind = arguments.get("finetuning_type", "tuner_type", "train_type", "sft_type")
    rank = arguments.number("lora_r", "lora_rank", "lora_dim", "use_llm_lora")
    if switch := arguments.switch("use_peft", "lora_enable", "use_lora", "use_peft_lora", "lora"):
        is_on = switch.value
    elif kind:
        is_on = "ora" in str(kind.value).lower()
    else:
        is_on = bool(rank)
    return (rank or Fact(_USUAL_LORA_RANK, "a usual rank", True)) if is_on else None


def _weight_bits(arguments: Arguments) -> Fact | None:
    for bits in (4, 8):
        if fact := arguments.switched_on(f"load_in_{bits}bit", f"use_{bits}bit_quantization", f"use_{bits}bit"):
            return fact._replace(value=bits)
    fact = arguments.number("quantization_bit", "quant_bits", "bits")
    return fact if fact and fact.value < 16 else None


def _pattern_of(layers: Sequence[str]) -> list[str]:
    return shortest_pattern([kind for count, kind in map(parse_run, layers) for _ in range(count)])


_SPELLINGS: dict[str, Callable[[Any], Any]] = {
    "precision": _precision_of,
    "optimizer": _optimizer_of,
    "layer_pattern": _pattern_of,
}
