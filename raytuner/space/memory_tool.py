"""Paddle's `memory_estimation_tool`: the user's script, asked about each candidate."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from raytuner.config.schema import AXES, Job
from raytuner.config.settings import find_path
from raytuner.config.values import parse_number
from raytuner.errors import InputError
from raytuner.space.candidate import Candidate

_MODEL_KEYS = (
    *("hidden_size", "num_attention_heads", "num_layers"),
    *("max_sequence_length", "vocab_size", "intermediate_size"),
)
_TIME_LIMIT_S = 120


def tool_estimates_mib(job: Job, candidates: list[Candidate]) -> dict[Candidate, int]:
    tool = find_path(job, "memory_estimation_tool", job.memory_estimation_tool or "")
    shape = [(key, size) for key in _MODEL_KEYS if (size := getattr(job.model_cfg, key))]
    flags = {
        c: tuple(
            word for key, v in [*((axis, getattr(c, axis)) for axis in AXES), *shape] for word in (f"--{key}", str(v))
        )
        for c in candidates
    }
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
