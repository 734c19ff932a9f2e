"""The speed settings of the Trainer, and of TRL, LLaMA-Factory and ms-swift, which spell some of them otherwise."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raytuner.frameworks import Invocation, Option, Setting
from raytuner.frameworks.huggingface.arguments import TrainerArguments

_ATTENTION_ARGUMENTS = {"llamafactory": "flash_attn", "swift": "attn_impl"}
_LLAMAFACTORY_ATTENTION = {"eager": "disabled", "flash_attention_2": "fa2", "flash_attention_3": "fa3"}
_FIRST_TRL_WITHOUT_LIGER, _FIRST_WITH_FUSED_DEFAULT = (1, 20), {"transformers": (4, 57), "torch": (2, 8)}
_FLASH = {"has_flash_attention": True}


def trainer_settings(call: Invocation, dialect: str, has_own_optimizer: bool) -> Iterator[Setting]:
    """`has_own_optimizer` if DeepSpeed's file names one, which then takes the place of the Trainer's."""
    given = TrainerArguments(call)

    def takes(name: str) -> bool:
        """For the arguments that are not the Trainer's own."""
        return bool(dialect) or given.get(name) is not None or f"{name}:" in call.source

    workers = call.arguments.get("dataloader_num_workers")
    own_workers = int(str(workers.value)) if workers and str(workers.value).isdecimal() else int(dialect == "swift")
    yield loader_workers(own_workers, _writer("dataloader_num_workers"))
    if takes(name := _ATTENTION_ARGUMENTS.get(dialect, "attn_implementation")):
        spellings = _LLAMAFACTORY_ATTENTION if dialect == "llamafactory" else {}
        names = {spelled: plain for plain, spelled in spellings.items()} | {
            "auto": "sdpa",
            "flash_attn": "flash_attention_2",
        }
        own = str(given.get(name) or "sdpa").lower()
        yield attention(call, names.get(own, own), _writer(name, spellings))
    if given.get(name := "experts_impl" if dialect == "swift" else "experts_implementation") == "eager":
        yield Setting("experts", "eager", [Option("eager"), Option("grouped_mm", speed=2)], _writer(name))
    if not has_own_optimizer:
        yield from fused_optimizer(given.get("optim") or _default_optimizer(call), _writer("optim"))
    has_logits = call.job.model_cfg.vocab_size != 0
    if has_logits and (dialect != "trl" or (call.version("trl") or ()) < _FIRST_TRL_WITHOUT_LIGER):
        name = "enable_liger_kernel" if dialect == "llamafactory" else "use_liger_kernel"
        yield liger(call, given.is_on(name), _writer(name))
    yield compilation(call, given.is_on("torch_compile"), _write_compile)
    if call.job.model_cfg.precision == "fp32":
        tf32 = Option(True, speed=2, lacks=call.lacks(gpu=8), changes_numerics=True)
        yield Setting("tf32", given.is_on("tf32"), [Option(False), tf32], _writer("tf32"))
    if (
        dialect
        and call.arguments.word("stage") in ("", "sft")
        and not {"dpo", "grpo", "kto", "rlhf", "reward", "rloo"} & {*call.words[:2]}
    ):
        yield from _batching(call, given, dialect)


def loader_workers(own: int, write: Callable[[Invocation, Any], object]) -> Setting:
    more = [Option(count, speed=1.3) for count in (4, 8) if count > own]
    return Setting("loader_workers", own, [Option(own), *more], write, doubt=0.3, hides_data_wait=True)


def attention(call: Invocation, own: str, write: Callable[[Invocation, Any], object]) -> Setting:
    half = "train in bf16 or fp16" if call.job.model_cfg.precision == "fp32" else None
    options = [
        Option("eager", physics={"has_flash_attention": False}),
        Option("sdpa", physics=_FLASH),
        Option("flash_attention_2", speed=1.03, physics=_FLASH, lacks=call.lacks("flash-attn", gpu=8) or half),
    ]
    if call.compute_capability == 9:
        fastest = _FLASH | {"has_fastest_attention": True}
        options.append(
            Option("flash_attention_3", speed=1.03, physics=fastest, lacks=call.lacks("flash-attn-3") or half)
        )
    return Setting("attention", own, options, write, doubt=0.3 if own == "eager" else 0.08)


