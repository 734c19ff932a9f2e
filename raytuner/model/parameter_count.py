"""Checks a model's blocks against its real size, since new architectures appear faster than raytuner learns them."""

import json
import math
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from raytuner.core.errors import logger
from raytuner.injected import source_of
from raytuner.model.config_keys import shape_of
from raytuner.model.keys import ModelKeys, model_of
from raytuner.model.published_config import PublishedConfig, config_path

CHECKED_TYPES = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "phi3", "gemma2", "gemma3_text"),
    *("deepseek_v2", "deepseek_v3", "gpt_oss", "glm4_moe", "llama4_text", "olmo2", "gpt_neox", "mpt"),
}
"""The tests hold the blocks of these types against transformers' own models, so they need not be built."""
_OTHER_PARTS = r"vis(?:ion|ual)|audio|multi_?modal|projector|(?:^|\.)mtp"
_TOLERANCE = 0.02
_BUILD_LIMIT_S = 120
_MOST_HEADER_BYTES = 100_000_000


def checked_shape(model: str) -> dict[str, Any]:
    """The keys of model_cfg for a config.json, a folder with one, or a name on the Hub."""
    config = PublishedConfig(config_path(model))
    shape = shape_of(config)
    unread = shape.pop("unmodelled", [])
    if shape.get("vocab_size") == 0 or (not unread and config.text("model_type") in CHECKED_TYPES):
        return shape
    modelled = model_of(ModelKeys.model_validate(shape)).parameters
    counted = _count_in_checkpoint(config, shape["num_layers"]) or count_on_meta_device(config.path)
    if counted is None and unread:
        logger.warning(
            "%s has keys that raytuner cannot account for: %s. The estimates may be far off, so they rule no layout "
            "out. With transformers installed, or the checkpoint beside the config, init counts the real parameters",
            *(config.path, ", ".join(unread)),
        )
        return shape | {"unmodelled": unread}
    if counted is None or abs(modelled / counted - 1) <= _TOLERANCE:
        return shape
    why = f"not understood: {', '.join(unread)}" if unread else "no key says why"
    logger.warning(
        f"the model of {config.path} has {counted:,} parameters, but raytuner accounts for {modelled:,.0f} ({why}). "
        "The estimates use the real count, and rule no layout out"
    )
    return shape | {"counted_parameters": counted, "unmodelled": unread or ["model_type"]}


def count_on_meta_device(config: Path) -> int | None:
    """None if transformers is missing or does not know the model. Code that comes with a model is never run."""
    if not (find_spec("transformers") and find_spec("torch")):
        return None
    source = source_of("parameter_counter")
    try:
        done = subprocess.run(
            # -P keeps the files of the working directory from being imported.
            [sys.executable, "-P", "-c", source, str(config.absolute()), _OTHER_PARTS],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_BUILD_LIMIT_S,
            check=True,
        )
        return int(done.stdout.split()[-1]) or None
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None


def _count_in_checkpoint(config: PublishedConfig, layers: int) -> int | None:
    """From the headers of the safetensors files beside the config. A quantised checkpoint packs its weights."""
    shards = sorted(config.path.parent.glob("model*.safetensors"))
    expected = {int(match[1]) for shard in shards if (match := re.search(r"-of-(\d+)", shard.name))} or {1}
    if config.path.name != "config.json" or config.get("quantization_config") or expected != {len(shards)}:
        return None
    try:
        shapes = {
            name: entry["shape"] for shard in shards for name, entry in _header(shard).items() if "shape" in entry
        }
        return sum(math.prod(shape) for name, shape in shapes.items() if _is_of_language_model(name, layers)) or None
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def _header(shard: Path) -> Any:
    with shard.open("rb") as file:
        return json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)))


def _is_of_language_model(name: str, layers: int) -> bool:
    # Multi-token prediction is often stored as layers after the last one.
    layer = re.search(r"layers\.(\d+)\.", name)
    return not re.search(_OTHER_PARTS, name) and not (layer and int(layer[1]) >= layers)
