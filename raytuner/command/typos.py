"""Warnings about a command that will not do what its writer meant."""

import re
import unicodedata
from collections.abc import Iterator

from raytuner.command.placeholders import BRACES, is_placeholder, layout_names
from raytuner.command.rendered import LATE_NAMES
from raytuner.command.sources import CommandSettings
from raytuner.command.wrappers import PLACEMENT_VARIABLES
from raytuner.core.axis_table import AXIS_BY_SHORT_NAME
from raytuner.core.errors import did_you_mean

# Spaces that do not separate words, and the dashes and quotes that a web page or a word processor puts in.
_PASTED = re.compile("[\u00a0\u2000-\u200d\u202f\u2060\u3000\ufeff]|^[\u2010-\u2015\u2212]|(?:^|(?<==))[\u2018\u201c]")


def slips(settings: CommandSettings) -> list[str]:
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
    # Names of one word, such as `nodes`, are too common to be taken for a slip.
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
