"""Find the fastest parallel layout that fits, for any training command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytuner.api import Search, load_job, read_log
    from raytuner.core.candidate import Candidate
    from raytuner.core.errors import InputError
    from raytuner.job.schema import Job
    from raytuner.session.flow import tune_job

__version__ = "0.1.0"
__all__ = ["Candidate", "InputError", "Job", "Search", "load_job", "read_log", "tune_job"]

# Imported on first use, so that `raytuner --help` starts at once.
_HOMES = {
    "Candidate": "core.candidate",
    "InputError": "core.errors",
    "Job": "job.schema",
    "Search": "api",
    "load_job": "api",
    "read_log": "api",
    "tune_job": "session.flow",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytuner' has no attribute {name!r}")
    return getattr(import_module(f"raytuner.{_HOMES[name]}"), name)
