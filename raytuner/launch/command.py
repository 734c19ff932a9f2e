"""Renders the command, environment and files of one layout."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import job_label, path_choices, working_directory
from raytuner.errors import InputError, did_you_mean
from raytuner.frameworks.adaptation import Adaptation, Adapted
from raytuner.frameworks.registry import job_framework
from raytuner.launch.config_files import ConfigFile
from raytuner.launch.edits import Append, SetKey, late, unescape_late
from raytuner.launch.run_cmd import RunCmd, is_file_entry
from raytuner.space.candidate import Candidate

LATE_NAMES = ("trial_dir", "master_addr", "master_port", "node_rank")
"""Known only on the node."""
_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")
_LAUNCHERS = {"torchrun", "deepspeed", "accelerate"}
_LAUNCHER_MODULES = {"torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"}


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    files: dict[str, str]
    """Text by path within the trial's folder."""
    framework_env: tuple[str, ...] = ()
    """The variables that the framework set. Unlike the user's, they hold no secret."""

    def resolve(self, **values: object) -> "Command":
        """Fills in late values. Those not given go back to `{name}`, for display."""

        def fill(text: str, spell: Callable[[object], str] = str) -> str:
            return re.sub("\0(\\w+)\0", lambda match: spell(values.get(match[1], f"{{{match[1]}}}")), text)

        return Command(
            [fill(word) for word in self.argv],
            {name: fill(value) for name, value in self.env.items()},
            # In a file, a value stands between double quotes.
            {name: fill(text, lambda value: json.dumps(str(value))[1:-1]) for name, text in self.files.items()},
            self.framework_env,
        )


def layout_values(candidate: Candidate) -> dict[str, Any]:
    """What placeholders and run_cmd entries can name."""
    c = candidate
    return c.as_dict() | {
        "use_recompute": bool(c.use_recompute),
        "cp_degree": c.cp_degree or 1,
        "ep_degree": c.ep_degree or 1,
        "sequence_parallel": c.mp_degree > 1 if c.sequence_parallel is None else c.sequence_parallel,
        "global_batch_size": c.global_batch_size,
        "local_batch_size": c.global_batch_size // (c.dp_degree * c.sharding_degree),
        "gradient_accumulation_steps": c.gradient_accumulation_steps,
        "nodes": c.nodes,
        "gpus_per_node": c.num_gpus // c.nodes,
    }


def starts_own_ranks(job: Job) -> bool:
    if job.launcher:
        return job.launcher == "per_node"
    words = job.command or ("",)
    return Path(words[0]).name in _LAUNCHERS or not _LAUNCHER_MODULES.isdisjoint(words[:4])


