"""Reads JSON and YAML within fixed limits."""

import json
from pathlib import Path
from typing import Any

from raytuner.core.errors import InputError
from raytuner.job.text import read_text

MAX_JSON_BYTES = 1024 * 1024
MAX_YAML_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_YAML_VALUES = 100_000
"""Counted with every alias expanded."""


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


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
