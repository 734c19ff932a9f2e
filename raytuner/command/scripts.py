"""The launch script that a command runs, if it is a shell script. Its own flags are hidden from the command."""

import re
from dataclasses import dataclass
from pathlib import Path

from raytuner.command.flags import flag_name
from raytuner.job.documents import MAX_JSON_BYTES
from raytuner.job.text import read_text

SHELLS = {"sh", "bash", "zsh"}
_FLAG = re.compile(r"""(?<![\w-])(--[\w.-]+)(?:[= ]+(["']?)([^\s"'\\)]*))?""")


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
    def passes_arguments_on(self) -> bool:
        return self.text is None or bool(re.search(r"\$\{?[@*]", self.text))

    def has(self, flag: str) -> bool:
        return flag_name(flag) in map(flag_name, self.flags)


def launch_script(words: list[str] | tuple[str, ...], cwd: Path) -> LaunchScript | None:
    for index, word in enumerate(words):
        follows_shell = any(Path(earlier).name in SHELLS for earlier in words[:index]) and not word.startswith("-")
        if word in ("-c", "-lc", "-ec") or word.endswith(".py"):
            return None
        is_program = index == 0 or not words[index - 1].startswith("--") or words[index - 1] == "--no-python"
        if follows_shell or (word.endswith((".sh", ".bash")) and is_program):
            path = cwd / word
            is_readable = path.is_file() and path.stat().st_size <= MAX_JSON_BYTES
            return LaunchScript(
                word, re.sub(r"(?m)(^|\s)#.*", "", read_text(path, MAX_JSON_BYTES)) if is_readable else None
            )
    return None
