"""Runs an adapter over the command of one layout."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from raytuner.config.schema import Job
from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation, Sources, rendered
from raytuner.frameworks.launchers import place_launcher
from raytuner.frameworks.limits import is_sharded
from raytuner.space.candidate import Candidate

_SHELLS = {"sh", "bash", "zsh"}


@dataclass(frozen=True)
class Adapted:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    copies: dict[Path, str] = field(default_factory=dict)
    """Which of `files` stands for which of the user's."""


class Adaptation:
    def __init__(self, job: Job, framework: Framework, per_node: bool) -> None:
        self._job, self._framework, self._per_node = job, framework, per_node
        self.sources = Sources(job, job.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")))

    def warnings(self) -> list[str]:
        """Raises InputError for a command that no flag can reach."""
        call = Invocation(self._job, self._job.command or ())
        program = Path(call.words[0]).name if call.words else ""
        if not program:
            raise call.error("the command has a launcher but no script")
        if call.launcher_name not in (None, "paddle") and not self._per_node:
            raise call.error(f"{call.launcher_name} starts the ranks itself, so set `launcher: per_node`")
        if program in _SHELLS and any(word in ("-c", "-lc", "-ec") for word in call.words[1:3]):
            raise call.error(f"flags cannot be set inside `{program} -c`; give the training command itself")
        if program in _SHELLS or program.endswith(".sh"):
            return ['the layout is added to the arguments of your shell script, which must end its own with "$@"']
        return []

    def adapt(self, words: list[str], candidate: Candidate, is_final: bool) -> Adapted:
        call = Invocation(self._job, words, self.sources)
        layout = _spelled_out(self._job, candidate)
        self._framework.configure(call, layout)
        if not is_final:
            self._framework.shorten(call, layout)
        place_launcher(call, layout, is_final)
        argv, files, copies = rendered(call, keep_launcher=self._per_node)
        return Adapted(argv, call.env, files, copies)


def _spelled_out(job: Job, c: Candidate) -> Candidate:
    """One spelling for each layout, so that no adapter has to know the others."""
    sequence_parallel = (job.use_sequence_parallel or None) if c.sequence_parallel is None else c.sequence_parallel
    return replace(
        c,
        dp_degree=c.dp_degree if is_sharded(c) else c.dp_degree * c.sharding_degree,
        sharding_degree=c.sharding_degree if is_sharded(c) else 1,
        sharding_stage=c.sharding_stage if is_sharded(c) else 0,
        cp_degree=c.cp_degree or 1,
        ep_degree=c.ep_degree or 1,
        recompute_granularity=(c.recompute_granularity or "full") if c.use_recompute else None,
        sequence_parallel=c.mp_degree > 1 and sequence_parallel,
    )
