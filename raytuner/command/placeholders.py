"""Fills the `{placeholders}` of the user's command and environment."""

import json
import re
from collections.abc import Callable
from typing import Any

from raytuner.command.rendered import LATE_NAMES, Command, late
from raytuner.core.axis_table import AXES
from raytuner.core.candidate import Candidate
from raytuner.job.settings import CommandSettings

_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")


def layout_values(c: Candidate) -> dict[str, Any]:
    """What placeholders and run_cmd entries can name."""
    switched_off = {a.name: a.neutral for a in AXES if a.is_off_when_blank and getattr(c, a.name) is None}
    return {
        **c.as_dict(),
        **switched_off,
        "sequence_parallel": c.mp_degree > 1 if c.sequence_parallel is None else c.sequence_parallel,
        "global_batch_size": c.global_batch_size,
        "local_batch_size": c.global_batch_size // (c.dp_degree * c.sharding_degree),
        "gradient_accumulation_steps": c.gradient_accumulation_steps,
        "nodes": c.nodes,
        "gpus_per_node": c.num_gpus // c.nodes,
    }


def layout_names(settings: CommandSettings) -> set[str]:
    return {*layout_values(Candidate()), *settings.custom_axes, *settings.refined_ops}


def names_in_braces(settings: CommandSettings) -> set[str]:
    """Whether or not they are placeholders."""
    return {name for text in settings.texts for name in _PLACEHOLDER.findall(text)}


def filled_command(settings: CommandSettings, candidate: Candidate, steps: int) -> Command:
    fill = _filler(layout_values(candidate))
    return Command(
        [*map(fill, settings.words)], {name: fill(text) for name, text in settings.env.items()}, {}, steps=steps
    )


def filled_trial_args(settings: CommandSettings, candidate: Candidate, steps: int) -> list[str]:
    return [*map(_filler({"trial_steps": steps} | layout_values(candidate)), settings.trial_args)]


def _filler(values: dict[str, Any]) -> Callable[[str], str]:
    texts = {name: _as_text(value) for name, value in values.items()} | {name: late(name) for name in LATE_NAMES}
    return lambda text: _PLACEHOLDER.sub(lambda match: texts.get(match[1], match[0]), text)


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)
