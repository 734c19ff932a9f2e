"""The layouts that a user writes down: as axis values, as the current layout, or as the rows of a CSV file."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytuner.core import values
from raytuner.core.axis_table import AXES, AXIS_BY_NAME, is_inert, layers_per_chunk
from raytuner.core.candidate import Candidate, identity
from raytuner.core.errors import InputError, brief, did_you_mean, logger
from raytuner.core.tables import read_table
from raytuner.job.settings import CustomAxis, SpaceSettings
from raytuner.space.enumeration import MAX_CANDIDATES, Tally
from raytuner.space.rules import CANNOT_RUN, CAPS, MUST_ADD_UP, WHOLE_CANDIDATE, Rule, RuleBook, broken_rules

_MOST_ROWS_NAMED = 10

_OTHER_AXIS_NAMES = {
    "mp_degree": ("tensor_parallel", "tensor_model_parallel", "model_parallel"),
    "pp_degree": ("pipeline_parallel", "pipeline_model_parallel", "pipeline"),
    "dp_degree": ("data_parallel",),
    "vpp_degree": ("vp", "virtual_pipeline", "virtual_pp", "virtual_pipeline_model_parallel"),
    "cp_degree": ("context_parallel",),
    "ep_degree": ("expert_parallel", "expert_model_parallel"),
    "sharding_degree": ("fsdp", "sharding_parallel"),
    "sharding_stage": ("zero", "zero_stage"),
    "micro_batch_size": ("micro_batch", "microbatch", "per_device_train_batch"),
    "use_recompute": ("activation_checkpointing", "gradient_checkpointing"),
}


def candidate_from_values(settings: SpaceSettings, cells: Mapping[str, Any]) -> Candidate:
    """An absent degree is 1. Raises ValueError, naming the axis, for a value that cannot be read."""
    parsed: dict[str, Any] = {"global_batch_size": settings.global_batch_size or 1, "nodes": settings.cluster.nodes}
    custom, refined, changed = [], [], []
    name = ""
    try:
        for axis in filter(settings.axes.has, AXES):
            # `none` is a value of the offload axis, and elsewhere one of the ways to write a blank.
            may_be_blank = (axis.left_out_value is None or axis.needs) and cells.get(axis.name) not in axis.kind.choices
            if (name := axis.name) in cells and not (may_be_blank and values.is_blank(cells[name])):
                parsed[name] = axis.kind.parse(cells[name])
        for name, custom_axis in settings.axes.custom.items():
            custom.append((name, custom_value(cells.get(name), custom_axis)))
        for name in settings.axes.refined_ops:
            refined.append((name, values.parse_whole(cells.get(name) or 0, lowest=0)))
        for setting in settings.axes.speed_settings:
            if cells.get(name := setting.name) not in (None, ""):
                value = custom_value(cells[name], CustomAxis(tuple(each.value for each in setting.options)), "settings")
                changed += [(name, value)] * (value != setting.reference.value)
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
    elif settings.global_batch_size is None:
        parsed["role"] = "probe"
    parsed |= {"changed_settings": tuple(changed), "reference_settings": settings.axes.reference_settings}
    return Candidate(**parsed, custom=tuple(custom), refined=tuple(refined))


def custom_value(cell: Any, axis: CustomAxis, key: str = "custom_search_dim") -> Any:
    """The listed value that a cell spells."""
    if isinstance(cell, int | float | None) and (type(cell), cell) in axis.typed_values:
        return cell
    listed = axis.values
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
    raise ValueError(f"{brief(text)} is not among the values in {key}")


def current_candidate(settings: SpaceSettings, rules: RuleBook, example: Candidate) -> Candidate:
    """Axes that it leaves out are 1, off or their first value, and dp takes up the other GPUs.

    It is spelled with the same columns as `example`, which is any candidate of the space.
    """
    where, given, names = f"{settings.file}: current_layout", settings.current_layout, settings.axes.names
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"{where}: {unknown[0]!r} is not an axis{did_you_mean(unknown[0], names)}")
    try:
        candidate = candidate_from_values(settings, {**settings.axes.first_custom_values, **given})
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    if candidate.changed_settings:
        raise InputError(
            f"{where}: your own value of {candidate.changed_settings[0][0]} has to be its first under settings"
        )
    if "dp_degree" not in given:
        candidate = replace(candidate, dp_degree=max(settings.cluster.gpus // candidate.num_gpus, 1))
    spelled: dict[str, Any] = {}
    for axis in (axis for axis in AXES if axis.left_out_value is None):
        value, is_searched = getattr(candidate, axis.name), getattr(example, axis.name) is not None
        if is_searched and (value is None or is_inert(axis, candidate)):
            spelled[axis.name] = axis.neutral
        elif not is_searched and axis.is_off_when_blank:
            if axis.is_in_use(value):
                raise InputError(f"{where}: it uses {axis.name}, so list that among the job's axes too")
            spelled[axis.name] = None
    candidate = replace(candidate, **spelled)
    if candidate.use_recompute and candidate.recompute_layers == 0:
        candidate = replace(candidate, recompute_layers=layers_per_chunk(candidate, settings.model.layer_count))
    if wrong := [rule for rule in broken_rules(rules.all, candidate) if rule.name in MUST_ADD_UP]:
        raise InputError(f"{where} breaks the rule {wrong[0].name}: {wrong[0].reason}")
    return candidate


def column_meanings(settings: SpaceSettings) -> dict[str, str]:
    """For each header that people give an axis's column, such as `TP size`, that axis."""
    meanings: dict[str, str] = {}
    for axis in AXES:
        for stem in (*axis.short_names, *_OTHER_AXIS_NAMES.get(axis.name, ())):
            stems = (stem, f"{stem}ism") if stem.endswith("parallel") else (stem,)
            meanings |= {each + ending: axis.name for each in stems for ending in ("", "_size", "_degree")}
    return meanings | {name: name for name in (*AXIS_BY_NAME, *settings.axes.names)}


