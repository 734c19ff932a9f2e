"""Reads a user's text, JSON or YAML file, whatever editor saved it, within fixed limits."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from raytuner.core.errors import InputError

_PIECE_BYTES = 64 * 1024
# Each encoding that charset-normalizer may choose, with the codec that then reads the bytes. Latin-1 matches any
# bytes at all. As in a browser, it stands for Windows-1252, which has quotes and dashes in place of its controls.
_FILE_CODECS = {name: name for name in ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32")} | {"latin_1": "cp1252"}
# A log with stray bytes is still UTF-8. Colour codes can pass for UTF-16, so that counts only with a byte order mark.
_LOG_CODECS = {"utf_8": "utf_8", "utf_16": "utf_16", "utf_32": "utf_32", "latin_1": "utf_8"}

MAX_JSON_BYTES = 1024 * 1024
MAX_YAML_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_YAML_VALUES = 100_000
"""Counted with every alias expanded."""


def _codec(data: bytes, codecs: dict[str, str]) -> str:
    # The usual threshold is meant for prose, and would reject code and tables as noise.
    matches = from_bytes(data, steps=1, threshold=math.inf, cp_isolation=[*codecs], preemptive_behaviour=False)
    return codecs[matches[0].encoding]


def log_codec(first_bytes: bytes) -> str:
    return _codec(first_bytes, _LOG_CODECS)


def read_text(path: Path, limit_bytes: int) -> str:
    """The file's text with Unix line ends."""
    try:
        with path.open("rb") as file:
            # In pieces, as one read would allocate the whole limit.
            data = b"".join(
                itertools.islice(iter(lambda: file.read(_PIECE_BYTES), b""), limit_bytes // _PIECE_BYTES + 1)
            )
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise InputError(f"{path}: larger than the limit of {limit_bytes // 1024:,} KiB for such a file")
    text = data.decode(_codec(data, _FILE_CODECS), errors="replace")
    # DOS editors end a file with Ctrl-Z, and some tools add a second byte order mark.
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise InputError(f"{path}: not a text file; save it as plain UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def parse_config(text: str, path: Path) -> Any:
    """A trainer's JSON, YAML or TOML file, in a form that keeps its comments if it is written back."""
    if path.suffix.lower() != ".toml":
        return parse_yaml(text, str(path), keep_style=True) if is_yaml(path) else parse_json(text, str(path))
    import tomlkit

    try:
        return tomlkit.parse(text)
    except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None


def read_document(path: Path) -> Any:
    """Plain data from a JSON or YAML file. A file of any other name may hold either."""
    is_json = path.suffix.lower() == ".json"
    text = read_text(path, MAX_JSON_BYTES if is_json else MAX_YAML_BYTES)
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    return parse_json(text, str(path)) if is_json else parse_yaml(text, str(path))


def parse_json(text: str, origin: str) -> Any:
    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) is not value and mapping[key] != value:
                raise InputError(f"{origin}: the key {key!r} appears twice with different values; keep one")
        return mapping

    try:
        data = json.loads(text, object_pairs_hook=without_conflicts, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{origin}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}. "
            'JSON allows no comments, trailing commas or other quotes than "; a .yaml file is more lenient'
        ) from None
    except RecursionError:
        raise _too_deep(origin) from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{origin}: not valid JSON: {error}") from None
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise _too_deep(origin)
    return data


def parse_yaml(text: str, origin: str, keep_style: bool = False) -> Any:
    """With `keep_style`, the result remembers comments, quotes and tags for writing back."""
    from ruamel.yaml import YAML, YAMLError

    yaml = YAML(typ="rt" if keep_style else "safe", pure=True)
    yaml.preserve_quotes = True
    try:
        _check_yaml_size(text, origin)
        return yaml.load(text)
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if "unhashable" in problem or "in a flow" in str(error) or "parsing a flow" in str(error):
            problem += "; inside [...] or at the start of a value, put quotes round a {placeholder}"
        raise InputError(f"{where}: not valid YAML: {problem}") from None


def _check_yaml_size(text: str, origin: str) -> None:
    """Measures the expanded document from parser events, before anything is built."""
    from ruamel.yaml import YAML, events

    values = 0
    deepest = 0
    open_collections: list[tuple[str | None, int, int]] = []
    anchors: dict[str, tuple[int, int]] = {}
    for event in YAML(typ="safe", pure=True).parse(text):
        depth = len(open_collections)
        if isinstance(event, events.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in open_collections):
                raise InputError(f"{origin}: the alias *{event.anchor} refers to itself")
            size, height = anchors.get(event.anchor, (1, 0))
            values += size
            deepest = max(deepest, depth + height)
        elif isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, values, deepest))
            values += 1
            deepest = depth + 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before, deepest_before = open_collections.pop()
            if anchor:
                anchors[anchor] = (values - values_before, deepest - depth + 1)
            deepest = max(deepest, deepest_before)
        elif isinstance(event, events.ScalarEvent):
            values += 1
        if deepest > MAX_DEPTH:
            raise _too_deep(origin)
        if values > MAX_YAML_VALUES:
            raise InputError(f"{origin}: with its aliases expanded it passes the limit of {MAX_YAML_VALUES:,} values")


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: nested deeper than the limit of {MAX_DEPTH} levels")
