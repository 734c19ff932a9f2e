"""The rules that a job's framework adds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raytuner.config.schema import AXES, OPTIONAL_AXES, Job
from raytuner.frameworks.base import Constraint, Framework
from raytuner.frameworks.invocation import Invocation
from raytuner.space.candidate import Candidate

_OFF: dict[str, Any] = {
    "sharding_stage": 0,
    "use_recompute": False,
    "recompute_granularity": "full",
    "sequence_parallel": False,
}
_APPENDED_AXES = ("use_recompute", "recompute_granularity")


def is_sharded(c: Candidate) -> bool:
    return c.sharding_degree > 1 and c.sharding_stage > 0


def is_passed_by_user(job: Job, axis: str) -> bool:
    """A script may have an axis that its framework lacks, such as a DeepSpeed pipeline."""
    return axis in job.run_cmd or any(f"{{{axis}}}" in text for text in (*(job.command or ()), *job.env.values()))


def lacking_axes(job: Job, framework: Framework) -> dict[str, str]:
    """The name of the rule that holds each of them at its plain value."""
    # Every trainer works its data parallelism out from the number of processes.
    present = {*framework.axes, "dp_degree"}
    if "sharding_degree" in present:
        present.add("sharding_stage")
    absent = [axis for axis in (*AXES, *OPTIONAL_AXES) if axis not in present and not is_passed_by_user(job, axis)]
    return {axis: f"no_{axis}" for axis in absent}


def framework_constraints(job: Job, framework: Framework) -> list[Constraint]:
    return [*_axis_constraints(job, framework), *framework.constraints(Invocation(job, job.command or ()))]


def _axis_constraints(job: Job, framework: Framework) -> Iterator[Constraint]:
    name = Path(job.framework or "").name
    # Rules on the recompute axes are tested on every whole candidate, so they are left out where they cannot fail.
    unused = [axis for axis in _APPENDED_AXES if getattr(job, axis) is None and not job.configs_csv]
    for axis, rule in lacking_axes(job, framework).items():
        if axis not in unused:
            reason = f"{name} has no setting for {axis}; if your script has, put {{{axis}}} in the command"
            yield _only(rule, reason, axis, [])
    for axis, selector in framework.axes.items():
        if isinstance(selector, list) and axis not in unused and not is_passed_by_user(job, axis):
            yield _only(f"{axis}_values", f"{name} has only {axis} {', '.join(map(str, selector))}", axis, selector)


def _only(name: str, reason: str, axis: str, values: list[Any]) -> Constraint:
    allowed = {None, _OFF.get(axis, 1), *values}

    def holds(c: Candidate) -> bool:
        if axis == "sharding_stage" and c.sharding_degree == 1:
            return True
        return getattr(c, axis) in allowed or (axis == "recompute_granularity" and not c.use_recompute)

    return Constraint(name, reason, holds, "candidate" if axis in _APPENDED_AXES else axis)
