"""The rules that a job's framework hands to the space."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raytuner.core.axis import Axis
from raytuner.core.axis_table import AXES_IN_COLUMN_ORDER, AXIS_BY_NAME, OUTER_AXES, is_inert
from raytuner.core.candidate import Candidate
from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation
from raytuner.job.schema import Job
from raytuner.space.rules import Rule, TrainerRules


def is_sharded(c: Candidate) -> bool:
    """For a `Constraint`, whose layout may have a stage but no sharding degree, or the reverse."""
    return c.sharding_degree > 1 and c.sharding_stage > 0


def trainer_rules(framework: Framework, call: Invocation) -> TrainerRules:
    job = call.job
    # Every trainer works its data parallelism out from the number of processes.
    present = {*framework.axes, "dp_degree"}
    if "sharding_degree" in present:
        present.add("sharding_stage")
    names = [axis.name for axis in AXES_IN_COLUMN_ORDER]
    lacking = [name for name in names if name not in present and not _is_passed_by_user(job, name)]
    own = framework.constraints(call)
    return TrainerRules([*_axis_rules(job, framework, lacking), *own], framework.waived_rules, lacking)


def _is_passed_by_user(job: Job, axis: str) -> bool:
    """A script may have an axis that its framework lacks, such as a DeepSpeed pipeline."""
    return axis in job.run_cmd or any(f"{{{axis}}}" in text for text in (*(job.command or ()), *job.env.values()))


def _axis_rules(job: Job, framework: Framework, lacking: list[str]) -> Iterator[Rule]:
    def is_worth_testing(axis: str) -> bool:
        """A rule on an inner axis is tested on every candidate, so it is left out where the job cannot break it."""
        return bool(AXIS_BY_NAME[axis] in OUTER_AXES or job.configs_csv or getattr(job, axis))

    name = Path(job.framework or "").name
    for axis in filter(is_worth_testing, lacking):
        reason = f"{name} has no setting for {axis}; if your script has, put {{{axis}}} in the command"
        yield _only(f"no_{axis}", reason, AXIS_BY_NAME[axis], [])
    for axis, selector in framework.axes.items():
        if isinstance(selector, list) and is_worth_testing(axis) and not _is_passed_by_user(job, axis):
            reason = f"{name} has only {axis} {', '.join(map(str, selector))}"
            yield _only(f"{axis}_values", reason, AXIS_BY_NAME[axis], selector)


def _only(name: str, reason: str, axis: Axis, values: list[Any]) -> Rule:
    allowed = {None, axis.neutral, *values}
    return Rule(name, reason, lambda c: getattr(c, axis.name) in allowed or is_inert(axis, c), axis.name)
