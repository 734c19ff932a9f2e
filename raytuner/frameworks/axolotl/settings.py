"""axolotl's speed settings."""

from collections.abc import Callable, Iterator
from typing import Any

from raytuner.frameworks import Invocation, Option, Setting
from raytuner.frameworks.axolotl.config import config_of, deepspeed_keys
from raytuner.frameworks.deepspeed.settings import zero_settings
from raytuner.frameworks.huggingface.settings import (
    attention,
    compilation,
    fused_optimizer,
    liger,
    loader_workers,
    packed,
)

_OLD_ATTENTION = {"flash_attention": "flash_attention_2", "sdp_attention": "sdpa", "eager_attention": "eager"}
_OTHER_ATTENTION = ("xformers_attention", "flex_attention", "sage_attention", "s2_attention")
_FIRST_WITH_ATTENTION_KEY = (0, 17)
_LIGER_KEYS = ("liger_rope", "liger_rms_norm", "liger_glu_activation", "liger_fused_linear_cross_entropy")
_LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"


def axolotl_settings(call: Invocation) -> Iterator[Setting]:
    config = config_of(call)
    workers = config.get("dataloader_num_workers")
    yield loader_workers(int(workers) if str(workers).isdecimal() else 1, _writer("dataloader_num_workers"))
    if not any(map(config.is_on, _OTHER_ATTENTION)):
        old = next((name for key, name in _OLD_ATTENTION.items() if config.is_on(key)), "sdpa")
        yield attention(call, config.get("attn_implementation") or old, _write_attention)
    yield from fused_optimizer(config.get("optimizer"), _writer("optimizer"))
    # A training may have only one fused loss.
    if not any(map(config.is_on, ("cut_cross_entropy", "chunked_cross_entropy", "liger_cross_entropy"))):
        yield liger(call, config.is_on(_LIGER_KEYS[-1]), _write_liger)
    yield compilation(call, str(config.get("torch_compile")).lower() in ("true", "auto"), _writer("torch_compile"))
    if not config.get("rl"):
        options = [Option(False), packed(call, 1.5, None, repacks_samples=True)]
        yield Setting("packing", config.is_on("sample_packing"), options, _writer("sample_packing"))
    if zero := deepspeed_keys(call):
        yield from zero_settings(call, zero, lambda call: deepspeed_keys(call) or {})


def _writer(name: str) -> Callable[[Invocation, Any], None]:
    return lambda call, value: config_of(call).set(**{name: value})


def _write_attention(call: Invocation, value: str) -> None:
    config = config_of(call)
    config.remove(*_OLD_ATTENTION)
    if (call.version("axolotl") or _FIRST_WITH_ATTENTION_KEY) >= _FIRST_WITH_ATTENTION_KEY:
        config.set(attn_implementation=value)
    else:
        config.set(**{key: True for key, name in _OLD_ATTENTION.items() if value.startswith(name.removesuffix("2"))})


def _write_liger(call: Invocation, is_on: bool) -> None:
    config = config_of(call)
    config.set(
        plugins=[*dict.fromkeys([*(config.get("plugins") or ()), _LIGER_PLUGIN])], **dict.fromkeys(_LIGER_KEYS, is_on)
    )
