"""The `{placeholders}` of the user's command and environment, and typos in it. One may be arithmetic: `{2 * dp}`."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from raytuner.command.rendered import LATE_NAMES, Command, late
from raytuner.command.sources import CommandSettings
from raytuner.command.wrappers import PLACEMENT_VARIABLES
from raytuner.core.axis_table import AXES, AXIS_BY_SHORT_NAME
from raytuner.core.candidate import Candidate
from raytuner.core.errors import did_you_mean
from raytuner.core.expressions import Evaluator, compile_expression, layout_variables

BRACES = re.compile(r"(?<!\$)\{([^{}]{1,2000})\}")
OPTIONAL_WORD = re.compile(r"\{(?P<word>-[^\s{}]+) if (?P<name>\w+)\}")
"""A flag that stands in the command only while a switch is on, such as `{--checkpointing if use_recompute}`."""
VARIABLE = re.compile(r"env\.([A-Za-z_]\w*)")
_OPERATIONS = (ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.UnaryOp)
# Spaces that do not separate words, and the dashes and quotes that a web page or a word processor puts in.
_PASTED = re.compile("[\u00a0\u2000-\u200d\u202f\u2060\u3000\ufeff]|^[\u2010-\u2015\u2212]|(?:^|(?<==))[\u2018\u201c]")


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
    return {*layout_values(Candidate()), *settings.custom_axes, *settings.refined_ops, *settings.setting_defaults}


def passed_names(settings: CommandSettings) -> set[str]:
    """The values of a layout that the placeholders hand to the trainer."""
    inside = [text for word in settings.texts for text in BRACES.findall(word)]
    inside += [match["name"] for match in map(OPTIONAL_WORD.fullmatch, settings.words) if match]
    operands = {name for text in inside for name in _operands(settings, text)}
    spelled_out = {AXIS_BY_SHORT_NAME[name].name for name in operands & AXIS_BY_SHORT_NAME.keys()}
    spelled_out |= {"gradient_accumulation_steps"} if "acc_steps" in operands else set()
    return {*inside, *operands, *spelled_out} & layout_names(settings)


def is_placeholder(settings: CommandSettings, text: str) -> bool:
    """For the text between two braces."""
    is_name = text in {*layout_names(settings), *LATE_NAMES, "trial_steps"}
    optional = OPTIONAL_WORD.fullmatch(f"{{{text}}}")
    return (
        is_name
        or bool(optional and optional["name"] in layout_names(settings))
        or bool(VARIABLE.fullmatch(text) or _operands(settings, text))
    )


def filled_command(settings: CommandSettings, candidate: Candidate, steps: int) -> Command:
    fill = _filler(settings, candidate, {})
    env = {**settings.inherited, **{name: fill(text) for name, text in settings.env.items()}}
    values = {**settings.setting_defaults, **layout_values(candidate)}

    def words_for(word: str) -> list[str]:
        optional = OPTIONAL_WORD.fullmatch(word)
        if optional and optional["name"] in values:
            return [optional["word"]] * bool(values[optional["name"]])
        return [fill(word)]

    return Command([each for word in settings.words for each in words_for(word)], env, {}, steps=steps)


def filled_value(settings: CommandSettings, candidate: Candidate, value: Any) -> Any:
    """For a key of a config file. A text that is one placeholder gives a number or a truth value where it is one."""
    if not isinstance(value, str):
        return value
    values, whole = {**settings.setting_defaults, **layout_values(candidate)}, BRACES.fullmatch(value)
    if whole and whole[1] in values:
        return json.loads(json.dumps(values[whole[1]]))
    text = _filler(settings, candidate, {})(value)
    return ast.literal_eval(text) if whole and re.fullmatch(r"True|False|-?\d+(\.\d+)?", text) else text


def filled_trial_args(settings: CommandSettings, candidate: Candidate, steps: int) -> list[str]:
    return [*map(_filler(settings, candidate, {"trial_steps": steps}), settings.trial_args)]


def _variables(settings: CommandSettings, values: dict[str, Any]) -> dict[str, Evaluator]:
    return layout_variables(
        {**settings.constants, **settings.setting_defaults, **values}, (*settings.custom_axes, *settings.refined_ops)
    )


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
    values = {**extra, **settings.setting_defaults, **layout_values(candidate)}
    texts = {name: _as_text(value) for name, value in values.items()} | {name: late(name) for name in LATE_NAMES}

    def fill(match: re.Match[str]) -> str:
        if VARIABLE.fullmatch(match[1]):
            return late(match[1])
        if match[1] in texts or not _operands(settings, match[1]):
            return texts.get(match[1], match[0])
        result = compile_expression(match[1], _variables(settings, values), "placeholder")(candidate)
        # A division that comes out even must suit a flag that takes whole numbers.
        return _as_text(int(result) if isinstance(result, float) and result.is_integer() else result)

    return lambda text: BRACES.sub(fill, text)


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def typos(settings: CommandSettings) -> list[str]:
    texts = (*settings.texts, *settings.trial_args)
    found = [*(warning for text in texts for warning in _near_misses(settings, text)), *_pasted_characters(settings)]
    for name, value in settings.env.items():
        if name in PLACEMENT_VARIABLES and "{" not in value:
            found.append(f"{name} under `env` has no effect, as each trial sets its own")
    return [*dict.fromkeys(found)]


def _near_misses(settings: CommandSettings, text: str) -> Iterator[str]:
    known = {*layout_names(settings), *LATE_NAMES, "trial_steps"}
    for inside in BRACES.findall(text):
        if not is_placeholder(settings, inside) and (hint := _hint(inside, known)):
            yield f"{{{inside}}} is not a placeholder and stays as it is{hint}"
    # Names of one word, such as `nodes`, are too common to be taken for a typo.
    name = "|".join(re.escape(each) for each in known if "_" in each and each not in settings.env)
    wrong_forms = rf"\{{\{{ *({name}) *\}}\}}|\$[{{(]?({name})\b[}})]?|[<\[(]({name})\}}|<({name})>|\{{({name})[)\]]?$"
    for match in re.finditer(wrong_forms + rf"|(?:^|=)({name})\}}", text):
        yield f"{match[0]} is not how a placeholder is written; did you mean {{{match[match.lastindex or 0]}}}?"


def _hint(inside: str, known: set[str]) -> str:
    plain = inside.strip().lower().replace("-", "_")
    if plain in AXIS_BY_SHORT_NAME:
        return f"; did you mean {{{AXIS_BY_SHORT_NAME[plain].name}}}?"
    if re.fullmatch(r"[\w.]+", plain):
        return did_you_mean(plain, known, cutoff=0.7) or (f"; did you mean {{{plain}}}?" if plain in known else "")
    if re.search(r"""["']\s*:""", inside):
        return ""
    names = re.findall(r"[a-z_]\w*", plain)
    hints = (did_you_mean(name, known, cutoff=0.8) for name in names if name not in known)
    return next(filter(None, hints), "; check its arithmetic" if known.intersection(names) else "")


def _pasted_characters(settings: CommandSettings) -> Iterator[str]:
    for word in (*settings.words, *settings.trial_args):
        if match := _PASTED.search(word):
            shown = word if len(word) <= 60 else word[max(match.start() - 30, 0) : match.end() + 30]
            name = unicodedata.name(match[0]).lower()
            yield f"{shown!r} in the command has a {name}, as text from a web page may; type that character anew"
