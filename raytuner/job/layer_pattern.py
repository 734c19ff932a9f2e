"""model_cfg.layer_pattern: which blocks each layer has, as in `[3 x attention + mlp, 58 x attention + experts]`."""

import re
from collections.abc import Sequence
from itertools import cycle, groupby
from typing import Any

from raytuner.core.values import parse_text, parse_whole
from raytuner.core.wording import brief, did_you_mean

BLOCK_NAMES = (
    *("attention", "sliding_attention", "encoder_attention", "cross_attention"),
    *("linear_attention", "mamba", "mlp", "experts"),
)
_MOST_RUNS = 2000

LayerKind = tuple[str, ...]
"""The names of a layer's blocks."""


def parse_pattern(value: Any) -> tuple[str, ...]:
    """Checks a list of runs, or one text with commas between them, and gives each run in its plain spelling."""
    entries = value if isinstance(value, list | tuple) else [] if value is None else parse_text(value).split(",")
    return tuple(_spelled(*_run(parse_text(entry))) for entry in entries)


def layer_runs(pattern: Sequence[str], layers: int) -> list[tuple[int, LayerKind]]:
    """The pattern is repeated, or cut short, to give this many layers."""
    runs: list[tuple[int, LayerKind]] = []
    parsed = [*map(_run, pattern)]
    # Only a mistyped num_layers has more runs than any model. Its last run then takes all the rest.
    for count, kind in cycle(parsed):
        runs.append((layers if len(parsed) == 1 or len(runs) == _MOST_RUNS else min(count, layers), kind))
        if not (layers := layers - runs[-1][0]):
            break
    return runs


def shortest_pattern(kinds: Sequence[LayerKind]) -> list[str]:
    """From the kind of each layer."""
    period = next(n for n in range(1, len(kinds) + 1) if all(a == b for a, b in zip(kinds, kinds[n:])))
    runs = [kinds[:period], kinds]
    return min(([_spelled(len([*run]), kind) for kind, run in groupby(each)] for each in runs[::-1]), key=len)


def _run(entry: str) -> tuple[int, LayerKind]:
    match = re.fullmatch(r"(?:(\d+)\s*[x*\u00d7]\s*)?(.*)", entry.strip().lower(), re.DOTALL)
    assert match
    names = tuple(re.sub(r"[\s-]+", "_", name.strip()) for name in match[2].split("+"))
    if unknown := [name for name in names if name not in BLOCK_NAMES]:
        raise ValueError(
            f"{brief(unknown[0])} is no block{did_you_mean(unknown[0], BLOCK_NAMES)}; write runs of layers such as "
            f"`3 x attention + mlp`, from {', '.join(BLOCK_NAMES)}"
        )
    return parse_whole(match[1] or 1), names


def _spelled(count: int, kind: LayerKind) -> str:
    return f"{count} x " * (count > 1) + " + ".join(kind)
