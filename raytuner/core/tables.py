"""Reads a CSV as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from raytuner.core.documents import read_text
from raytuner.core.errors import InputError

MAX_CSV_BYTES = 64 * 1024 * 1024
_MOST_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"\s*#(?![A-Z][A-Z/0]+[!?]?\s*$|#+\s*$)")
"""A spreadsheet's errors, such as #DIV/0!, are not comments."""
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    columns: list[str]
    """The wanted columns that are present, under the caller's spelling."""
    other_columns: list[str]
    rows: list[Row]
    decimal_comma: bool
    """Spreadsheets that separate cells by semicolons write 4,5 for 4.5."""


def escape_formula(text: str) -> str:
    """Keeps a spreadsheet from running a cell. `read_table` undoes it."""
    return "'" + text if text.lstrip(" '").startswith(_FORMULA_STARTS) else text


def _unescape(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and cell.lstrip(" '").startswith(_FORMULA_STARTS) else cell


def _fold(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", _unescape(header).strip("#\"'\ufeff ").lower())


def read_table(path: Path, wanted: Collection[str] | Mapping[str, str]) -> Table:
    """The header is the early line that names the most of the `wanted` columns. A mapping gives other headers too."""
    lines = read_text(path, MAX_CSV_BYTES).split("\n")
    meanings = wanted if isinstance(wanted, Mapping) else {name: name for name in wanted}
    spelling = {_fold(header): name for header, name in meanings.items()}
    score, header_index, delimiter = max(
        (sum(_fold(cell) in spelling for cell in line[:20_000].split(delimiter)), -index, delimiter)
        for index, line in enumerate(lines[:_MOST_TITLE_LINES])
        for delimiter in _DELIMITERS
    )
    header_index = -header_index
    if score == 0:
        examples = ", ".join([*dict.fromkeys(meanings.values())][:3])
        raise InputError(f"{path}: no header line; it should name columns such as {examples}")
    if score == 1 and not lines[header_index].count(delimiter):
        delimiter = ","
    body = io.StringIO("\n".join(lines[header_index:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        header = next(reader)
        names = [spelling.get(_fold(cell)) for cell in header]
        # A column that has the exact name is meant, whatever the others are called.
        exact = {name for cell, name in zip(header, names) if name and _fold(cell) == _fold(name)}
        names = [
            None if name and name in exact and _fold(cell) != _fold(name) else name for cell, name in zip(header, names)
        ]
        columns = [name for name in names if name]
        for name in columns:
            if columns.count(name) > 1:
                both = " and ".join(cell.strip() for cell, each in zip(header, names) if each == name)
                raise InputError(
                    f"{path}, line {header_index + 1}: the column {name} appears twice, as {both}; keep one"
                )
        rows = []
        for cells in reader:
            line = header_index + reader.line_num
            filled = [cell for cell in cells if cell.strip()]
            if not filled or cells == header or _COMMENT.match(cells[0]):
                continue
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(names)} headers; "
                    f"put quotes round a value that holds {delimiter!r}"
                )
            cells += [""] * (len(names) - len(cells))
            rows.append(Row(line, {name: _unescape(cell) for name, cell in zip(names, cells) if name}))
    except csv.Error as error:
        raise InputError(f"{path}, line {header_index + reader.line_num}: not valid CSV: {error}") from None
    others = [cell.strip() for cell, name in zip(header, names) if not name and cell.strip()]
    return Table(columns, others, rows, decimal_comma=delimiter == ";")
