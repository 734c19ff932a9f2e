"""Pieces of messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from raytuner.core.model import Model


def did_you_mean(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A hint to append to a message, or an empty string if nothing is near."""
    nearest = get_close_matches(str(name)[:100], list(known), n=1, cutoff=cutoff)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def model_size(model: Model) -> str:
    """Such as `671B parameters, 37.6B of them active`."""
    total, active = rounded_count(model.parameters), rounded_count(model.active_parameters)
    tower = f", and about {rounded_count(model.vision_parameters)} in its vision tower" * bool(model.vision_parameters)
    return f"{total} parameters, {'all' if active == total else active} of them active{tower}"


def rounded_count(count: float) -> str:
    unit, suffix = next(each for each in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"), (0, "")) if count >= each[0])
    scaled = count / (unit or 1)
    return f"{scaled:,.0f}{suffix}" if scaled >= 100 else f"{scaled:.3g}{suffix}"


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