def read_candidates(settings: SpaceSettings, rules: list[Rule]) -> tuple[list[Candidate], Tally]:
    """The rows of the file, in order."""
    path, names = settings.file.find("configs_csv", settings.layouts_csv or ""), settings.axes.names
    table = read_table(path, {header: name for header, name in column_meanings(settings).items() if name in names})
    if len(table.rows) > MAX_CANDIDATES:
        raise InputError(f"{path}: more rows than the limit of {MAX_CANDIDATES:,} candidates")
    if not table.rows:
        raise InputError(f"{path}: no rows under the header; add one line per layout")
    for column in table.other_columns:
        if hint := did_you_mean(column, set(names) - set(table.columns), cutoff=0.8):
            logger.warning("%s: the column %r is not an axis and is ignored%s", path, column, hint)
    rules = [rule for rule in rules if rule.name not in CAPS]
    tally = Tally(total=len(table.rows))
    kept: dict[tuple[Any, ...], Candidate] = {}
    errors, notes = [], []
    for row in table.rows:
        where = f"{path}, line {row.line}"
        try:
            candidate = candidate_from_values(settings, row.cells)
        except ValueError as error:
            errors.append(f"{where}: {error}")
            continue
        broken = broken_rules(rules, candidate)
        if wrong := [rule for rule in broken if rule.name in MUST_ADD_UP]:
            errors += [f"{where}: breaks the rule {rule.name}: {rule.reason}" for rule in wrong]
        elif barred := [rule for rule in broken if rule.name in CANNOT_RUN or rule.level == WHOLE_CANDIDATE]:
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
    changes: list[dict[str, Any]] = [{} for _ in candidates]
    for axis in AXES:
        cells = [(getattr(c, axis.name), is_inert(axis, c)) for c in candidates]
        # Blank and inert cells get the neutral value if the file uses the column, and are otherwise left as None.
        is_filled = any(value is not None and (inert or axis.is_off_when_blank) for value, inert in cells)
        for change, (value, inert) in zip(changes, cells):
            if inert and axis.inert_value:
                change[axis.name] = axis.inert_value((value, axis.left_out_value))
            elif inert or (value is None and axis.is_off_when_blank):
                change[axis.name] = axis.neutral if is_filled else None
    return [replace(candidate, **change) for candidate, change in zip(candidates, changes)]
