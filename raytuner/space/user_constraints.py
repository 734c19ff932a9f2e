"""The job's `constraints`, as rules."""

from raytuner.core.expressions import compile_expression, layout_variables
from raytuner.core.rule import Rule
from raytuner.job.settings import SpaceSettings


def constraint_rules(settings: SpaceSettings) -> list[Rule]:
    constants = {**settings.model.stated, "gpus_per_node": settings.cluster.gpus_per_node}
    variables = layout_variables(constants, (*settings.axes.custom, *settings.axes.refined_ops))
    return [
        Rule(f"constraint {text}", "one of your constraints", compile_expression(text, variables, "constraint"))
        for text in settings.constraints
    ]
