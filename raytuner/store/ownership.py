"""Tells raytuner's own files from a user's files of the same names, by their content."""

import re
from collections.abc import Iterable
from pathlib import Path

from raytuner.core.errors import InputError

_HEAD_BYTES = 256 * 1024
# A journal's first write may have been cut off anywhere, and a spreadsheet may have saved a CSV again.
_SIGNATURES = {
    ".jsonl": re.compile(rb'\{"type": "(?:header|run|trial)", "(?:format|metric|job_id)"|\A\{"type": "header"|\A\0*\Z'),
    ".csv": re.compile(rb"\A[^\n]*(?:job_id\W+mp_degree|\Wrehearsed_on)[^\n]*\Wstatus"),
    ".json": re.compile(rb'"candidate":.*"metric_name":.*"measured":', re.DOTALL),
    ".html": re.compile(rb"<title>raytuner report</title>"),
}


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
