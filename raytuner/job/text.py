"""Turns a user's file into text, whatever editor saved it."""

import itertools
import math
from pathlib import Path

from charset_normalizer import from_bytes

from raytuner.core.errors import InputError

_PIECE_BYTES = 64 * 1024
# Each encoding that charset-normalizer may choose, with the codec that then reads the bytes. Latin-1 matches any
# bytes at all. As in a browser, it stands for Windows-1252, which has quotes and dashes in place of its controls.
_FILE_CODECS = {name: name for name in ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32")} | {"latin_1": "cp1252"}
# A log with stray bytes is still UTF-8. Colour codes can pass for UTF-16, so that counts only with a byte order mark.
_LOG_CODECS = {"utf_8": "utf_8", "utf_16": "utf_16", "utf_32": "utf_32", "latin_1": "utf_8"}


def _codec(data: bytes, codecs: dict[str, str]) -> str:
    # The usual threshold is meant for prose, and would reject code and tables as noise.
    matches = from_bytes(data, steps=1, threshold=math.inf, cp_isolation=[*codecs], preemptive_behaviour=False)
    return codecs[matches[0].encoding]


def log_codec(first_bytes: bytes) -> str:
    return _codec(first_bytes, _LOG_CODECS)


def read_text(path: Path, limit_bytes: int) -> str:
    """The file's text with Unix line ends."""
    try:
        with path.open("rb") as file:
            # In pieces, as one read would allocate the whole limit.
            data = b"".join(
                itertools.islice(iter(lambda: file.read(_PIECE_BYTES), b""), limit_bytes // _PIECE_BYTES + 1)
            )
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise InputError(f"{path}: larger than the limit of {limit_bytes // 1024:,} KiB for such a file")
    text = data.decode(_codec(data, _FILE_CODECS), errors="replace")
    # DOS editors end a file with Ctrl-Z, and some tools add a second byte order mark.
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise InputError(f"{path}: not a text file; save it as plain UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
