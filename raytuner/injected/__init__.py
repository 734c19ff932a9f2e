"""Modules that run in the trainer's Python. They import nothing of raytuner, which only copies their text."""

from pathlib import Path

_IMPORTED_MODULES = ("step_watcher", "observer", "rehearsal", "rehearsal_peers", "rehearsal_meters")


def source_of(module: str) -> str:
    return Path(__file__).with_name(f"{module}.py").read_text(encoding="utf-8")


def install(folder: Path) -> None:
    """With this new folder first on its PYTHONPATH, a Python does what the variable RAYTUNER_INJECTED says."""
    folder.mkdir()
    for name, module in {"sitecustomize": "start", **{f"raytuner_{each}": each for each in _IMPORTED_MODULES}}.items():
        (folder / f"{name}.py").write_text(source_of(module), encoding="utf-8")
