"""The changes that turn the user's command into one layout's command."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Append:
    words: tuple[str, ...]


@dataclass(frozen=True)
class SetKey:
    """Sets a dotted key in the trial's copy of a JSON or YAML file."""

    file: str
    key: str
    value: Any


Edit = Append | SetKey
