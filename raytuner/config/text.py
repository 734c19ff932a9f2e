"""Turns a user's file into text, whatever editor saved it."""

import codecs
import itertools
from pathlib import Path

from raytuner.errors import InputError

_PIECE_BYTES = 64 * 1024
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def sniff_encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside every ASCII character.
    if len(head) >= 4 and head[1:4:2] == b"\0\0" and head[0]:
        return "utf-16-le"
    if len(head) >= 4 and head[0:4:2] == b"\0\0" and head[1]:
        return "utf-16-be"
    return "utf-8-sig"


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
    try:
        text = data.decode(sniff_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    # DOS editors end a file with Ctrl-Z, and some tools add a second byte order mark.
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise InputError(f"{path}: not a text file; save it as plain UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
