"""Where the paths in a job file lead."""

import os
from dataclasses import dataclass
from pathlib import Path

from raytuner.core.errors import InputError


@dataclass(frozen=True)
class JobFile:
    """The file that a job came from. As text, it is what messages about the job begin with."""

    path: Path | None = None

    def __str__(self) -> str:
        return str(self.path or "job")

    def path_choices(self, name: str) -> list[Path]:
        """A path is tried beside the job file, and then in the working directory."""
        path = Path(name).expanduser() if name.startswith("~/") else Path(name)
        folders = [self.path.absolute().parent] if self.path else []
        return [folder / path for folder in (*folders, Path.cwd())]

    def find(self, key: str, name: str) -> Path:
        """The existing file or folder that the job's `key` names."""
        choices = self.path_choices(name)
        if found := next(filter(os.path.exists, choices), None):
            return found
        tried = " and ".join(dict.fromkeys(str(path) for path in choices))
        raise InputError(f"{self}: {key}: {name!r} does not exist; tried {tried}")

    def output_path(self, name: str) -> Path:
        """A file that may not exist yet is taken from where it is found, or else put in the working directory."""
        choices = self.path_choices(name)
        return next(filter(os.path.exists, choices), choices[-1])
