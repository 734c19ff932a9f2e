"""The arguments of a Trainer in Hugging Face's style: flags, or one JSON or YAML file after the script."""

from collections.abc import MutableMapping
from typing import Any

from raytuner.command.config_files import quoted_where_needed
from raytuner.frameworks.invocation import Invocation

_TRUE = ("true", "t", "yes", "y", "1")


class TrainerArguments:
    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._keys: MutableMapping[str, Any] | None = None
        for before, word in zip(call.words, call.words[1:]):
            if word.endswith((".json", ".yaml", ".yml")) and not before.startswith("-") and not word.startswith("-"):
                self._keys = call.edit(word)[1]
            if word.startswith("--") or self._keys is not None:
                break

    def get(self, name: str) -> Any:
        """True for a flag without a value; None for an argument that is absent."""
        if self._call.has(f"--{name}"):
            value = self._call.get(f"--{name}")
            return True if value is None else value
        return (self._keys or {}).get(name)

    def is_on(self, name: str) -> bool:
        return str(self.get(name)).lower() in _TRUE

    def set(self, **values: Any) -> None:
        self.remove(*values)
        for name, value in values.items():
            if self._keys is None:
                self._call.set(f"--{name}", str(value).lower() if isinstance(value, bool) else value)
            else:
                self._keys[name] = quoted_where_needed(value)

    def switch_on(self, name: str) -> None:
        """For an argument whose flag takes no `true`."""
        self.remove(name)
        if self._keys is None:
            self._call.switch(f"--{name}", True)
        else:
            self._keys[name] = True

    def remove(self, *names: str) -> None:
        self._call.remove(*(f"--{name}" for name in names))
        if self._keys is not None:
            for name in names:
                self._keys.pop(name, None)
