"""Everything that a command tells its trainer, by name, whichever way it is told."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from raytuner.command.config_files import flattened
from raytuner.command.flags import OVERRIDE, Flags, flag_name
from raytuner.command.scripts import LaunchScript
from raytuner.core.values import parse_bool, parse_whole

CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_FILE_FLAG = re.compile(
    r"-c|-opt|--(?:\w+\.)?(?:(?:train(?:ing)?|args)-)?(?:config|cfg|yaml|file|recipe|hparams)(?:-(?:file|path))?"
)
_OF_SOMETHING_ELSE = re.compile(
    r"(?:^|[._])(?:eval\w*|val|valid\w*|test|predict|generat\w+|teacher|ref|reward|deepspeed|fsdp)[._]"
)
_NOT_OF_THE_TRAINING = re.compile(
    r"(?:^|[._])(?:eval\w*|val|valid\w*|test|predict|generat\w+|infer\w*|sampl(?:e|ing)|teacher|ref|reward|critic|rollout|vllm|"
    r"log_prob|lighteval|preprocess\w*|vae)[._]"
)


class Fact(NamedTuple):
    """Something that was learned of a command."""

    value: Any
    origin: str
    """Where it was found, for the user."""
    is_guess: bool = False

    def whole(self) -> "Fact | None":
        """The same fact as a whole number. None if it is none above 0, such as `auto`, `-1` or a placeholder."""
        try:
            return self._replace(value=parse_whole(self.value))
        except ValueError:
            return None


class Arguments:
    """Flags, `key=value` overrides, a launch script's flags and the keys of config files, under names with `_`."""

    def __init__(self, words: list[str], script: LaunchScript | None, read: Callable[[str], Mapping[str, Any]]) -> None:
        entries = [
            *(_in_words(script.flag_words, f" in {script.name}") if script else ()),
            *_in_files(words, read),
            *_in_words(words, ""),
            # The Trainer's example scripts take a new model's sizes as `n_layer=2,n_embd=128`.
            *_in_words((Flags(words).get("--config_overrides") or "").split(","), " in --config_overrides"),
        ]
        # What comes later wins.
        self._facts = {key.replace("-", "_"): fact for key, fact in entries if fact.value not in (None, "null")}

    def get(self, *names: str) -> Fact | None:
        """The first of these names that is given, at the top or inside a section."""
        for name in names:
            in_sections = (key for key in self._facts if key.endswith(f".{name}"))
            keys = [name] if name in self._facts else [key for key in in_sections if not _OF_SOMETHING_ELSE.search(key)]
            if keys:
                return self._facts[keys[-1]]
        return None

    def has(self, *names: str) -> bool:
        return self.get(*names) is not None

    def number(self, *names: str) -> Fact | None:
        return next(filter(None, (fact and fact.whole() for fact in map(self.get, names))), None)

    def whole(self, name: str, default: int) -> int:
        return fact.value if (fact := self.number(name)) else default

    def switch(self, *names: str) -> Fact | None:
        try:
            return fact._replace(value=parse_bool(fact.value)) if (fact := self.get(*names)) else None
        except ValueError:
            return None

    def switched_on(self, *names: str) -> Fact | None:
        return next((fact for fact in map(self.switch, names) if fact and fact.value), None)

    def word(self, *names: str) -> str:
        return str(fact.value).lower() if (fact := self.get(*names)) else ""


def _in_words(words: list[str], where: str) -> Iterator[tuple[str, Fact]]:
    for word, following in zip(words, [*words[1:], "--"]):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            is_bare = not equals and (following.startswith("--") or bool(OVERRIDE.fullmatch(following)))
            yield flag[2:], Fact(True if is_bare else value if equals else following, flag + where)
            if is_bare and flag.startswith(("--no_", "--no-")):
                yield flag[5:], Fact(False, flag + where)
        elif match := OVERRIDE.fullmatch(word):
            yield match["name"], Fact(match["value"], f"{match['name']}={where}")


def is_of_something_else(name: str) -> bool:
    """Whether a dotted name belongs to evaluation, generation or a second model, and not to the training itself."""
    return bool(_NOT_OF_THE_TRAINING.search(name))


def config_files_in(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each file of settings that the command names, with the section that its keys belong to."""
    for before, word in zip(["", *words], words):
        flag, path = word.split("=", 1) if word.startswith("--") and "=" in word else (before, word)
        section = flag.removeprefix("--") if flag in ("--trainer", "--data", "--model") else ""
        is_settings_file = section or _FILE_FLAG.fullmatch(flag_name(flag)) or not flag.startswith("-")
        if is_settings_file and path.endswith(CONFIG_SUFFIXES) and not OVERRIDE.fullmatch(path):
            yield path, section


def _in_files(words: list[str], read: Callable[[str], Mapping[str, Any]]) -> Iterator[tuple[str, Fact]]:
    for path, section in config_files_in(words):
        for key, value in flattened(read(path), section).items():
            if not isinstance(value, Mapping):
                yield key, Fact(value, f"{key} in {path}")
