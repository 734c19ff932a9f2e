"""Which framework a command trains with."""

import re
from pathlib import Path

from raytuner.command.draft import Draft
from raytuner.command.scripts import python_source
from raytuner.discovery.arguments import Arguments, Fact

_IN_SOURCE = {
    "megatron": r"^\s*from megatron[.\w]*\.training\b",
    "paddlenlp": r"\bPdArgumentParser\b",
    "lightning": r"\bLightningCLI\b",
    "huggingface": r"\b(?:HfArgumentParser|TrlParser|H4ArgumentParser)\b|^\s*from llamafactory\.train",
    "deepspeed": r"\bdeepspeed\.initialize\(",
}
_OWN_ARGUMENTS = {
    "megatron": (
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "use_mcore_models",
        "use_distributed_optimizer",
    ),
    "paddlenlp": ("tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree"),
    "deepspeed": ("deepspeed_config", "ds_config"),
    "huggingface": ("per_device_train_batch_size", "fsdp", "model_name_or_path", "finetuning_type"),
}


def recognised_framework(call: Draft, cwd: Path) -> Fact | None:
    arguments, program = Arguments(call), " ".join(call.words[:3]).replace("/", ".")
    if call.launcher_name in ("trl", "llamafactory", "swift"):
        return Fact("huggingface", f"the program {Path(call.words[0]).name}")
    if call.launcher_name == "axolotl":
        return None
    for module, name in (
        ("torchtitan.train", "torchtitan"),
        ("trl.scripts", "huggingface"),
        ("swift.cli", "huggingface"),
    ):
        if module in program:
            return Fact(name, f"the module {module}")
    source = python_source(call.words, cwd)
    for name, pattern in _IN_SOURCE.items():
        if re.search(pattern, source, re.MULTILINE):
            return Fact(name, "the script's source")
    if re.search(r"\bpretrain_(?:gpt|bert|t5|mamba|vlm|hybrid)\.py", program):
        return Fact("megatron", "the script's name")
    if "fit" in call.words[1:4] and (
        call.has("--config", "-c") or any(word.startswith("--trainer.") for word in call.words)
    ):
        return Fact("lightning", "the subcommand fit")
    # A script with a parser of its own may borrow the Trainer's names, but lacks the flags that trials need.
    has_own_parser = "add_argument(" in source and "TrainingArguments" not in source
    for name, own in _OWN_ARGUMENTS.items():
        if (fact := arguments.get(*own)) and not (has_own_parser and name in ("huggingface", "paddlenlp")):
            return Fact(name, fact.origin)
    return None
