"""The trainer's own JSON, YAML and TOML files. They are read once; each trial gets an edited copy."""

import io
import json
import os
import re
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytuner.core.documents import MAX_JSON_BYTES, is_yaml, parse_config, read_text
from raytuner.core.errors import InputError, did_you_mean

# Where a path can stand inside a longer argument: --config=a.json, @a.json, "python t.py 'a.json'".
_PATH_IN_TEXT = re.compile(r"""[^\s'"=@,;:]+|(?<=')[^']+(?=')|(?<=")[^"]+(?=")""")


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    text: str
    spellings: frozenset[str] = frozenset()
    """Those that are known to name it. A trial may be rendered on a node where the file cannot be looked for."""

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        return cls(path, read_text(path, MAX_JSON_BYTES))

    def edited(self, settings: Iterable[tuple[str, Any]]) -> str:
        document = parse_config(self.text, self.path)
        for key, value in settings:
            self._set(document, key, quoted_where_needed(value) if is_yaml(self.path) else value)
        return config_text(document, self.path)

    def _set(self, node: Any, dotted_key: str, value: Any) -> None:
        is_flat = isinstance(node, Mapping) and dotted_key in node
        *parents, last = [dotted_key] if is_flat else dotted_key.split(".")
        for parent in parents:
            if not isinstance(node, MutableMapping):
                break
            if parent not in node:
                hint = did_you_mean(parent, map(str, node))
                raise InputError(f"{self.path}: cannot set {dotted_key}, as it has no section {parent!r}{hint}")
            if node.get(parent) is None:
                node[parent] = {}
            node = node[parent]
        if not isinstance(node, MutableMapping):
            raise InputError(f"{self.path}: cannot set {dotted_key}, as what should hold it has no keys")
        node[last] = value

    def named_in(self, texts: Iterable[str], cwd: Path) -> "ConfigFile":
        spellings = frozenset(name for text in texts for name in paths_in(text) if self._is_at(name, cwd))
        return ConfigFile(self.path, self.text, spellings)

    def repoint(self, word: str, cwd: Path, copy_path: str) -> str:
        """`word` with every mention of this file, however it is spelled, replaced by `copy_path`."""
        if self._is_at(word, cwd):
            return copy_path
        flag, equals, rest = word.partition("=")
        if equals and self._is_at(rest, cwd):
            return f"{flag}={copy_path}"
        return _PATH_IN_TEXT.sub(lambda match: copy_path if self._is_at(match[0], cwd) else match[0], word)

    def _is_at(self, spelling: str, cwd: Path) -> bool:
        if spelling in self.spellings:
            return True
        try:
            return bool(spelling) and (cwd / os.path.expanduser(spelling)).samefile(self.path)  # noqa: PTH111
        except (OSError, ValueError):
            return False


def paths_in(word: str) -> list[str]:
    """All that may be a path in an argument: the whole of it, what follows its `=`, and each of its pieces."""
    return [word, word.partition("=")[2], *_PATH_IN_TEXT.findall(word)]


def config_text(document: Any, path: Path) -> str:
    if path.suffix.lower() == ".toml":
        return str(document.as_string())
    return yaml_text(document) if is_yaml(path) else json.dumps(document, indent=2) + "\n"


def yaml_text(document: Any) -> str:
    from ruamel.yaml import YAML

    writer, text = YAML(), io.StringIO()
    writer.width = 4096
    writer.dump(document, text)
    return text.getvalue()


def quoted_where_needed(value: Any) -> Any:
    """YAML 1.1 readers, which most trainers use, take a bare `no` or `1:30` for something else than text."""
    from ruamel.yaml.scalarstring import SingleQuotedScalarString

    if isinstance(value, dict):
        return {key: quoted_where_needed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [quoted_where_needed(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"y|n|yes|no|on|off|[-+\d:._]+", value, re.IGNORECASE):
        return SingleQuotedScalarString(value)
    return value


def flattened(keys: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key, the sections included."""
    found: dict[str, Any] = {}
    for key, value in keys.items():
        found[dotted := f"{prefix}.{key}".lstrip(".")] = value
        found |= flattened(value, dotted) if isinstance(value, Mapping) else {}
    return found


def quote_new_values(keys: MutableMapping[Any, Any], original: Mapping[str, Any], prefix: str = "") -> None:
    """`original` is the flattened file as it was read. What the user wrote in it keeps its spelling."""
    for key, value in [*keys.items()]:
        dotted = f"{prefix}.{key}".lstrip(".")
        if isinstance(value, MutableMapping):
            quote_new_values(value, original, dotted)
        elif value is not original.get(dotted) and (quoted := quoted_where_needed(value)) is not value:
            keys[key] = quoted
