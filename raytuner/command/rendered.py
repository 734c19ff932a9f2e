"""One layout's command, ready to be sent to its nodes.

Some values, such as the rendezvous port, are known only on the node. Until then each stands in the command as its
name between two NUL characters. No text of the user's can hold a NUL, so none is ever mistaken for such a marker.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

LATE_NAMES = ("trial_dir", "master_addr", "master_port", "node_rank")


class Purpose(Enum):
    """What a command is rendered for."""

    TRIAL = auto()
    REHEARSAL = auto()
    """A trial whose launcher starts only one of its ranks."""
    TRAINING = auto()
    """The real training. Its log is kept whole, and no line in it ends the run."""


def late(name: str) -> str:
    """The marker for one of LATE_NAMES."""
    return f"\0{name}\0"


def unescape_late(text: str) -> str:
    """Restores the markers for the trial's folder, whose NULs a JSON or YAML writer has escaped."""
    return re.sub(r"\\(?:u000|x0)?0trial_dir\\(?:u000|x0)?0", late("trial_dir"), text)


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    files: dict[str, str]
    """Text by path within the trial's folder."""
    framework_env: tuple[str, ...] = ()
    """The variables that the framework set. Unlike the user's, they hold no secret."""
    copies: dict[Path, str] = field(default_factory=dict)
    """Which of `files` stands for which file of the user's."""
    steps: int = 0
    """How many steps the trial is asked to run. 0 for the real training."""
    purpose: Purpose = Purpose.TRIAL
    trial_env: dict[str, str] = field(default_factory=dict)
    """Variables that hold in a trial, whatever the job or its launch script says."""
    unset_env: tuple[str, ...] = ()
    injected: dict[str, Any] = field(default_factory=dict)
    """The `module` of raytuner/injected that is to run in the trainer's Python, with its settings."""

    @property
    def variable_values(self) -> dict[str, str]:
        """For `resolve`: what each `{env.NAME}` stands for. Left out, the secret stays out of what is shown."""
        return {f"env.{name}": value for name, value in self.env.items()}

    @property
    def is_final(self) -> bool:
        return self.purpose is Purpose.TRAINING

    def resolve(self, **values: object) -> "Command":
        """Replaces the markers by values. Those not given go back to `{name}`, for display."""

        def fill(text: str, spell: Callable[[object], str] = str) -> str:
            return re.sub("\0([\\w.]+)\0", lambda match: spell(values.get(match[1], f"{{{match[1]}}}")), text)

        return replace(
            self,
            argv=[fill(word) for word in self.argv],
            env={name: fill(value) for name, value in self.env.items()},
            trial_env={name: fill(value) for name, value in self.trial_env.items()},
            # In a file, a value stands between double quotes.
            files={name: fill(text, lambda value: json.dumps(str(value))[1:-1]) for name, text in self.files.items()},
        )
