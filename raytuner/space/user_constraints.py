"""The job's `constraints`, as rules."""

from operator import attrgetter
from typing import Any

from raytuner.core.axis import Axis
from raytuner.core.axis_table import AXES
from raytuner.core.rule import Rule
from raytuner.job.settings import SpaceSettings
from raytuner.space.expressions import Evaluator, compile_condition

_DERIVED = ("gradient_accumulation_steps", "global_batch_size", "num_gpus", "nodes")


def constraint_rules(settings: SpaceSettings) -> list[Rule]:
    variables = _variables(settings)
    return [
        Rule(f"constraint {text}", "one of your constraints", compile_condition(text, variables))
        for text in settings.constraints
    ]


def _variables(settings: SpaceSettings) -> dict[str, Evaluator]:
    def constant(value: Any) -> Evaluator:
        return lambda _: value

    def own_axis(name: str) -> Evaluator:
        return lambda c: dict(c.custom + c.refined)[name]

    def built_in_axis(axis: Axis) -> Evaluator:
        get = attrgetter(axis.name)
        return (lambda c: axis.neutral if get(c) is None else get(c)) if axis.is_off_when_blank else get

    constants = {**settings.model.stated, "gpus_per_node": settings.cluster.gpus_per_node}
    return {
        **{key: constant(value) for key, value in constants.items()},
        **{name: attrgetter(name) for name in _DERIVED},
        "acc_steps": attrgetter("gradient_accumulation_steps"),
        **{name: built_in_axis(axis) for axis in AXES for name in (axis.name, *axis.short_names)},
        **{name: own_axis(name) for name in (*settings.axes.custom, *settings.axes.refined_ops)},
    }
