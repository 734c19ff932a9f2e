"""The changes that turn the user's command into one layout's command."""

import re
from dataclasses import dataclass
from typing import Any


def late(name: str) -> str:
    """Stands for a value that only the node knows, between NULs, which no value of the user's can hold."""
    return f"\0{name}\0"


def unescape_late(text: str) -> str:
    """JSON and YAML writers escape the NULs round the trial's folder."""
    return re.sub(r"\\(?:u000)?0trial_dir\\(?:u000)?0", late("trial_dir"), text)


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
