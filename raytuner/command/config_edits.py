"""The job's `config_edits`: keys of the trainer's own files that get a layout's values, in a trial's copy."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from raytuner.command.builder import CommandEditor
from raytuner.command.config_files import ConfigFile, paths_in
from raytuner.command.placeholders import filled_value
from raytuner.command.rendered import Command, late
from raytuner.command.sources import CommandSettings
from raytuner.command.wrappers import on_host
from raytuner.core.candidate import Candidate


class ConfigEditor(CommandEditor):
    def __init__(self, settings: CommandSettings) -> None:
        super().__init__()
        self._settings, self._cwd = settings, settings.working_directory
        self._edits: dict[ConfigFile, dict[str, Any]] = {}
        for spelling, keys in settings.config_edits.items():
            choices = (on_host(spelling, settings.words, self._cwd), *settings.file.path_choices(spelling))
            if (path := next((each for each in choices if each.is_file()), None)) is None:
                self.missing_files.append(f"the file {spelling!r} in config_edits does not exist in {self._cwd}")
                continue
            file = ConfigFile.read(path.resolve()).named_in(settings.texts, self._cwd)
            if settings.container:
                file = _named_in_container(file, settings)
            # This raises now for a key that cannot be set, and not in the middle of a search.
            file.edited((key, 0) for key in keys)
            self._edits.setdefault(file, {}).update(keys)
            if settings.words and not file.spellings:
                self.obstacles.append(
                    f"config_edits: the command does not name {spelling}, so the trainer cannot see a trial's copy of "
                    "it; pass the file as an argument or in a variable"
                )
        self.files = [*self._edits]

    def edit(self, command: Command, candidate: Candidate) -> Command:
        for file, keys in self._edits.items():
            values = ((key, filled_value(self._settings, candidate, value)) for key, value in keys.items())
            command = with_edited_copy(command, file, values, self._settings)
        return command


def _named_in_container(file: ConfigFile, settings: CommandSettings) -> ConfigFile:
    names = {name for text in settings.texts for name in paths_in(text) if name.endswith(file.path.suffix)}
    own = {name for name in names if on_host(name, settings.words, settings.working_directory).resolve() == file.path}
    return ConfigFile(file.path, file.text, file.spellings | own)


def with_edited_copy(
    command: Command, file: ConfigFile, values: Iterable[tuple[str, Any]], settings: CommandSettings
) -> Command:
    """If the command has a copy of the file already, that is edited further."""
    is_taken, cwd = file.path.name in command.files, settings.working_directory
    name = command.copies.get(file.path) or f"{len(command.copies)}/" * is_taken + file.path.name
    text, copy = ConfigFile(file.path, command.files.get(name, file.text)).edited(values), f"{late('trial_dir')}/{name}"
    return replace(
        command,
        argv=[file.repoint(word, cwd, copy) for word in command.argv],
        env={variable: file.repoint(value, cwd, copy) for variable, value in command.env.items()},
        files=command.files | {name: text},
        copies=command.copies | {file.path: name},
    )
