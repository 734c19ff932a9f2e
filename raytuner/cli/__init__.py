"""The command line. Only the chosen command is imported, so that help is instant."""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from raytuner.cli.parser import build_parser, parse_arguments
from raytuner.core.errors import InputError, RunError, logger

__all__ = ["build_parser", "main", "parse_arguments"]


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, as the live display swaps it.
        print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)


def _import_subcommand(name: str) -> ModuleType:
    """Imports make many objects and no garbage, so collecting during them would waste a tenth of a plan's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(f"raytuner.cli.{name.replace('-', '_')}")
    finally:
        if was_enabled:
            gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    handler = _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A log may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A script's background job starts with SIGINT ignored, but must still be stoppable. Under nohup, SIGHUP stays so.
    endings = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) is signal.SIG_DFL)
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in endings}
    try:
        arguments = parse_arguments(list(sys.argv[1:] if argv is None else argv))
        return int(_import_subcommand(arguments.subcommand).main(arguments))
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted. Finished trials are kept; the same command resumes.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        is_cwd_gone = isinstance(error, FileNotFoundError) and error.filename is None
        print(f"error: {'the working directory no longer exists' if is_cwd_gone else error}", file=sys.stderr)
        return 1
    finally:
        for number, earlier in handlers.items():
            signal.signal(number, earlier)
        logger.removeHandler(handler)
