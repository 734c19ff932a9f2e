"""Keeps trials from uploading to a hub, and from joining a real run of an experiment tracker. No fence does that."""

import re
from dataclasses import replace

from raytuner.command.builder import CommandEditor
from raytuner.command.rendered import Command, late
from raytuner.command.scripts import launch_script, shell_line
from raytuner.command.sources import CommandSettings
from raytuner.command.wrappers import without_variables
from raytuner.core.candidate import Candidate

_OFFLINE = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_OFFLINE_DIRECTORY": f"{late('trial_dir')}/comet",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": f"{late('trial_dir')}/mlruns",
}
_OF_A_REAL_RUN = (
    *("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID", "WANDB_LOG_MODEL", "SWANLAB_RUN_ID", "SWANLAB_RESUME"),
    *("NEPTUNE_CUSTOM_RUN_ID", "COMET_EXPERIMENT_KEY", "CLEARML_TASK_ID", "TRACKIO_SPACE_ID"),
    *("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "HF_MLFLOW_LOG_ARTIFACTS"),
)
_PUSHES = r"(?:[\w.-]*[._-])?(?<!no[_-])(?:push[_-]to[_-](?:hub|hf)|upload[_-](?:to[_-]hub|model))"
_JOINS_A_RUN = r"(?:[\w.-]*[._-])?(?:wandb|swanlab|mlflow|comet|neptune)[._-](?:(?:run[_-]|resume[_-])?id|resume)"
_TRUTH = r"(?i:true|false|yes|no|1|0)"
_PUSH_IN_A_LINE = re.compile(rf"(?<!\S)--{_PUSHES}(?:[= ]+{_TRUTH})?(?![^\s;&|])")


class UploadGuard(CommandEditor):
    def __init__(self, settings: CommandSettings) -> None:
        super().__init__()
        script = launch_script(settings.words, settings.working_directory)
        # The Trainer's adapter can switch a script's flag off, but there is no telling how another parser takes it.
        pushes = [flag for flag, value in script.flags.items() if _is_on(flag, value)] if script else []
        if script and pushes and not settings.framework:
            self.warnings = [f"{script.name} has {pushes[0]}, so trials may upload; take it out while you search"]

    def edit(self, command: Command, candidate: Candidate) -> Command:
        if command.is_final:
            return command
        words, line = without_variables(command.argv, [*_OFFLINE, *_OF_A_REAL_RUN]), shell_line(command.argv)
        argv = [_PUSH_IN_A_LINE.sub("", word) if word == line else word for word in _without_uploads(words)]
        return replace(command, argv=argv, trial_env=command.trial_env | _OFFLINE, unset_env=_OF_A_REAL_RUN)


def _is_on(flag: str, value: str) -> bool:
    return bool(re.fullmatch(f"--{_PUSHES}", flag)) and value.lower() not in ("false", "no", "0")


def _without_uploads(words: list[str]) -> list[str]:
    kept, is_value = [], False
    for word, following in zip(words, [*words[1:], "--"]):
        name, equals, _ = word.partition("=")
        if is_value:
            is_value = False
        elif equals and re.fullmatch(rf"(?:--|\+*){_PUSHES}", name):
            kept.append(f"{name}=false")
        elif re.fullmatch(f"--{_PUSHES}", word):
            # A config file may switch it on too, so a flag that takes a value is not merely left out.
            is_value = bool(re.fullmatch(_TRUTH, following))
            kept += [word, "0" if following.isdecimal() else "false"] * is_value
        elif re.fullmatch(rf"(?:--|\+*){_JOINS_A_RUN}", name) and (equals or name.startswith("--")):
            is_value = not equals and not following.startswith("-")
        else:
            kept.append(word)
    return kept
