"""Writes that leave either the old file or the new one."""

import contextlib
import os
from pathlib import Path

from raytuner.core.errors import RunError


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
