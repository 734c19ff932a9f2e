"""Find the fastest parallel layout that fits, for any training command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytuner.config.load import load_job
    from raytuner.config.schema import Job
    from raytuner.errors import InputError
    from raytuner.launch.verdict import read_log
    from raytuner.search.search import Search
    from raytuner.space.candidate import Candidate
    from raytuner.tuning.flow import tune_job

__version__ = "0.1.0"
__all__ = ["Candidate", "InputError", "Job", "Search", "load_job", "read_log", "tune_job"]

# Imported on first use, so that `raytuner --help` starts at once.
_HOMES = {
    "Candidate": "space.candidate",
    "InputError": "errors",
    "Job": "config.schema",
    "Search": "search.search",
    "load_job": "config.load",
    "read_log": "launch.verdict",
    "tune_job": "tuning.flow",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytuner' has no attribute {name!r}")
    return getattr(import_module(f"raytuner.{_HOMES[name]}"), name)
