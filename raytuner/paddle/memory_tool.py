"""Paddle's `memory_estimation_tool`: the user's script, asked about each candidate."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from raytuner.core.axis_table import AXES
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.core.values import parse_number
from raytuner.space.enumeration import AFTER_ALL_RULES
from raytuner.space.space import Space

_MODEL_KEYS = (
    *("hidden_size", "num_attention_heads", "num_layers"),
    *("max_sequence_length", "vocab_size", "intermediate_size"),
)
_TIME_LIMIT_S = 120


def without_too_large(space: Space, tool_name: str, limit_mib: float) -> Space:
    estimates_mib = _estimates_mib(space, space.settings.file.find("memory_estimation_tool", tool_name))
    kept = [candidate for candidate in space.candidates if estimates_mib[candidate] <= limit_mib]
    reason = f"your tool's estimate is above max_mem_usage = {limit_mib:g} MiB"
    space.tally.remove("memory_estimation_tool", reason, len(space.candidates) - len(kept), AFTER_ALL_RULES)
    return replace(space, candidates=kept, tool_memory_mib=estimates_mib)


def _estimates_mib(space: Space, tool: Path) -> dict[Candidate, int]:
    stated = space.settings.model.stated

    def flags_for(c: Candidate) -> tuple[str, ...]:
        # A tool that was written for Paddle would reject a flag for an optional axis.
        values = {axis.name: getattr(c, axis.name) for axis in AXES if not axis.is_optional}
        values |= {key: stated[key] for key in _MODEL_KEYS if key in stated}
        return tuple(word for key, value in values.items() for word in (f"--{key}", str(value)))

    flags = {candidate: flags_for(candidate) for candidate in space.candidates}
    questions = list(dict.fromkeys(flags.values()))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        answers = dict(zip(questions, pool.map(lambda words: _ask(tool, words), questions)))
    return {candidate: answers[words] for candidate, words in flags.items()}


def _ask(tool: Path, flags: tuple[str, ...]) -> int:
    where = f"memory_estimation_tool {tool} {' '.join(flags)}"
    try:
        done = subprocess.run(
            [sys.executable, str(tool), *flags],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{where}: no answer within {_TIME_LIMIT_S} s") from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"{where}: exit code {done.returncode}: {last_line}")
    try:
        return int(parse_number(done.stdout))
    except ValueError as error:
        raise InputError(f"{where}: it must print only the MiB needed: {error}") from None