def fused_optimizer(own: object, write_name: Callable[[Invocation, Any], object]) -> Iterator[Setting]:
    """Only for PyTorch's AdamW, as any other optimizer would be replaced by another algorithm."""
    names = {False: "adamw_torch", True: "adamw_torch_fused"}
    options = [Option(False), Option(True, speed=1.02, physics={"optimizer_copies_state": False})]
    if own in names.values():
        yield Setting("fused_optimizer", own == names[True], options, lambda call, on: write_name(call, names[on]))


def liger(call: Invocation, own: bool, write: Callable[[Invocation, Any], object]) -> Setting:
    fused = Option(True, speed=1.08, physics={"has_fused_loss": True}, lacks=call.lacks("liger-kernel", gpu=0))
    return Setting("liger", own, [Option(False, physics={"has_fused_loss": False}), fused], write, doubt=0.1)


def compilation(call: Invocation, own: bool, write: Callable[[Invocation, Any], object]) -> Setting:
    # On the CPU, it needs a C++ compiler in place of Triton.
    lacks = None if call.lacks(gpu=0) else call.lacks("triton|pytorch-triton|pytorch-triton-rocm", gpu=7)
    compiled = Option(True, speed=1.15, activations=0.85, lacks=lacks, startup_s=120)
    return Setting("compile", own, [Option(False), compiled], write)


def packed(call: Invocation, speed: float, lacks: str | None, repacks_samples: bool = False) -> Option:
    """Only the observer counts real tokens. The Trainer's own count has the padding."""
    if not call.job.observe or "token" in (call.job.metric_cfg.name or ""):
        lacks = "set metric_cfg.name to train_steps_per_second, and leave `observe` on"
    return Option(True, speed=speed, lacks=lacks, changes_numerics=True, repacks_samples=repacks_samples)


def _batching(call: Invocation, given: TrainerArguments, dialect: str) -> Iterator[Setting]:
    """Without flash attention, the samples of one row would attend to each other."""
    name = _ATTENTION_ARGUMENTS.get(dialect, "attn_implementation")
    is_flash = str(given.get(name)).startswith(("fa", "flash", "kernels"))
    needs = None if is_flash or dialect == "llamafactory" else f"give the command --{name} flash_attention_2"
    name = "neat_packing" if dialect == "llamafactory" else "packing"
    is_packed = given.is_on("packing") or given.is_on(name)
    yield Setting("packing", is_packed, [Option(False), packed(call, 1.5, needs, repacks_samples=True)], _writer(name))
    if dialect != "llamafactory" and not is_packed:
        options = [Option(False), packed(call, 1.25, needs)]
        yield Setting("padding_free", given.is_on("padding_free"), options, _writer("padding_free"), where="mbs > 1")


def _writer(name: str, spellings: Mapping[Any, Any] = {}) -> Callable[[Invocation, Any], None]:
    return lambda call, value: TrainerArguments(call).set(**{name: spellings.get(value, value)})


def _write_compile(call: Invocation, is_on: bool) -> None:
    arguments = TrainerArguments(call)
    arguments.set(torch_compile=is_on)
    if not is_on:
        # Either of these turns it on again.
        arguments.remove("torch_compile_backend", "torch_compile_mode")
    elif arguments.get("tf32") is None:
        # The Trainer would turn TF32 on along with it.
        arguments.set(tf32=False)


def _default_optimizer(call: Invocation) -> str:
    is_fused = all((call.version(name) or first) >= first for name, first in _FIRST_WITH_FUSED_DEFAULT.items())
    return "adamw_torch_fused" if is_fused else "adamw_torch"
