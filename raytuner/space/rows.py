"""Candidates from axis values that came from outside: a CSV row, a journal, a dict."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from raytuner.config import values
from raytuner.config.schema import AXES, OPTIONAL_AXES, CustomAxis, Job
from raytuner.config.settings import find_path
from raytuner.config.tables import read_table
from raytuner.errors import InputError, did_you_mean
from raytuner.space.candidate import NEUTRAL_VALUES, Candidate, identity
from raytuner.space.grid import MAX_CANDIDATES, Tally
from raytuner.space.rules import WHOLE_CANDIDATE, Rule, broken_rules

logger = logging.getLogger("raytuner")

_PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((*AXES, *OPTIONAL_AXES), values.parse_whole),
    "sharding_stage": values.parse_stage,
    "use_recompute": values.parse_bool,
    "sequence_parallel": values.parse_bool,
    "recompute_granularity": values.parse_granularity,
}
_MAY_BE_BLANK = {"sharding_stage", "use_recompute", "recompute_granularity", *OPTIONAL_AXES}
MUST_ADD_UP = {"gpu_count", "batch", "layers"}
_CANNOT_RUN = {"attention_heads", "hidden_size", "experts", "expert_ranks"}
_CAPS = {"mp_cap", "pp_cap"}
_MOST_ROWS_NAMED = 10


def axis_names(job: Job) -> list[str]:
    return [*AXES, *OPTIONAL_AXES, *job.custom_search_dim, *job.refined_recompute]


def candidate_from_values(job: Job, cells: Mapping[str, Any]) -> Candidate:
    """An absent degree is 1. Raises ValueError, naming the axis, for a value that cannot be read."""
    parsed: dict[str, Any] = {
        "global_batch_size": job.model_cfg.global_batch_size or 1,
        "nodes": job.nodes or 1,
    }
    custom, refined = [], []
    name = ""
    try:
        for name, parse in _PARSERS.items():
            if name in cells and not (name in _MAY_BE_BLANK and values.is_blank(cells[name])):
                parsed[name] = parse(cells[name])
        for name, axis in job.custom_search_dim.items():
            custom.append((name, custom_value(cells.get(name), axis)))
        for name in job.refined_recompute:
            refined.append((name, values.parse_whole(cells.get(name) or 0, lowest=0)))
        for name in ("global_batch_size", "nodes", "estimated_dp_degree"):
            if not values.is_blank(cells.get(name)):
                parsed[name] = values.parse_whole(cells[name])
        if not values.is_blank(cells.get(name := "sharding_overlap")):
            parsed[name] = values.parse_bool(cells[name])
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if "sharding_overlap" in parsed:
        parsed["role"] = "twin"
    elif "estimated_dp_degree" in parsed:
        parsed["role"] = "replica"
    elif job.model_cfg.global_batch_size is None:
        parsed["role"] = "probe"
    return Candidate(**parsed, custom=tuple(custom), refined=tuple(refined))


def custom_value(cell: Any, axis: CustomAxis) -> Any:
    """The listed value that a cell spells."""
    listed = axis.value
    text = "" if cell is None else str(cell).strip()
    spellings = axis.spellings
    for spelling in (cell if isinstance(cell, str) else json.dumps(cell, default=str), text, text.lower()):
        if spelling in spellings:
            return spellings[spelling]
    for value in listed:
        parse = values.parse_bool if isinstance(value, bool) else values.parse_number
        try:
            if (value is None and not text) or (isinstance(value, int | float) and parse(text) == value):
                return value
        except ValueError:
            continue
    if not text and len(listed) == 1:
        return listed[0]
    raise ValueError(f"{values.brief(text)} is not among the values in custom_search_dim")


def read_candidates(job: Job, rules: list[Rule]) -> tuple[list[Candidate], Tally]:
    """The rows of `configs_csv`, in order."""
    path = find_path(job, "configs_csv", job.configs_csv or "")
    names = axis_names(job)
    table = read_table(path, names)
    if len(table.rows) > MAX_CANDIDATES:
        raise InputError(f"{path}: more rows than the limit of {MAX_CANDIDATES:,} candidates")
    if not table.rows:
        raise InputError(f"{path}: no rows under the header; add one line per layout")
    for column in table.other_columns:
        if hint := did_you_mean(column, set(names) - set(table.columns), cutoff=0.8):
            logger.warning("%s: the column %r is not an axis and is ignored%s", path, column, hint)
    rules = [rule for rule in rules if rule.name not in _CAPS]
    tally = Tally(total=len(table.rows))
    kept: dict[tuple[Any, ...], Candidate] = {}
    errors, notes = [], []
    for row in table.rows:
        where = f"{path}, line {row.line}"
        try:
            candidate = candidate_from_values(job, row.cells)
        except ValueError as error:
            errors.append(f"{where}: {error}")
            continue
        broken = broken_rules(rules, candidate)
        if wrong := [rule for rule in broken if rule.name in MUST_ADD_UP]:
            errors += [f"{where}: breaks the rule {rule.name}: {rule.reason}" for rule in wrong]
        elif barred := [rule for rule in broken if rule.name in _CANNOT_RUN or rule.level == WHOLE_CANDIDATE]:
            tally.remove(barred[0].name, barred[0].reason, 1, rank=0)
            notes.append(f"{where}: skipped, as it breaks the rule {barred[0].name}: {barred[0].reason}")
        elif kept.setdefault(identity(candidate), candidate) is not candidate:
            tally.remove("repeated_row", "the same layout as an earlier row", 1)
        elif broken:
            notes.append(f"{where}: kept as listed, though it breaks the rule {broken[0].name}: {broken[0].reason}")
    if errors:
        raise InputError("\n".join(_shorten(errors)))
    for note in _shorten(notes):
        logger.warning("%s", note)
    return _spell_alike(list(kept.values())), tally


def _shorten(messages: list[str]) -> list[str]:
    hidden = len(messages) - _MOST_ROWS_NAMED
    return messages[:_MOST_ROWS_NAMED] + [f"... and {hidden:,} more rows"] * (hidden > 0)


def _spell_alike(candidates: list[Candidate]) -> list[Candidate]:
    """Gives inert and blank cells one spelling throughout."""
    inert = "full" if any(c.recompute_granularity and not c.use_recompute for c in candidates) else None
    used = [name for name in NEUTRAL_VALUES if any(getattr(c, name) is not None for c in candidates)]
    return [
        replace(
            c,
            sharding_stage=c.sharding_stage if c.sharding_degree > 1 else min(c.sharding_stage, 1),
            recompute_granularity=c.recompute_granularity if c.use_recompute else inert,
            **{name: getattr(c, name) or NEUTRAL_VALUES[name] for name in used},
        )
        for c in candidates
    ]
