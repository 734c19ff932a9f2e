"""The script that a command runs. A shell script's own flags are hidden from the command."""

import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from raytuner.command.flags import flag_name
from raytuner.command.wrappers import on_host
from raytuner.core.documents import MAX_JSON_BYTES, read_text
from raytuner.core.errors import InputError

SHELLS = {"sh", "bash", "zsh"}
_COMMAND_OPTION = re.compile(r"-[leux]*c")
_FLAG = re.compile(r"""(?<![\w-])(--[\w.-]+)(?:[= ]+(?!--)(["']?)([^\s"'\\)]*))?""")


@dataclass(frozen=True)
class LaunchScript:
    name: str
    text: str | None
    """Without its comments. None if the script is not on this machine."""

    @property
    def flags(self) -> dict[str, str]:
        """Each long flag in the script, as it is spelled there, with the word after it."""
        return {match[1]: match[3] or "" for match in _FLAG.finditer(self.text or "")}

    @property
    def flag_words(self) -> list[str]:
        """The same as they would stand in a command."""
        return [word for pair in self.flags.items() for word in pair if word]

    @property
    def passes_arguments_on(self) -> bool:
        return self.text is None or bool(re.search(r"\$\{?[@*]", self.text))

    @property
    def ranks_per_node(self) -> int | None:
        """What it tells its launcher, if that is a number, or a variable that is only ever set to one."""
        words = re.findall(r"""--nproc[-_]per[-_]node[= ]+["']?([^\s"')]+)""", self.text or "")
        counts = {*map(self.value_of, words)}
        return int(min(counts)) if len(counts) == 1 and min(counts).isdecimal() else None

    def value_of(self, word: str) -> str:
        """With each variable filled in that the script only ever sets to one plain text."""

        def known(match: re.Match[str]) -> str:
            values = {*re.findall(rf"""\b{match[1]}=["']?([^\s"';]*)""", self.text or "")}
            return min(values) if len(values) == 1 and "$" not in min(values) else match[0]

        return re.sub(r"\$\{?(\w+)\}?", known, word)

    def has_after_arguments(self, flag: str) -> bool:
        """Whether the flag follows "$@" in one command, where it wins over the same flag among the arguments."""
        tails = re.findall(r"\$\{?[@*]((?:\\\n|[^\n;|])*)", self.text or "")
        return any(LaunchScript(self.name, tail).has(flag) for tail in tails)

    def has(self, flag: str) -> bool:
        return flag_name(flag) in map(flag_name, self.flags)


def launch_script(words: Sequence[str], cwd: Path) -> LaunchScript | None:
    for index, word in enumerate(words):
        follows_shell = any(Path(earlier).name in SHELLS for earlier in words[:index]) and not word.startswith("-")
        if _COMMAND_OPTION.fullmatch(word) or word.endswith(".py"):
            return None
        is_program = index == 0 or not words[index - 1].startswith("--") or words[index - 1] == "--no-python"
        is_shell_file = word.endswith((".sh", ".bash")) or (
            index == 0 and "/" in word and _has_shell_header(cwd / word)
        )
        if follows_shell or (is_shell_file and is_program):
            text = text_of(on_host(word, words, cwd))
            return LaunchScript(word, text and re.sub(r"(?m)(^|\s)#.*", "", text))
    return None


def shell_line(words: Sequence[str]) -> str | None:
    """The text after `bash -c`."""
    for index in range(2, len(words)):
        if _COMMAND_OPTION.fullmatch(words[index - 1]) and any(Path(word).name in SHELLS for word in words[:index]):
            return words[index]
    return None


def python_source(words: Sequence[str], cwd: Path) -> str:
    """The text of the Python script that the command runs. Empty if it has none on this machine."""
    for before, word in zip(["", *words], words):
        if before == "-m" or word.endswith(".py"):
            return text_of(on_host(f"{word.replace('.', '/')}.py" if before == "-m" else word, words, cwd)) or ""
    return ""


def text_of(path: Path) -> str | None:
    try:
        return read_text(path, MAX_JSON_BYTES) if path.is_file() else None
    except (InputError, OSError):
        return None


def _has_shell_header(path: Path) -> bool:
    return bool(re.match(r"#!.*\b(ba|z)?sh\b", text_of(path) or ""))


def line_end_problem(words: Sequence[str], cwd: Path) -> str | None:
    """A shell takes the CR of a Windows line end for a part of the line, and so does the kernel in a `#!` line."""
    script = launch_script(words, cwd)
    name = script.name if script else words[0] if words and "/" in words[0] else None
    with contextlib.suppress(OSError, ValueError), (cwd / (name or "")).open("rb") as file:
        # After a comment, a CR does no harm.
        if re.search(rb"(?m)\A#!.*\r$|^[^#\n]*\r$" if script else rb"\A#!.*\r\n", file.read(MAX_JSON_BYTES)):
            fix = f"sed -i 's/\\r$//' {shlex.quote(str(name))}"
            return f"{name} has Windows (CRLF) line ends, which break it; convert it with {fix}"
    return None


def variables_after(text: str, env: Mapping[str, str]) -> dict[str, str]:
    """The environment with a script's plain assignments, as far as they can be known without running it."""
    known = dict(env)
    for name, spelled in re.findall(r"""(?<![\w$-])([A-Za-z_]\w*)=("[^"]*"|'[^']*'|[^\s;&|]+)""", text):
        value = Template(re.sub(r"^~", "$HOME", spelled.strip("\"'"))).safe_substitute(known)
        known |= {} if {"$", "`"} & {*value} else {name: value}
    return known
