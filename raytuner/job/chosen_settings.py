"""Which speed settings a job searches: those of its adapter that it asks for and can have, and its own."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raytuner.core.errors import InputError, brief, did_you_mean, logger
from raytuner.core.speed_setting import LOADER_WORKERS, Option, Setting, value_text
from raytuner.core.values import parse_bool, parse_whole
from raytuner.job.schema import Job
from raytuner.job.settings import ChosenSettings, JobFile, LeftOut

_DOUBT_OF_A_PLACEHOLDER = 0.1


def listed_values(job: Job) -> dict[str, tuple[Any, ...]]:
    """The settings for which the job gives values."""
    given = job.settings if isinstance(job.settings, dict) else {}
    return {name: values for name, values in given.items() if values != "auto"}


def chosen_settings(job: Job, supplied: Iterable[Setting], placeholders: Collection[str]) -> ChosenSettings:
    """`supplied` are the adapter's. `placeholders` are the names that the job's command has in braces."""
    rows = {row.name: row for row in supplied if row.name not in (*placeholders, *job.custom_search_dim)}
    wanted = job.settings if isinstance(job.settings, dict) else dict.fromkeys(rows if job.settings else (), "auto")
    searched, left_out = [], list[LeftOut]()
    for name, values in wanted.items():
        if name not in rows:
            searched.append(_placeholder(job, name, values, rows, placeholders))
            continue
        reference, *others = _options(job, row := rows[name], values)
        row = replace(row, options=(reference, *others))
        remedies = [(option, _remedy(job, row, option, is_listed=values != "auto")) for option in others]
        left_out += [LeftOut(row, option, remedy) for option, remedy in remedies if remedy]
        kept = [option for option, remedy in remedies if not remedy]
        searched += [replace(row, options=(reference, *kept))] if kept or values != "auto" else []
    return ChosenSettings(tuple(searched), tuple(left_out))


def warn_of_settings(job: Job, chosen: ChosenSettings) -> None:
    """`plan` lists all that `auto` leaves out. This is for what the user has named."""
    for setting, option, remedy in chosen.left_out if isinstance(job.settings, dict) else ():
        logger.warning("%s=%s is not searched; for that, %s", setting.name, value_text(option.value), remedy)
    known = [each.name for each in (*chosen.searched, *(each.setting for each in chosen.left_out))]
    for name in job.allow_numerics:
        if name not in known:
            logger.warning("allow_numerics: %s is no setting that this job searches%s", name, did_you_mean(name, known))


def _placeholder(job: Job, name: str, values: Any, rows: Collection[str], placeholders: Collection[str]) -> Setting:
    if values == "auto" or (job.command and name not in placeholders):
        of_adapter = f"{job.framework} has {', '.join(rows)} for this command" if rows else "no adapter supplies it"
        raise InputError(
            f"{JobFile(job.source)}: settings: {name!r} is unknown{did_you_mean(name, rows)}; {of_adapter}. For a "
            f"setting of your own, write `{name}: [your value, another]` under settings, and {{{name}}} in the command"
        )
    options = [Option(value, changes_numerics=name in job.allow_numerics) for value in values]
    is_loader = name == LOADER_WORKERS
    return Setting(
        name, values[0], options, doubt=_DOUBT_OF_A_PLACEHOLDER * (1 + 2 * is_loader), hides_data_wait=is_loader
    )


def _options(job: Job, row: Setting, values: Any) -> Sequence[Option]:
    if values != "auto":
        return [*map(row.option, dict.fromkeys(_spelled(job, row, value) for value in values))]
    known = [each.value for each in row.options]
    return [row.option(row.own), *(row.options[known.index(row.own) + 1 :] if row.own in known else ())]


def _spelled(job: Job, row: Setting, value: Any) -> Any:
    with suppress(ValueError):
        if isinstance(row.own, int):
            return parse_bool(value) if isinstance(row.own, bool) else parse_whole(value, lowest=0)
    known = {value_text(each): each for each in (row.own, *(option.value for option in row.options))}
    if (word := value_text(value).strip().lower()) not in known:
        raise InputError(f"{JobFile(job.source)}: settings: {row.name} takes {', '.join(known)}, got {brief(value)}")
    return known[word]


def _remedy(job: Job, row: Setting, option: Option, is_listed: bool) -> str:
    """A listed value is tried whatever this machine lacks, as the trials may run on another."""
    is_barred = option.changes_numerics and row.name not in job.allow_numerics
    remedies = [None if is_listed else option.lacks, f"add {row.name} to allow_numerics" * is_barred]
    return ", and ".join(filter(None, remedies))
