"""The errors that users see as one message, without a traceback, and the phrases that messages share."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

logger = logging.getLogger("raytuner")
"""For warnings."""


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names the cause and the fix."""


class RunError(RuntimeError):
    """The machine or the cluster cannot go on with a valid job."""


def did_you_mean(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A hint to append to a message, or an empty string if nothing is near."""
    nearest = get_close_matches(str(name)[:100], list(known), n=1, cutoff=cutoff)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
