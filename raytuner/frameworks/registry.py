"""From the name in a job to an adapter."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.documents import read_text
from raytuner.core.errors import InputError, did_you_mean
from raytuner.frameworks.base import Framework
from raytuner.job.schema import Job
from raytuner.job.settings import JobFile

_CLASSES = {
    "megatron": "Megatron",
    "deepspeed": "DeepSpeed",
    "huggingface": "HuggingFace",
    "torchtitan": "TorchTitan",
    "paddlenlp": "PaddleNLP",
    "lightning": "Lightning",
}
BUILT_IN = tuple(_CLASSES)
_ENTRY_POINT_GROUP = "raytuner.frameworks"
_MAX_SOURCE_BYTES = 1024 * 1024


def find_framework(name: str, job: Job | None = None) -> Framework:
    """`name` is a built-in one, `file.py:Class`, `module:Class`, or an entry point in `raytuner.frameworks`.

    With `job`, a file is also looked for beside the job file. Raises InputError if there is no such framework.
    """
    if name.lower() in _CLASSES:
        return getattr(import_module(f"raytuner.frameworks.{name.lower()}"), _CLASSES[name.lower()])()
    try:
        found = _find_class(name, job)
        if not (isinstance(found, type) and issubclass(found, Framework)):
            raise InputError(f"framework: {name!r} is not a subclass of raytuner.frameworks.Framework")
        framework = found()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"framework: {name!r} cannot be loaded: {type(error).__name__}: {error}") from None
    if found.configure is Framework.configure:
        raise InputError(f"framework: {name!r} needs a method configure(self, call, layout)")
    for axis in framework.axes:
        if axis not in (known := AXIS_BY_NAME):
            raise InputError(f"framework: {name!r} lists {axis!r}, which is not an axis{did_you_mean(axis, known)}")
    return framework


def job_framework(job: Job) -> Framework | None:
    return find_framework(job.framework, job) if job.framework else None


def source_file(name: str, job: Job | None) -> Path | None:
    """The file in a name of the form `file.py:Class`."""
    file = name.rpartition(":")[0]
    if not file.endswith(".py"):
        return None
    return (JobFile(job.source).find("framework", file) if job else Path(file).expanduser()).resolve()


def _find_class(name: str, job: Job | None) -> Any:
    if name.endswith(".py"):
        raise InputError(f"framework: name the class too, as in {name}:MyFramework")
    home, colon, class_name = name.rpartition(":")
    if not colon:
        return _installed(name)
    path = source_file(name, job)
    module = _run_file(path, read_text(path, _MAX_SOURCE_BYTES)) if path else import_module(home)
    if not hasattr(module, class_name):
        raise InputError(f"framework: {home} has no class {class_name!r}{did_you_mean(class_name, vars(module))}")
    return getattr(module, class_name)


def _installed(name: str) -> Any:
    from importlib.metadata import entry_points

    installed = entry_points(group=_ENTRY_POINT_GROUP)
    if name in installed.names:
        return installed[name].load()
    known = [*BUILT_IN, *sorted(installed.names)]
    raise InputError(
        f"framework: {name!r} is unknown{did_you_mean(name.lower(), known, cutoff=0.5)}; "
        f"choose {', '.join(known)}, or your own as file.py:Class"
    )


@cache
def _run_file(path: Path, source: str) -> ModuleType:
    module = ModuleType(f"_raytuner_framework_{path.stem}")
    module.__file__ = str(path)
    # The module is in sys.modules only while it runs. Ray then sends its classes by value, so nodes need no copy.
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        del sys.modules[module.__name__]
    return module
