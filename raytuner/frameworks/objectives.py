"""What preference tuning and reinforcement learning hold beside the model, by the names that their trainers share."""

import math
import re

from raytuner.frameworks.arguments import Arguments, Fact

_ON_PAIRS = ("dpo", "ipo", "orpo", "simpo", "cpo", "reward", "rm")
_WITH_REFERENCE = ("dpo", "ipo", "kto", "bco")
_GENERATING = ("grpo", "rloo", "gdpo")
_KINDS = "|".join({*_ON_PAIRS, *_WITH_REFERENCE, *_GENERATING})
_USUAL_GENERATOR_SHARE = 0.3


def objective_of(arguments: Arguments, words: list[str], source: str) -> Fact | None:
    """Such as dpo or grpo. None for plain training."""
    if named := arguments.get("rlhf_type", "rl", "stage"):
        kind = arguments.word("pref_loss") if arguments.word("pref_loss") in _ON_PAIRS else str(named.value).lower()
        if re.fullmatch(_KINDS, kind):
            return named._replace(value=kind)
    program = [word.rpartition("/")[2] for word in words[:3] if not word.endswith((".yaml", ".yml", ".json"))]
    trainers = {name.lower() for name in re.findall(r"\b(\w+)Trainer\(", source)}
    if len(trainers) == 1 and re.fullmatch(_KINDS, min(trainers)):
        return Fact(min(trainers), "the script's source")
    named_program = re.search(rf"(?<![a-z])({_KINDS})(?![a-z])", " ".join(program).partition(" --")[0])
    return Fact(named_program[1], f"the program's {named_program[1]}") if named_program else None


def objective_keys(objective: Fact, arguments: Arguments, has_lora: bool) -> dict[str, Fact | None]:
    """Keys of model_cfg. Under LoRA, the reference model is the model itself with its adapters switched off."""
    generates = objective.value in _GENERATING
    has_penalty = generates and _number(arguments.get("beta", "kl_coef")) > 0
    is_precomputed = arguments.switched_on("precompute_ref_log_probs", "reference_free")
    has_reference = (objective.value in _WITH_REFERENCE or has_penalty) and not (has_lora or is_precomputed)
    is_colocated = arguments.switched_on("use_vllm") and arguments.word("vllm_mode") in ("colocate", "")
    sleeps = arguments.switched_on("vllm_enable_sleep_mode") or arguments.number("sleep_level")
    given = arguments.get("vllm_gpu_memory_utilization")
    share = Fact(_number(given), given.origin) if given else Fact(_USUAL_GENERATOR_SHARE, "vLLM's usual share", True)
    return {
        "sequences_per_sample": objective._replace(value=2) if objective.value in _ON_PAIRS else None,
        "reference_model": objective._replace(value=True) if has_reference else None,
        "generator_memory_share": share if generates and is_colocated and not sleeps and 0 < share.value < 1 else None,
    }


def generation_batch(arguments: Arguments, global_batch_size: int) -> int:
    """The samples that are generated at a time, under the user's own accumulation."""
    accumulation = arguments.whole("gradient_accumulation_steps", 1)
    passes = arguments.whole("steps_per_generation", accumulation)
    return arguments.whole("generation_batch_size", global_batch_size * passes // accumulation)


def generation_cycle(objective: Fact, arguments: Arguments, global_batch_size: int) -> Fact | None:
    """The optimizer steps after which the pattern of generating and not generating repeats."""
    if objective.value not in _GENERATING:
        return None
    samples = generation_batch(arguments, global_batch_size) * arguments.whole("num_iterations", 1)
    return objective._replace(value=max(samples // math.gcd(samples, global_batch_size), 1))


def _number(fact: Fact | None) -> float:
    try:
        return float(fact.value) if fact else 0.0
    except (TypeError, ValueError):
        return 0.0