class CommandBuilder:
    """With `for_launch`, a missing file is an error. Otherwise it is only noted, so that a plan can be shown."""

    def __init__(self, job: Job, for_launch: bool = False) -> None:
        self.job = job
        self._for_launch = for_launch
        self.cwd = working_directory(job)
        self.run_cmd = RunCmd(job)
        self.warnings = [
            f"{job_label(job)}: the key {key!r} under run_cmd is unknown and ignored{hint}"
            for key, hint in self.run_cmd.unknown_keys.items()
        ]
        self._texts = (*(job.command or ()), *job.env.values())
        self._files: dict[str, ConfigFile] = {}
        self._unmentioned: set[str] = set()
        keys = self.run_cmd.file_keys()
        for spelling in dict.fromkeys(file for file, _ in keys):
            self._load(spelling)
            if spelling in self._files:
                self._files[spelling].edited((key, None) for file, key in keys if file == spelling)
        self._known = {
            *layout_values(Candidate()),
            *job.custom_search_dim,
            *job.refined_recompute,
            *LATE_NAMES,
        }
        self._placeholders = {name for text in self._texts for name in _PLACEHOLDER.findall(text)}
        for name in sorted(self._placeholders - self._known):
            if hint := did_you_mean(name, self._known, cutoff=0.7):
                self.warnings.append(f"{{{name}}} is not a placeholder and stays as it is{hint}")
        self.framework = job_framework(job)
        self._adaptation = None
        self.framework_files: list[ConfigFile] = []
        """The user's files that the framework reads."""
        if self.framework and job.command:
            self._adaptation = Adaptation(job, self.framework, starts_own_ranks(job))
            self._try_framework(self._adaptation)

    @property
    def files(self) -> list[ConfigFile]:
        return list({file.path: file for file in self._files.values()}.values())

    def passed_names(self) -> set[str]:
        """The values that reach the trainer."""
        names = self._placeholders & self._known - set(LATE_NAMES)
        if self.framework:
            names |= {*self.framework.axes, "global_batch_size", "gradient_accumulation_steps"}
        for name, entry in self.run_cmd.entries.items():
            if not (is_file_entry(entry) and entry[0] in self._unmentioned):
                names.update(self.job.refined_recompute if name == "refined_recompute" else [name])
        return names

    def render(self, candidate: Candidate, is_final: bool = False) -> Command:
        values = layout_values(candidate)
        texts = {name: _as_text(value) for name, value in values.items()} | {n: late(n) for n in LATE_NAMES}

        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: texts.get(match[1], match[0]), text)

        words = [fill(word) for word in self.job.command or ()]
        adapted = self._adaptation.adapt(words, candidate, is_final) if self._adaptation else Adapted(words)
        argv = adapted.argv
        env = {name: fill(value) for name, value in self.job.env.items()} | adapted.env
        if candidate.role in ("replica", "twin") or (self.job.search_algo.name == "customize" and not is_final):
            # Makes Paddle skip the optimizer update, which a replica would otherwise do unsharded.
            env["FLAGS_shard_bypass_dygraph_optimizer"] = str(int(candidate.role == "replica"))
        edits = self.run_cmd.edits(candidate, values, is_final)
        argv += [word for edit in edits if isinstance(edit, Append) for word in edit.words]
        settings = [edit for edit in edits if isinstance(edit, SetKey) and edit.file in self._files]
        files: dict[str, str] = {}
        for index, file in enumerate(self.files):
            own_settings = [(e.key, e.value) for e in settings if self._files[e.file].path == file.path]
            if name := adapted.copies.get(file.path):
                # run_cmd has the last word, in a file as on the command line.
                files[name] = ConfigFile(file.path, adapted.files[name]).edited(own_settings)
            else:
                is_taken = file.path.name in files or file.path.name in adapted.files
                name = f"{index}/{file.path.name}" if is_taken else file.path.name
                files[name] = file.edited(own_settings)
            copy_path = f"{late('trial_dir')}/{name}"
            argv = [file.repoint(word, self.cwd, copy_path) for word in argv]
            env = {variable: file.repoint(value, self.cwd, copy_path) for variable, value in env.items()}
        files |= {name: text for name, text in adapted.files.items() if name not in files}
        return Command(argv, env, {name: unescape_late(text) for name, text in files.items()}, tuple(adapted.env))

    def _try_framework(self, adaptation: Adaptation) -> None:
        """Renders once, so that a bad command or file shows now and not in the middle of a search."""
        self.warnings += adaptation.warnings()
        self.render(Candidate())
        self.framework_files = [file for file in adaptation.sources.files.values() if file]
        for spelling in [spelling for spelling, file in adaptation.sources.files.items() if file is None]:
            self._note_missing(spelling, f"in the command does not exist in {self.cwd}")

    def _load(self, spelling: str) -> None:
        choices = [*path_choices(self.job, spelling), self.cwd / spelling]
        paths = dict.fromkeys(path.resolve() for path in choices if path.is_file())
        files = [ConfigFile.read(path) for path in paths]
        if not files:
            tried = " and ".join(dict.fromkeys(map(str, choices)))
            self._note_missing(spelling, f"in run_cmd does not exist; tried {tried}")
            return
        mentioned = [file for file in files if self._mentions(self._texts, file)]
        self._files[spelling] = (mentioned or files)[0]
        if self.job.command and not mentioned:
            self._unmentioned.add(spelling)
            self.warnings.append(
                f"the command does not name {spelling}, so the trainer cannot see a trial's copy of it; "
                "pass the file as an argument"
            )

    def _note_missing(self, spelling: str, detail: str) -> None:
        message = f"{job_label(self.job)}: the file {spelling!r} {detail}"
        if self._for_launch:
            raise InputError(message)
        self.warnings.append(message)

    def _mentions(self, texts: Iterable[str], file: ConfigFile) -> bool:
        return any(file.repoint(text, self.cwd, "\0") != text for text in texts)


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)
