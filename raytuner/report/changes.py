"""What differs from the user's own command, in words: each changed setting with its worth, and the edits to make."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raytuner.core.errors import short_path
from raytuner.core.speed_setting import value_text


def settings_lines(best: dict[str, Any]) -> Iterator[str]:
    """`best` is the content of best.json."""
    found = best.get("settings") or {}
    if found.get("changed"):
        yield "What each change is worth, with two standard errors:"
    for each in found.get("changed", ()):
        yield f"  {each['name']} from {value_text(each['from'])} to {value_text(each['to'])}: {_worth(each)}"
    if layout := found.get("layout"):
        yield f"  the layout from {layout['from']} to {layout['to']}: {_worth(layout)}"
    if check := found.get("same_training"):
        verdict = "It trains the same" if check["is_checked"] else "Whether it trains the same was not checked"
        yield f"{verdict}: {check['detail']}."
    for name, cause in found.get("dropped", {}).items():
        yield f"Dropped {name}, as {cause}."


def _worth(entry: dict[str, Any]) -> str:
    fit = "this layout needs it to fit" * bool(entry.get("is_needed_to_fit"))
    if entry["gain"] is None:
        return fit or "not measured apart from the other changes"
    size = f"{entry['gain']:+.1%} +/- {entry['error']:.1%}"
    return ", but ".join(
        filter(None, [size if entry["is_gain"] else f"no clear gain ({size})", fit * (not entry["is_gain"])])
    )


def diff_lines(changes: dict[str, Any]) -> Iterator[str]:
    """For `command_changes`. Each line begins with `-`, `+`, or for a file's name with a space."""
    yield from (f"- {words}" for words in changes["remove"])
    yield from (f"+ {words}" for words in changes["add"])
    for name, keys in changes["files"].items():
        yield f"  in {short_path(Path(name))}:"
        for key, values in keys.items():
            pairs = ((sign, value) for sign, value in zip("-+", values) if value is not None)
            yield from (f"{sign}   {key}: {json.dumps(value, default=str)}" for sign, value in pairs)
