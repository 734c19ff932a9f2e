"""The field types of the job schema: each pairs a lenient parser with a JSON Schema."""

import re
import shlex
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, PlainValidator, WithJsonSchema

from raytuner.core import values
from raytuner.core.axis import WHOLE_NUMBER, Axis, Range, Selector
from raytuner.core.errors import brief

SAMPLERS = ("physics", "tpe", "gp", "random")
_ARITHMETIC = re.compile(r"\{[\w +*/%(),.<>=!-]+\}")
_SHELL_OPERATORS = {"|", "||", "&&", ";", ">", ">>", "<", "2>&1", "&"}
AS_IT_IS = PlainSerializer(lambda value: value, return_type=Any)
"""Goes with a plain validator that gives a tuple. pydantic's own serializer would warn of that in every dump."""


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)


def selector_type(axis: Axis) -> Any:
    """The type of an axis's key: "auto", a value, a list, or a range of whole numbers."""
    parse_item, item_schema, has_ranges = axis.kind.parse, axis.kind.json_schema, axis.is_number

    def parse(value: Any) -> Any:
        if value is None or isinstance(value, Range):
            return value
        if values.is_auto(value) or (isinstance(value, list) and len(value) == 1 and values.is_auto(value[0])):
            return "auto"
        if has_ranges and isinstance(value, dict):
            bounds = {str(key).strip().lower(): bound for key, bound in value.items()}
            if set(bounds) != {"min", "max"}:
                raise ValueError("a range needs both min and max, and nothing else")
            chosen = Range(parse_item(bounds["min"]), parse_item(bounds["max"]))
            if chosen.min > chosen.max:
                raise ValueError(f"min {chosen.min} is above max {chosen.max}")
            return chosen
        try:
            return values.parse_list(value, parse_item) or None
        except ValueError as error:
            raise ValueError(f'{error}; an axis takes "auto", a value or a [list]') from None

    forms = [{"const": "auto"}, item_schema, {"type": "array", "items": item_schema}, {"type": "null"}]
    if has_ranges:
        bounds_schema = {"min": item_schema, "max": item_schema}
        forms.append({"type": "object", "properties": bounds_schema, "required": ["min", "max"]})
    return Annotated[Selector, PlainValidator(parse), AS_IT_IS, WithJsonSchema({"anyOf": forms})]


def _texts(parse_item: Callable[[Any], str]) -> tuple[Any, ...]:
    schema = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
    return PlainValidator(lambda value: values.parse_list(value, parse_item)), AS_IT_IS, WithJsonSchema(schema)


def choice(*words: str) -> BeforeValidator:
    return BeforeValidator(lambda value: values.parse_choice(value, words))


def _positive(value: Any) -> float:
    if (number := values.parse_number(value)) <= 0:
        raise ValueError(f"must be above 0, got {brief(value)}")
    return number


def _not_negative(value: Any) -> float:
    if (number := values.parse_number(value)) < 0:
        raise ValueError(f"must not be negative, got {brief(value)}")
    return number


def parse_regex(value: Any) -> str:
    try:
        return re.compile(values.parse_text(value)).pattern
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a valid regular expression: {error}") from None


def _word(value: Any) -> str:
    if not (text := values.parse_text(value).strip()):
        raise ValueError("must not be empty")
    return text


def _command(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        # The spaces in `{2 * dp_degree}` do not end the word. A NUL stands for them, as no command can hold one.
        line = _ARITHMETIC.sub(lambda match: match[0].replace(" ", "\0"), values.parse_text(value).replace("\\\n", " "))
        value = [word.replace("\0", " ") for word in shlex.split(line)]
        if operators := _SHELL_OPERATORS.intersection(value):
            raise ValueError(
                f"{min(operators)!r} needs a shell, and a command is never given to one; "
                "put it in a script, or write [bash, -c, '...']"
            )
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("expected a command, as a string or a list of arguments")
    return tuple(values.parse_text(word) for word in value)


def _batch(value: Any) -> int | None:
    return None if value is None or values.is_auto(value) else values.parse_whole(value)


def _sampler(value: Any) -> Any:
    # Looking for the method saves importing Optuna for every job.
    if not hasattr(value, "sample_relative"):
        return values.parse_choice(value, SAMPLERS)
    if isinstance(value, type):
        raise ValueError(f"expected a sampler, but got its class; write {value.__name__}()")
    return value


_WORDS = {"type": "array", "items": {"type": ["string", "number"]}}

CustomValues = Annotated[
    tuple[Any, ...], BeforeValidator(lambda value: values.parse_list(value, values.parse_custom_value))
]

Whole = Annotated[int, BeforeValidator(values.parse_whole)]
Count = Annotated[int, BeforeValidator(lambda value: values.parse_whole(value, 0, 2**32 - 1))]
Batch = Annotated[
    int | None, PlainValidator(_batch), WithJsonSchema({"anyOf": [WHOLE_NUMBER.json_schema, {"const": "auto"}]})
]
Positive = Annotated[float, BeforeValidator(_positive)]
Positives = Annotated[tuple[float, ...], BeforeValidator(lambda value: values.parse_list(value, _positive))]
NotNegative = Annotated[float, BeforeValidator(_not_negative)]
Bool = Annotated[bool, BeforeValidator(values.parse_bool)]
Text = Annotated[str, PlainValidator(values.parse_text), WithJsonSchema({"type": ["string", "number"]})]
Word = Annotated[str, BeforeValidator(_word)]
Words = Annotated[tuple[str, ...], *_texts(_word)]
Regex = Annotated[str, BeforeValidator(parse_regex)]
Regexes = Annotated[tuple[str, ...], *_texts(parse_regex)]
CommandLine = Annotated[
    tuple[str, ...], PlainValidator(_command), AS_IT_IS, WithJsonSchema({"anyOf": [{"type": "string"}, _WORDS]})
]
Sampler = Annotated[
    Any,
    PlainValidator(_sampler),
    PlainSerializer(lambda value: value if isinstance(value, str) else type(value).__name__, when_used="json"),
    WithJsonSchema({"enum": [*SAMPLERS]}),
]
