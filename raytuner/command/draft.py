"""A command while it is being edited for one layout, with the files that go with it."""

import json
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from raytuner.command.config_files import yaml_text
from raytuner.command.flags import Flags
from raytuner.command.launchers import split_command
from raytuner.command.rendered import Command, late
from raytuner.command.sources import Sources
from raytuner.command.wrappers import without_variables
from raytuner.core.documents import is_yaml, parse_json, parse_yaml
from raytuner.core.errors import InputError


class Draft(Flags):
    """Its flag methods edit the script's arguments, and never those of a launcher in front of it."""

    def __init__(self, words: Sequence[str], sources: Sources) -> None:
        parts = split_command(list(words))
        super().__init__(parts.script)
        self.launcher_name = parts.kind
        """torchrun, accelerate, deepspeed, paddle, a trainer that starts its own ranks, or None."""
        self.launcher = Flags(parts.options)
        self.env: dict[str, str] = {}
        """Variables to set over the job's. They are shown with the best command."""
        self.trial_dir = late("trial_dir")
        """Stands for the trial's folder, in words, variables and files."""
        self._program = parts.program
        self._sources = sources
        self._files: dict[str, Any] = {}
        self._copies: dict[Path, str] = {}

    def read(self, path: str) -> MutableMapping[str, Any]:
        """The keys of a JSON or YAML file that the command names. Changes to those of a user's file go nowhere."""
        if (own := self._own_name(path)) is not None:
            return self._files[own]
        if (file := self._sources.read(path)) is None:
            return {}
        origin = str(file.path)
        document = parse_yaml(file.text, origin, True) if is_yaml(file.path) else parse_json(file.text, origin)
        if not isinstance(document, MutableMapping):
            raise InputError(f"{origin}: expected keys and values, got a {type(document).__name__}")
        return document

    def edit(self, path: str) -> tuple[str, MutableMapping[str, Any]]:
        """The path of the trial's own copy of a file, and its keys to change. Arguments now name the copy."""
        document = self.read(path)
        if self._own_name(path) is not None:
            return path, document
        copy = self.write(Path(path).name, document)
        if file := self._sources.read(path):
            self._copies[file.path] = copy.removeprefix(f"{self.trial_dir}/")
        self.words = [
            word.removesuffix(path) + copy if path in (word, word.partition("=")[2]) else word for word in self.words
        ]
        return copy, document

    def write(self, name: str, content: str | MutableMapping[str, Any]) -> str:
        """Adds a file to the trial's folder, and returns its path. Keys are written as JSON or YAML."""
        name = name if name not in self._files else f"{len(self._files)}-{name}"
        self._files[name] = content
        return f"{self.trial_dir}/{name}"

    def write_module(self, name: str, source: str) -> None:
        """Adds a Python module that the trainer can import."""
        self.write(f"{name}.py", source)
        self.env["PYTHONPATH"] = ":".join(filter(None, [self.trial_dir, self._sources.python_path]))

    def _own_name(self, path: str) -> str | None:
        name = path.removeprefix(f"{self.trial_dir}/")
        return name if name != path and name in self._files else None


# These are functions, as a method would become part of what adapters may rely on.
def sources_of(draft: Draft) -> Sources:
    return draft._sources  # noqa: SLF001


def read_if_possible(draft: Draft, path: str) -> Mapping[str, Any]:
    """For a file that may be none of our business, so that nothing about it is an error."""
    sources = sources_of(draft)
    try:
        keys = {} if path in sources.passed_over else draft.read(path)
    except (InputError, OSError):
        keys = {}
    if not keys:
        sources.passed_over.add(path)
        sources.files.pop(path, None)
    return keys


def rendered(draft: Draft, keep_launcher: bool) -> Command:
    program, contents, copies = draft._program, draft._files, draft._copies  # noqa: SLF001
    if draft.launcher_name == "paddle" and not keep_launcher:
        words = [*program[:-2], *draft.words]
    else:
        words = [*program, *draft.launcher.words, *draft.words]
    files = {name: _as_text(name, content) for name, content in contents.items()}
    # A variable in front of the command would win over the one that was set for this layout.
    return Command(without_variables(words, [*draft.env]), draft.env, files, tuple(draft.env), copies)


def _as_text(name: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    return yaml_text(content) if is_yaml(Path(name)) else json.dumps(content, indent=2) + "\n"
