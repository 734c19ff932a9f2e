"""A thread that watches something for as long as a block runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def watching(watch: Callable[[threading.Event], None]) -> Iterator[None]:
    """`watch` is given an event that is set when the block ends, and should then return."""
    has_ended = threading.Event()
    threading.Thread(target=watch, args=(has_ended,), daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
