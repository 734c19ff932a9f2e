"""A model's shape from its Hugging Face config.json. Nothing else is downloaded, and no code is run."""

from pathlib import Path
from typing import Any

from raytuner.core.errors import InputError
from raytuner.core.values import parse_bool, parse_whole
from raytuner.job.documents import read_document

_SPELLINGS = {
    "num_layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model", "dim"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_key_value_heads", "num_kv_heads", "multi_query_group_num"),
    "head_dim": ("head_dim", "d_kv"),
    "intermediate_size": (
        "moe_intermediate_size",
        "intermediate_size",
        "n_inner",
        "ffn_dim",
        "ffn_hidden_size",
        "d_ff",
    ),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "seq_length": ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length"),
    "num_experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "num_experts_per_tok": ("num_experts_per_tok",),
}


def model_shape(model: str) -> dict[str, Any]:
    """model_cfg's keys for a config.json, a folder with one, or a name on the Hub. seq_length is the longest."""
    path = _config_path(model)
    outer = read_document(path)
    if not isinstance(outer, dict):
        raise InputError(f"{path} is not a Hugging Face config")
    config = _with_plain_keys(outer)
    config |= _with_plain_keys(config["text_config"]) if isinstance(config.get("text_config"), dict) else {}
    shape: dict[str, Any] = {}
    for key, spellings in _SPELLINGS.items():
        if sizes := [size for name in spellings if (size := _size(config.get(name)))]:
            shape[key] = sizes[0]
    for key in ("num_layers", "hidden_size", "num_attention_heads"):
        if key not in shape:
            raise InputError(f"{path} has none of {', '.join(_SPELLINGS[key])}; is it a transformer's config?")
    if _is_true(config.get("multi_query")) and not _is_true(config.get("new_decoder_architecture")):
        shape["num_key_value_heads"] = 1
    if shape.get("head_dim") == shape["hidden_size"] / shape["num_attention_heads"]:
        del shape["head_dim"]
    activation = str(config.get("hidden_act") or config.get("activation_function") or config.get("feed_forward_proj"))
    is_gated = any(word in activation.lower() for word in ("silu", "swish", "glu", "gated")) or "gemma" in str(
        config.get("model_type")
    )
    shape.setdefault("intermediate_size", 4 * shape["hidden_size"])
    # A config leaves the key out where it is true, which is Transformers' default; Llama and its kin default to false.
    is_tied = config.get("tie_word_embeddings", not is_gated or "gemma" in str(config.get("model_type")))
    return shape | {"gated_mlp": is_gated, "tie_word_embeddings": _is_true(is_tied)}


def _with_plain_keys(keys: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in keys.items()}


def _size(value: Any) -> int | None:
    """Configs write an unused size as 0, null or a list, so such a value is passed over."""
    try:
        return parse_whole(value)
    except ValueError:
        return None


def _is_true(value: Any) -> bool:
    try:
        return parse_bool(value)
    except ValueError:
        return False


def _config_path(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists() or model.endswith(".json") or model.startswith((".", "/", "~")):
        return path / "config.json" if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:
        # The client raises its own errors, its HTTP library's, and ValueError.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{model!r} is no file or folder here, and its config.json could not be fetched from Hugging Face "
            f"({reason}). For a gated model, set HF_TOKEN; or pass the path of a config.json"
        ) from None
