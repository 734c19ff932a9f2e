"""Finds what starts the ranks of a command: a launcher such as torchrun, a trainer's own program, or a script."""

import re
from dataclasses import dataclass
from pathlib import Path

from raytuner.command.flags import flag_name
from raytuner.command.scripts import launch_script, python_source, shell_line
from raytuner.command.wrappers import split_wrappers
from raytuner.job.settings import CommandSettings

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
    "paddle.distributed.launch": "paddle",
}
_SUBCOMMANDS = {("accelerate", "launch"): "accelerate", ("tune", "run"): "torchrun"}
_TRAINERS_PROGRAMS = {
    "trl": ("trl", "sft|dpo|grpo|kto|reward|rloo"),
    "swift": ("swift", "sft|pt|rlhf"),
    "megatron": ("swift", "sft|pt|rlhf"),
    "llamafactory-cli": ("llamafactory", "train"),
    "llamafactory.cli": ("llamafactory", "train"),
    "lmf": ("llamafactory", "train"),
    "axolotl": ("axolotl", "train"),
}
"""The trainers that start their own ranks: by program, the launcher's name and the subcommands that train."""
# Any other option takes a value, and the first word that is neither is the script.
_SWITCHES = {
    *("--no-python", "--standalone", "--run-path", "--use-env", "--virtual-local-rank", "-q", "--quiet"),
    *("--no-local-rank", "--no-ssh", "--no-ssh-check", "--force-multi", "--save-pid", "--bind-cores-to-rank"),
    *("--cpu", "--multi-gpu", "--tpu", "--use-deepspeed", "--use-fsdp", "--use-megatron-lm", "--debug"),
    *("--use-parallelism-config", "--same-network", "--enable-cpu-affinity", "--downcast-bf16"),
    *("--dynamo-use-fullgraph", "--dynamo-use-dynamic", "--dynamo-use-regional-compilation"),
    *("--fp8-use-autocast-during-eval", "-m", "--module"),
}
_COMMAND_START = r"""(?:^|[;&|("']|\b(?:exec|nohup|time|run|then|else|do)\s)\s*(?:\w+=\S*\s+)*(?:\S*/)?"""
_LAUNCHER_IN_SHELL = re.compile(
    r"(?<![\w-])(?:torchrun|torch\.distributed\.(?:run|launch)|accelerate[\s\\]+launch|tune\s+run)(?![\w.-])"
    rf"""|{_COMMAND_START}deepspeed(?:\s+[-$"\\]|\s+\S+\.py)|"""
    + "|".join(rf"(?<![\w-]){re.escape(name)}\s+(?:{verbs})\b" for name, (_, verbs) in _TRAINERS_PROGRAMS.items()),
    re.MULTILINE,
)
_CLUSTER_LAUNCHER_IN_SHELL = re.compile(rf"{_COMMAND_START}(srun|sbatch|mpirun|mpiexec)\s", re.MULTILINE)


@dataclass(frozen=True)
class Parts:
    kind: str | None
    program: list[str]
    """The wrappers, and the launcher if there is one."""
    options: list[str]
    script: list[str]
    """The script and its arguments. A trainer's own program counts as the script."""


def split_command(words: list[str]) -> Parts:
    first = len(words) - len(split_wrappers(words)[1])
    for index in range(first, len(words)):
        word, before, after = (
            words[index],
            words[index - 1] if index > first else "",
            "".join(words[index + 1 : index + 2]),
        )
        name = Path(word).name
        kind, verbs = _TRAINERS_PROGRAMS.get(name, ("", ""))
        if kind and re.fullmatch(verbs, after):
            return Parts(kind, words[:index], [], words[index:])
        if kind := _launcher_kind(name, before, after) or "":
            start = end = index + 1 + ((name, after) in _SUBCOMMANDS)
            while end < len(words) and words[end].startswith("-"):
                end += 1 if "=" in words[end] or flag_name(words[end]) in _SWITCHES else 2
            return Parts(kind, words[:start], words[start:end], words[end:])
        if before == "-m" or word.endswith((".py", ".sh")):
            break
    return Parts(None, words[:first], [], words[first:])


def _launcher_kind(name: str, before: str, after: str) -> str | None:
    if before == "-m":
        return _MODULES.get(name)
    if name in ("torchrun", "deepspeed"):
        is_a_flags_value = before.startswith("-") and "=" not in before
        return None if is_a_flags_value or not after else name
    return _SUBCOMMANDS.get((name, after))


def other_subcommand(words: list[str]) -> str | None:
    """Such as `swift export`, for a trainer's program that is told to do something else than training."""
    parts = split_command(words)
    name, verb = Path(parts.script[0]).name if parts.script else "", "".join(parts.script[1:2])
    is_known = re.fullmatch(r"export|merge.lora|chat|webchat|web-?ui|api|infer\w*|deploy|eval\w*|vllm-serve|env", verb)
    return f"{name} {verb}" if name in _TRAINERS_PROGRAMS and is_known else None


def has_launcher(shell_text: str) -> bool:
    return bool(_LAUNCHER_IN_SHELL.search(_without_messages(shell_text)))


def cluster_launcher_in(shell_text: str) -> str | None:
    """srun or its like, which would start processes outside the trial's GPUs."""
    match = _CLUSTER_LAUNCHER_IN_SHELL.search(_without_messages(shell_text))
    return match[1] if match else None


def _without_messages(shell_text: str) -> str:
    return re.sub(r"(?m)^\s*(?:echo|printf|pip3? install)\b[^;&|\n]*", "", shell_text)


def starts_own_ranks(settings: CommandSettings) -> bool:
    """Whether the command is to be started once per node, instead of once per GPU."""
    return settings.launcher == "per_node" if settings.launcher else rank_starter(settings) is not None


def rank_starter(settings: CommandSettings) -> str | None:
    """The name of what starts the command's ranks, if anything does."""
    words, cwd = [*settings.words], settings.working_directory
    if kind := split_command(words).kind:
        # Paddle's launcher does not count, as a framework takes it out of a trial's command.
        return None if kind == "paddle" else kind
    if script := launch_script(words, cwd):
        return script.name if has_launcher(script.text or "") else None
    if line := shell_line(words):
        return "the shell's line" if has_launcher(line) else None
    source = python_source(words, cwd)
    # A script that reads its rank from the environment spawns only when it is started without a launcher.
    spawns = re.search(r"\b(?:mp|multiprocessing)\.spawn\(", source) and not re.search(
        r"""(?:environ\.get\(|getenv\(|int\(os\.environ\[)\s*["'](?:LOCAL_)?RANK|RANK["'] (?:not )?in os\.environ""",
        source,
    )
    return "the script" if spawns else None
