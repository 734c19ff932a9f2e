"""The answer in words: the gain over the user's own layout, what each change is worth, and the edits to make."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from raytuner.core.errors import short_path
from raytuner.core.speed_setting import value_text
from raytuner.report.winner import CURRENT_LAYOUT, Margin


def gain_sentence(best: dict[str, Any], margins: Sequence[Margin]) -> str:
    """`best` is the content of best.json."""
    if (own := next((each for each in margins if each.rival == CURRENT_LAYOUT), None)) is None:
        return "Your own layout was not measured, so the gain is not known. Add `current_layout` to the job to see it."
    if own.is_the_winner:
        return f"Nothing that was tried beats your current layout ({own.rival_label}), so keep your command as it is."
    if own.gain is None:
        return f"Against your current layout ({own.rival_label}): {own.lead}."
    ends = (best.get("confidence") or {}).get("gain_interval")
    gain = f"over your current layout ({own.rival_label}): {own.lead}"
    gain += f", with a 90% interval of {ends[0]:+.1%} to {ends[1]:+.1%}" if ends else ""
    is_clear = (ends[0] if ends else own.gain) > 0
    return f"Gain {gain}." if is_clear else f"Nothing clearly beats your own layout. The winner's lead {gain}."


def shown_diff(best: dict[str, Any], margins: Sequence[Margin]) -> list[str]:
    """Empty if the user's own layout has won."""
    is_unchanged = any(each.is_the_winner for each in margins) or "changes" not in best
    return [] if is_unchanged else [*diff_lines(best["changes"])]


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
