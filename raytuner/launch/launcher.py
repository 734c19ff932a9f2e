"""From a candidate to all that its nodes need."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from raytuner.config.schema import Job
from raytuner.config.settings import job_label
from raytuner.errors import InputError
from raytuner.frameworks.registry import job_framework
from raytuner.launch.command import CommandBuilder, starts_own_ranks
from raytuner.launch.logs import LogFormat
from raytuner.launch.node import Launch
from raytuner.space.candidate import Candidate


def check_launchable(job: Job) -> None:
    if not job.command:
        raise InputError(f"{job_label(job)}: no command; add the key `command`, or end the line with -- COMMAND")
    if not job.metric_cfg.name:
        raise InputError(
            f"{job_label(job)}: metric_cfg.name is missing; give the label of the speed figure in your "
            "trainer's log, and try it with `raytuner check-log`"
        )


def check_program_exists(builder: CommandBuilder) -> None:
    """Only meaningful where the trials run on this machine."""
    job = builder.job
    program = (job.command or ("",))[0]
    where = str(builder.cwd / program) if os.sep in program else program
    if "{" not in program and not shutil.which(where, path=job.env.get("PATH")):
        hint = "; start a script as `python script.py`" if program.endswith(".py") else ""
        raise InputError(f"the command's program {program!r} was not found or is not executable{hint}")


def log_format(job: Job) -> LogFormat:
    metric, framework = job.metric_cfg, job_framework(job)
    own = LogFormat(
        metric.name or "",
        metric.pattern,
        job.oom_patterns,
        job.builtin_oom_patterns,
        job.search_algo.conversion.step_time,
    )
    return own.in_style(framework.log_style if framework else None)


class Launcher:
    def __init__(self, job: Job, logical_gpus: bool, user_env: dict[str, str] | None) -> None:
        check_launchable(job)
        self.job = job
        self._builder = CommandBuilder(job, for_launch=True)
        self._log_format = log_format(job)
        self._logical_gpus = logical_gpus
        self._user_env = user_env

    def launch(self, candidate: Candidate, folder: Path, is_final: bool = False) -> Launch:
        command = self._builder.render(candidate, is_final)
        return Launch(
            # The files are written before the nodes fill in the rest.
            replace(command, files=command.resolve(trial_dir=folder).files),
            self._log_format,
            trial_dir=str(folder),
            cwd=str(self._builder.cwd),
            per_node=starts_own_ranks(self.job),
            logical_gpus=self._logical_gpus,
            user_env=self._user_env,
            cwd_is_required=self.job.cwd is not None,
            is_final=is_final,
        )
