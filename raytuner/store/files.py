"""Writes that leave either the old file or the new one, and never replace a user's file that has one of our names."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raytuner.core.errors import InputError, RunError
from raytuner.core.tables import escape_formula

_HEAD_BYTES = 256 * 1024
# A journal's first write may have been cut off anywhere, and a spreadsheet may have saved a CSV again.
_SIGNATURES = {
    ".jsonl": re.compile(rb'\{"type": "(?:header|run|trial)", "(?:format|metric|job_id)"|\A\{"type": "header"|\A\0*\Z'),
    ".csv": re.compile(rb"\A[^\n]*(?:job_id\W+mp_degree|\Wrehearsed_on)[^\n]*\Wstatus"),
    ".json": re.compile(rb'"candidate":.*"metric_name":.*"measured":', re.DOTALL),
    ".html": re.compile(rb"<title>raytuner report</title>"),
}


def replace_file(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise write_failure(path, error) from None


def write_failure(path: Path, error: OSError) -> RunError:
    return RunError(
        f"cannot write {path}: {error.strerror}. Finished trials are kept; mend that, and run the same command again"
    )


def write_csv(path: Path, rows: list[dict[str, Any]], columns: list[str] | None = None) -> None:
    """`columns` is the header to use if there are no rows."""
    import pandas as pd

    cells = [{_cell(key): _cell(value) for key, value in row.items()} for row in rows]
    table = pd.DataFrame(cells, columns=None if rows else columns, dtype=object)
    last = [name for name in ("error_info", "status") if name in table]
    table = table[[*(name for name in table if name not in last), *last]]
    replace_file(path, table.to_csv(index=False, lineterminator="\n"))


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return escape_formula(value) if isinstance(value, str) else value


def is_ours(path: Path) -> bool:
    if not path.is_file() or (path.is_symlink() and path.suffix != ".jsonl"):
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    is_torn_header = path.suffix == ".jsonl" and b'{"type": "header"'.startswith(head)
    return is_torn_header or bool(_SIGNATURES[path.suffix].search(head))


def require_ours(paths: Iterable[Path]) -> None:
    """For the files that a run is going to write."""
    if foreign := [str(path) for path in paths if path.exists() and not path.is_char_device() and not is_ours(path)]:
        raise InputError(
            f"raytuner did not write {' or '.join(foreign)}, and will not replace it; "
            "move it away, or choose another --out"
        )
