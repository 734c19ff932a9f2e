"""A Hugging Face config.json, read leniently. It remembers which keys were read, so that the others can be named."""

import re
from pathlib import Path
from typing import Any

from raytuner.core.documents import read_document
from raytuner.core.errors import InputError
from raytuner.core.values import parse_bool, parse_whole

_LANGUAGE_SECTIONS = ("text_config", "llm_config", "language_config", "attn_config", "ffn_config")
_SOUNDS_LIKE_A_SIZE = re.compile(
    r"expert|moe|mamba|ssm|(?:^|_)(?:dims?|size|width|rank|heads?|layers?|blocks|state|types|pattern)(?:_|$)"
)
_HAS_NO_WEIGHTS = re.compile(
    r"rope|rotary|position|window|chunk|kernel|conv|token|image|video|patch|vision|audio|^mm_|^index|mtp|nextn|"
    r"group|topk|top_k|capacity|jitter|coef|loss|eps|scal|batch|seq|context|cache|relative|dt_rank|time_step|"
    r"multiplier$|no_repeat|^ep_size|pad|norm|type_vocab|^vocab|layer_keep|hidden_state|label"
)


class PublishedConfig:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not isinstance(outer := read_document(path), dict):
            raise InputError(f"{path} is not a Hugging Face config")
        self._keys, self._read = plain_keys(outer), set[str]()
        for name in _LANGUAGE_SECTIONS:
            self._keys |= plain_keys(self._keys.get(name))

    def get(self, *names: str) -> Any:
        """The value of the first of these keys that has one."""
        self._read.update(names)
        return next((value for name in names if (value := self._keys.get(name)) is not None), None)

    def size(self, *names: str) -> int | None:
        """Configs write an unused size as 0 or null. A list that repeats one size for each layer is that size."""
        for name in names:
            value: Any = self._keys.get(name)
            is_repeated = isinstance(value, list) and value and all(each == value[0] for each in value)
            if size := whole_or_none(value[0] if is_repeated else value):
                self._read.update(names)
                return size
        return None

    def numbers(self, *names: str) -> list[int] | None:
        value = self.get(*names)
        return [whole_or_none(each) or 0 for each in value] if isinstance(value, list) else None

    def text(self, *names: str) -> str:
        return str(self.get(*names) or "").strip().lower()

    def is_on(self, *names: str, default: bool = False) -> bool:
        try:
            return parse_bool(self.get(*names))
        except ValueError:
            return default

    def give_up_on(self, *names: str) -> None:
        self._read.difference_update(names)

    def unread_sizes(self) -> list[str]:
        """The keys that nothing has read, though their names suggest that they shape the weights."""
        return [
            name
            for name, value in self._keys.items()
            if name not in self._read
            and (whole_or_none(value) or (isinstance(value, list | str) and value and re.search("types|pattern", name)))
            and _SOUNDS_LIKE_A_SIZE.search(name)
            and not _HAS_NO_WEIGHTS.search(name)
        ]


def plain_keys(section: Any) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in section.items()} if isinstance(section, dict) else {}


def whole_or_none(value: Any) -> int | None:
    try:
        return parse_whole(value)
    except ValueError:
        return None


def config_path(model: str) -> Path:
    """For a config.json, a folder with one, or a name on the Hub. Nothing else is downloaded."""
    path = Path(model).expanduser()
    if path.exists() or model.endswith(".json") or model.startswith((".", "/", "~")):
        is_pipeline = (path / "model_index.json").is_file()
        return path / ("model_index.json" if is_pipeline else "config.json") if path.is_dir() else path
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
