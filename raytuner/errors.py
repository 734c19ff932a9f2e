"""Errors that are shown to the user as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names the cause and the fix."""


class RunError(RuntimeError):
    """The machine or the cluster cannot go on with a valid job."""


def did_you_mean(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A hint to append to a message, or an empty string if nothing is near."""
    nearest = get_close_matches(str(name)[:100], list(known), n=1, cutoff=cutoff)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""
