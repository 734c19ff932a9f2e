"""The candidates that a job lists in `configs_csv`."""

from dataclasses import replace
from typing import Any

from raytuner.core.axis_table import AXES, AXIS_BY_NAME, is_inert
from raytuner.core.candidate import Candidate, identity
from raytuner.core.errors import InputError, did_you_mean, logger
from raytuner.core.tables import read_table
from raytuner.job.settings import SpaceSettings
from raytuner.space.enumeration import MAX_CANDIDATES, Tally
from raytuner.space.given_layouts import candidate_from_values
from raytuner.space.rules import CANNOT_RUN, CAPS, MUST_ADD_UP, WHOLE_CANDIDATE, Rule, broken_rules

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
