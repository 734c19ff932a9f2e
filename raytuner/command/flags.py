"""Reads and edits the flags in a list of words."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

_FLAG = re.compile(r"--|-[A-Za-z]")
OVERRIDE = re.compile(r"[+~]{0,2}(?P<name>[A-Za-z_][\w.@]*)=(?!\d[^/]*\.ckpt$)(?P<value>.*)", re.DOTALL)
"""As Hydra and OmegaConf take them. Lightning's checkpoints have names such as `epoch=3.ckpt`, which are none."""


@lru_cache(maxsize=4096)
def flag_name(word: str) -> str:
    """`--a_b=1` and `--a-b` name the same flag."""
    return word.partition("=")[0].replace("_", "-")


class Flags:
    """Each method finds `--a-b v`, `--a-b=v` and `--a_b v` alike, however often they occur."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(words)

    def has(self, *flags: str) -> bool:
        return bool(self._positions(flags))

    def get(self, *flags: str) -> str | None:
        """The last value given to any of these flags."""
        for index in reversed(self._positions(flags)):
            if "=" in self.words[index]:
                return self.words[index].partition("=")[2]
            if self._is_value(index + 1):
                return self.words[index + 1]
        return None

    def set(self, flag: str, value: object) -> None:
        """Gives a flag that takes one value this value."""
        self._cut([flag], most_values=1)
        self.words += [flag, str(value)]

    def switch(self, flag: str, on: bool) -> None:
        """Adds or removes a flag that takes no value."""
        self._cut([flag], most_values=0)
        self.words += [flag] * on

    def remove(self, *flags: str) -> None:
        """Removes the flags, each with all words up to the next flag or `key=value` override."""
        self._cut(flags, most_values=len(self.words))

    def values(self, flag: str) -> list[str]:
        """Those of a flag that takes several, where it last occurs."""
        for index in self._positions([flag])[-1:]:
            following = takewhile(lambda at: self._belongs_to_flag(at, False), range(index + 1, len(self.words)))
            return self.words[index].split("=", 1)[1:] or [self.words[at] for at in following]
        return []

    def overrides(self) -> dict[str, str]:
        """The words of the form `key=value`, as Hydra takes them."""
        return {match["name"]: match["value"] for match in map(OVERRIDE.fullmatch, self.words) if match}

    def _positions(self, flags: Iterable[str]) -> list[int]:
        names = {flag_name(flag) for flag in flags}
        return [index for index, word in enumerate(self.words) if flag_name(word) in names]

    def _is_value(self, index: int) -> bool:
        return index < len(self.words) and not _FLAG.match(self.words[index])

    def _belongs_to_flag(self, index: int, is_only_value: bool) -> bool:
        return self._is_value(index) and (is_only_value or not OVERRIDE.fullmatch(self.words[index]))

    def _cut(self, flags: Iterable[str], most_values: int) -> None:
        for index in reversed(self._positions(flags)):
            end = index + 1
            last = index if "=" in self.words[index] else index + most_values
            while end <= last and self._belongs_to_flag(end, is_only_value=most_values == 1):
                end += 1
            del self.words[index:end]
