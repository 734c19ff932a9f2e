"""Fills the `{placeholders}` of the user's command and environment. One may be arithmetic, as in `{2 * dp_degree}`."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from raytuner.command.rendered import LATE_NAMES, Command, late
from raytuner.command.sources import CommandSettings
from raytuner.core.axis_table import AXES, AXIS_BY_SHORT_NAME
from raytuner.core.candidate import Candidate
from raytuner.core.expressions import Evaluator, compile_expression, layout_variables

BRACES = re.compile(r"(?<!\$)\{([^{}]{1,2000})\}")
_OPERATIONS = (ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.UnaryOp)


def layout_values(c: Candidate) -> dict[str, Any]:
    """What placeholders and run_cmd entries can name."""
    switched_off = {a.name: a.neutral for a in AXES if a.is_off_when_blank and getattr(c, a.name) is None}
    return {
        **c.as_dict(),
        **switched_off,
        **dict(c.custom + c.refined),
        "sequence_parallel": c.mp_degree > 1 if c.sequence_parallel is None else c.sequence_parallel,
        "global_batch_size": c.global_batch_size,
        "local_batch_size": c.global_batch_size // (c.dp_degree * c.sharding_degree),
        "gradient_accumulation_steps": c.gradient_accumulation_steps,
        "nodes": c.nodes,
        "gpus_per_node": c.num_gpus // c.nodes,
    }


def layout_names(settings: CommandSettings) -> set[str]:
    return {*layout_values(Candidate()), *settings.custom_axes, *settings.refined_ops}


def passed_names(settings: CommandSettings) -> set[str]:
    """The values of a layout that the placeholders hand to the trainer."""
    inside = [text for word in settings.texts for text in BRACES.findall(word)]
    operands = {name for text in inside for name in _operands(settings, text)}
    spelled_out = {AXIS_BY_SHORT_NAME[name].name for name in operands & AXIS_BY_SHORT_NAME.keys()}
    spelled_out |= {"gradient_accumulation_steps"} if "acc_steps" in operands else set()
    return {*inside, *operands, *spelled_out} & layout_names(settings)


def is_placeholder(settings: CommandSettings, text: str) -> bool:
    """For the text between two braces."""
    return text in {*layout_names(settings), *LATE_NAMES, "trial_steps"} or bool(_operands(settings, text))


def filled_command(settings: CommandSettings, candidate: Candidate, steps: int) -> Command:
    fill = _filler(settings, candidate, {})
    return Command(
        [*map(fill, settings.words)], {name: fill(text) for name, text in settings.env.items()}, {}, steps=steps
    )


def filled_trial_args(settings: CommandSettings, candidate: Candidate, steps: int) -> list[str]:
    return [*map(_filler(settings, candidate, {"trial_steps": steps}), settings.trial_args)]


def _variables(settings: CommandSettings, values: dict[str, Any]) -> dict[str, Evaluator]:
    return layout_variables({**settings.constants, **values}, (*settings.custom_axes, *settings.refined_ops))


def _operands(settings: CommandSettings, text: str) -> set[str]:
    """The names in an expression. None at all unless it is one over our names only, as other braces have to stay."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {"min", "max", "abs", "true", "false"}
    known = _variables(settings, layout_values(Candidate()) | {"trial_steps": 0})
    return names if isinstance(tree, _OPERATIONS) and names <= known.keys() else set()


def _filler(settings: CommandSettings, candidate: Candidate, extra: dict[str, Any]) -> Callable[[str], str]:
    values = extra | layout_values(candidate)
    texts = {name: _as_text(value) for name, value in values.items()} | {name: late(name) for name in LATE_NAMES}

    def fill(match: re.Match[str]) -> str:
        if match[1] in texts or not _operands(settings, match[1]):
            return texts.get(match[1], match[0])
        result = compile_expression(match[1], _variables(settings, values), "placeholder")(candidate)
        # A division that comes out even must suit a flag that takes whole numbers.
        return _as_text(int(result) if isinstance(result, float) and result.is_integer() else result)

    return lambda text: BRACES.sub(fill, text)


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)
