"""What a user has to change in their own command, and in its files, to get that of another layout."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytuner.command.builder import CommandBuilder
from raytuner.command.config_files import flattened
from raytuner.command.flags import OVERRIDE, flag_name
from raytuner.command.launchers import split_command
from raytuner.command.rendered import Command, Purpose
from raytuner.command.scripts import text_of
from raytuner.command.wrappers import split_at_container
from raytuner.core.candidate import Candidate
from raytuner.core.documents import parse_config

_OF_PLACEMENT = (
    "--nproc-per-node",
    "--nnodes",
    "--node-rank",
    "--standalone",
    "--master-",
    "--rdzv-",
    "--main-process-",
)
_OF_PLACEMENT_TOO = ("--num-processes", "--num-machines", "--machine-rank", "--gpu-ids", "--num-gpus", "--hostfile")


def command_changes(
    builder: CommandBuilder, layout: Candidate, current: Candidate | None, folder: Path
) -> dict[str, Any]:
    """`add` and `remove` list flags and variables. `files` has each changed key of a file, with its old and new value.

    An adapter also spells out defaults. What it would write for the `current` layout too is therefore no change.
    """
    new, old = (
        builder.render(each, Purpose.TRAINING) for each in (layout, current or replace(layout, changed_settings=()))
    )
    copies = {f"{folder}/{name}": path for path, name in new.copies.items()}
    wanted, as_today = (_arguments(builder, each.resolve(trial_dir=folder)) for each in (new, old))
    written = _arguments(builder, Command([*builder.settings.words], {}, {}))
    own = {name: as_today.get(name, text) if "{" in text else text for name, text in written.items()}
    # A switch that is a placeholder stands in the user's own command if today's layout has it.
    own = as_today | own if not builder.settings.framework and current else own
    if current is None:
        as_today = own
    files = {
        str(path): changed
        for path, name in new.copies.items()
        if (
            changed := _changed_keys(
                path, old.files.get(old.copies.get(path, "")) if current else None, new.files[name], folder
            )
        )
    }
    # A file that raytuner makes, such as a recipe, has to be named if it differs.
    made = [name for name, text in new.files.items() if name not in new.copies.values() and text != old.files.get(name)]
    names = [name for name in {**as_today, **wanted} if wanted.get(name) != as_today.get(name)]
    names += [
        n for n, text in wanted.items() if text != written.get(n) and any(Path(each).stem in text for each in made)
    ]
    names += [n for n in wanted if made and n.isupper()]
    names = [name for name in dict.fromkeys(names) if not any(copy in wanted.get(name, "") for copy in copies)]
    return {
        "add": [wanted[name] for name in names if name in wanted and wanted[name] != own.get(name)],
        "remove": [own[name] for name in names if name in own and own[name] != wanted.get(name)],
        "files": files,
    }


def _arguments(builder: CommandBuilder, command: Command) -> dict[str, str]:
    """Each flag with its values, each override and each variable that the layout sets, by name."""
    parts, found, name = split_command(command.argv, builder.settings.launchers), dict[str, list[str]](), ""
    for word in (*split_at_container(parts.program)[2], "", *parts.options, "", *parts.script):
        if word.startswith("--") or (word[:1] == "-" and word[1:].isalpha()):
            found[name := flag_name(word)] = [word]
        elif (override := OVERRIDE.fullmatch(word)) and not (
            name and len(found[name]) == 1 and name.startswith("--config")
        ):
            found[override["name"]], name = [word], ""
        elif name and word and "=" not in found[name][0]:
            found[name].append(word)
        else:
            name = ""
    varied = [key for key, text in builder.settings.env.items() if text[:1] + text[-1:] == "{}" and "env." not in text]
    found |= {key: [f"{key}={command.env[key]}"] for key in (*command.framework_env, *varied) if key in command.env}
    return {
        key: shlex.join(words) for key, words in found.items() if not key.startswith(_OF_PLACEMENT + _OF_PLACEMENT_TOO)
    }


def _changed_keys(path: Path, as_today: str | None, text: str, folder: Path) -> dict[str, list[Any]]:
    def keys(text: str | None) -> dict[str, Any]:
        text = Command([], {}, {"": text or "{}"}).resolve(trial_dir=folder).files[""]
        values = flattened(parse_config(text, path)).items()
        # The parsers' own types of numbers and lists remember their style, and cannot all be written as JSON.
        return {key: json.loads(json.dumps(value, default=str)) for key, value in values if not isinstance(value, dict)}

    own, new = keys(text_of(path)), keys(text)
    old = own if as_today is None else keys(as_today)
    changed = (key for key in {**old, **new} if old.get(key) != new.get(key) != own.get(key))
    return {
        key: [own.get(key), new.get(key)]
        for key in changed
        if not str(new.get(key)).startswith(f"{folder}/") or key not in own
    }
