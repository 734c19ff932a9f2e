"""Single values as people type them: `4.0`, `"4"`, `TRUE`, `Auto`."""

import json
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, cast

from raytuner.core.errors import InputError, brief

MAX_WHOLE_NUMBER = 10**9

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "1.0": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False, "0.0": False}
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([, _'\u00a0\u202f]\d{3})+(\.\d+)?", re.ASCII)


class FrozenList(list[Any]):
    """A list value of a custom axis; candidates must be hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True))


class FrozenDict(dict[str, Any]):
    """An object value of a custom axis."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True))


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def is_blank(value: Any) -> bool:
    # pandas reads an empty cell as NaN, the one value that differs from itself.
    is_blank_text = isinstance(value, str) and value.strip().lower() in ("", "none", "null", "n/a")
    return value is None or value != value or is_blank_text


def parse_number(value: Any) -> float:
    number = value
    if isinstance(value, str):
        text = value.strip()
        if _GROUPED.fullmatch(text):
            text = re.sub(r"[^\d.]", "", text)
        number = float(text) if _DECIMAL.fullmatch(text) else None
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise ValueError(f"expected a number, got {brief(value)}")
    if not -1e300 < cast(float, number) < 1e300:
        raise ValueError(f"expected a finite number, got {brief(value)}")
    return float(number)


def parse_cell_number(text: str, decimal_comma: bool) -> float:
    """A measured value from a CSV, where a comma may be the decimal sign."""
    if re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", text) and decimal_comma:
        raise ValueError(f"{brief(text)} could be a decimal or thousands; write it with a point, or without the comma")
    if re.fullmatch(r"\s*-?([\d. ]*\d,(\d{1,2}|\d{4,})|0,\d+|\d{4,},\d+)\s*", text):
        text = re.sub(r"[. ]", "", text).replace(",", ".")
    return parse_number(text)


def parse_whole(value: Any, lowest: int = 1, highest: int = MAX_WHOLE_NUMBER) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}\.\d{3}\s*", value):
        raise ValueError(f"{brief(value)} could be a decimal or thousands; write it without the point")
    try:
        # A spreadsheet in a decimal-comma locale writes 4.0 as 4,0.
        number = parse_number(re.sub(r",0{1,2}\s*$", "", value) if isinstance(value, str) else value)
    except ValueError:
        number = math.nan
    if not (number.is_integer() and lowest <= number <= highest):
        raise ValueError(f"expected a whole number from {lowest} to {highest:,}, got {brief(value)}")
    return int(number)


def parse_bool(value: Any) -> bool:
    truth = _TRUTH.get(str(value).strip().lower())
    if truth is None:
        raise ValueError(f"expected true or false, got {brief(value)}")
    return truth


def parse_choice(value: Any, choices: tuple[str, ...]) -> str:
    word = str(value).strip().lower().replace("-", "_")
    if word not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}, got {brief(value)}")
    return word


def parse_text(value: Any) -> str:
    """A scalar as a command would receive it."""
    if isinstance(value, dict) and len(value) == 1 and None in value.values():
        raise ValueError(f'put quotes round "{{{next(iter(value))}}}", or YAML reads it as an object')
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected text, got {brief(value)}")
    if "\0" in str(value):
        raise ValueError("a NUL character cannot be passed to a command")
    return str(value)


def parse_custom_value(value: Any) -> Any:
    try:
        encoded = json.dumps(value, allow_nan=False, sort_keys=True)
    except (TypeError, ValueError):
        raise ValueError(f"{brief(value)} is not a JSON value; put quotes round it") from None
    if "\\u0000" in encoded:
        raise ValueError("a NUL character cannot be passed to a command")
    if isinstance(value, list | tuple):
        return FrozenList(value)
    return FrozenDict(value) if isinstance(value, dict) else value


def parse_list(value: Any, parse_item: Callable[[Any], Any]) -> tuple[Any, ...]:
    """One value or several, in order and without repeats."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(dict.fromkeys(parse_item(item) for item in items))


def whole_flag(flag: str, text: str) -> int:
    try:
        return parse_whole(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
