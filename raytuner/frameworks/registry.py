"""From the name in a job, or from a command, to an adapter."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from raytuner.command.sources import Sources, runnable
from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.documents import read_text
from raytuner.core.errors import InputError, did_you_mean, logger
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation, command_settings
from raytuner.frameworks.launcher import Launcher, Torchrun
from raytuner.frameworks.other_launchers import OTHER_LAUNCHERS
from raytuner.job.schema import Job
from raytuner.job.settings import JobFile

_CLASSES = {
    "megatron": "Megatron",
    "torchtitan": "TorchTitan",
    "paddlenlp": "PaddleNLP",
    "axolotl": "Axolotl",
    "lightning": "Lightning",
    "huggingface": "HuggingFace",
    "deepspeed": "DeepSpeed",
}
"""By folder. On equal evidence the earlier one is recognised, as it may be built on a later one."""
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


def known_launchers(*frameworks: Framework | None) -> tuple[Launcher, ...]:
    """Those of the built-in adapters count in any job. Of two for one command, the later is used."""
    owners = [*map(find_framework, BUILT_IN), *filter(None, frameworks)]
    return (Torchrun(), *OTHER_LAUNCHERS, *(launcher for owner in owners for launcher in owner.launchers))


def recognized_framework(job: Job, own_file: str | None = None) -> Fact | None:
    """The name of the adapter with the best evidence: of those in the user's file, or else of all that are here."""
    adapters = _adapters_in(own_file) if own_file else _installed_adapters() | {n: find_framework(n) for n in BUILT_IN}
    sources = Sources(runnable(command_settings(job, known_launchers(*adapters.values()))).settings)
    if (parts := sources.settings.parts).launcher and parts.launcher.is_trainer:
        owners = (name for name, adapter in adapters.items() if parts.launcher in adapter.launchers)
        return next((Fact(name, f"the program {Path(parts.script[0]).name}") for name in owners), None)
    if parts.launcher in OTHER_LAUNCHERS and not own_file:
        # It is another trainer's, whatever arguments that shares with one that we know.
        return None
    found = {
        name: evidence
        for name, adapter in adapters.items()
        if (evidence := adapter.recognize_command(Invocation(job, sources.settings.words, sources)))
    }
    best = max(found, key=lambda name: found[name].value, default=None)
    return Fact(best, found[best].origin) if best else None


def _adapters_in(file: str) -> dict[str, Framework]:
    path = Path(file).expanduser().resolve()
    try:
        module = _run_file(path, read_text(path, _MAX_SOURCE_BYTES))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"framework: {file!r} cannot be loaded: {type(error).__name__}: {error}") from None
    own = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    adapters = [each for each in own if issubclass(each, Framework) and each.configure is not Framework.configure]
    # A later class may refine an earlier one.
    return {f"{file}:{each.__name__}": each() for each in reversed(adapters)}


def _installed_adapters() -> dict[str, Framework]:
    """One that only inherits its way to recognise a command would take all the commands of a built-in adapter."""
    from importlib.metadata import entry_points

    built_in, adapters = [type(find_framework(name)) for name in BUILT_IN], {}
    for name in sorted(entry_points(group=_ENTRY_POINT_GROUP).names):
        try:
            adapter = find_framework(name)
        except InputError as error:
            logger.warning("%s", error)
            continue
        if all(type(adapter).recognize_command is not each.recognize_command for each in built_in):
            adapters[name] = adapter
    return adapters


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


def named_adapters(name: str | None) -> list[Framework]:
    """Those that `init --framework` leaves to choose from."""
    if name is None or name == "none":
        return [*_installed_adapters().values()]
    return [*_adapters_in(name).values()] if name.endswith(".py") else [find_framework(name)]
