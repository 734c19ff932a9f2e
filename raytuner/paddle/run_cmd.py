"""Paddle's `run_cmd`: how each axis reaches the trainer as a flag or as a key in a file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from raytuner.command.builder import CommandEditor
from raytuner.command.config_edits import with_edited_copy
from raytuner.command.config_files import ConfigFile
from raytuner.command.placeholders import layout_values
from raytuner.command.rendered import Command
from raytuner.command.sources import CommandSettings
from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError, brief, did_you_mean
from raytuner.core.values import parse_custom_value
from raytuner.job.schema import Job

_ENTRY_ORDER = (
    *("dp_degree", "mp_degree", "pp_degree", "vpp_degree", "cp_degree", "ep_degree", "micro_batch_size"),
    *("sharding_degree", "sharding_stage", "use_recompute", "recompute_granularity", "local_batch_size"),
    *("gradient_accumulation_steps", "global_batch_size", "sequence_parallel", "refined_recompute"),
)
"""The order in which Paddle appends its flags."""
_STAGES = ("search_stage", "run_best_stage")
_OVERLAP_KINDS = ("sharding_mp", "sharding_pp", "sharding_mp_pp", "no_overlap")


@dataclass(frozen=True)
class Append:
    words: tuple[str, ...]


@dataclass(frozen=True)
class SetKey:
    """Sets a dotted key in the trial's copy of a JSON or YAML file."""

    file: str
    key: str
    value: Any


Edit = Append | SetKey


def is_file_entry(entry: list[Any]) -> bool:
    return not entry[0].startswith("-")


class RunCmd:
    """Checks every entry when it is made, so that a bad one cannot surface in the middle of a search."""

    def __init__(self, command: CommandSettings, job: Job) -> None:
        self._file = command.file
        order = dict.fromkeys((*_ENTRY_ORDER, *AXIS_BY_NAME, *command.custom_axes))
        known = (*order, *_STAGES, "generate_launch_cfg")
        given = {(key if key in known else key.strip().lower()): entry for key, entry in job.run_cmd.items()}
        self.unknown_keys = {key: did_you_mean(key, known) for key in given if key not in known}
        self.entries = {
            name: self._checked(f"run_cmd.{name}", given[name], file_lengths=range(2, 4))
            for name in order
            if given.get(name) is not None and (name != "refined_recompute" or command.refined_ops)
        }
        refined = self.entries.get("refined_recompute")
        if refined and (len(refined) != 2 or not is_file_entry(refined)):
            raise self._error("run_cmd.refined_recompute", 'takes only the form ["file.json", "a.key"]')
        self._stages = {stage: self._checked_stage(stage, given.get(stage) or {}) for stage in _STAGES}
        self._has_twins = job.search_algo.name == "dp_estimation"
        self._overlap = {
            kind: self._checked_overlap(kind, entry) for kind, entry in job.search_algo.sharding_overlap.items()
        }

    def file_keys(self) -> list[tuple[str, str]]:
        """Every (file, key) that some layout sets."""
        entries = [*self.entries.values(), *(entry for stage in self._stages.values() for entry in stage)]
        keys = [(entry[0], entry[1]) for entry in entries if is_file_entry(entry)]
        for entry in filter(is_file_entry, self._overlap.values()):
            keys += [(entry[0], key) for key in entry[1 : len(entry) - 1 - (len(entry) + 1) % 2 : 2]]
        return keys

    def edits(self, candidate: Candidate, values: Mapping[str, Any], is_final: bool) -> list[Edit]:
        values = {
            **values,
            "use_recompute": candidate.use_recompute,
            "refined_recompute": dict(candidate.refined),
            "sequence_parallel": int(values["sequence_parallel"]),
        }
        edits = [_axis_edit(entry, values[name]) for name, entry in self.entries.items()]
        for entry in self._stages["run_best_stage" if is_final else "search_stage"]:
            edits += _constant_edits(entry)
        return edits + self.overlap_edits(candidate)

    def overlap_edits(self, candidate: Candidate) -> list[Edit]:
        if not self._overlap:
            return []
        kind = _overlap_kind(candidate)
        if not self._has_twins:
            return _constant_edits(self._overlap[kind]) if kind in self._overlap else []
        # Pure sharding has no entry of its own, and without a pipeline it overlaps as sharding_mp does.
        entry = self._overlap.get("sharding_mp" if kind == "no_overlap" else kind)
        if entry is None or candidate.sharding_overlap is None:
            return []
        if is_file_entry(entry) and len(entry) == 4:
            return [SetKey(entry[0], entry[1], entry[2 if candidate.sharding_overlap else 3])]
        return _constant_edits(entry) if candidate.sharding_overlap else []

    def _checked(self, key: str, entry: Any, file_lengths: Any) -> list[Any]:
        if not isinstance(entry, list) or not entry or not isinstance(entry[0], str):
            raise self._error(key, f'expected a list such as ["--flag", ""], got {brief(entry)}')
        try:
            parse_custom_value(entry)
        except ValueError as error:
            raise self._error(key, str(error)) from None
        if entry[0] == "-o" and len(entry) < 2:
            raise self._error(key, 'the -o form needs a key, as in ["-o", "Model.size"]')
        if is_file_entry(entry):
            if not entry[0].lower().endswith((".json", ".yaml", ".yml")):
                raise self._error(key, f"{entry[0]!r} is not a --flag, -o, or a .json or .yaml file")
            if len(entry) not in file_lengths or not isinstance(entry[1], str):
                raise self._error(key, f"a file needs a key, and in a stage a value too; got {brief(entry)}")
        return entry

    def _checked_stage(self, stage: str, block: Any) -> list[list[Any]]:
        if not isinstance(block, dict):
            raise self._error(f"run_cmd.{stage}", 'expected labels, as in {"steps": ["--max_steps", "30"]}')
        return [self._checked(f"run_cmd.{stage}.{label}", entry, (3,)) for label, entry in block.items()]

    def _checked_overlap(self, kind: str, entry: Any) -> list[Any]:
        key = f"search_algo.sharding_overlap.{kind}"
        if kind not in _OVERLAP_KINDS:
            raise self._error(key, f"expected one of {', '.join(_OVERLAP_KINDS)}")
        return self._checked(key, entry, {*range(3, 200, 2), 4 if self._has_twins else 3})

    def _error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self._file}: {key}: {problem}")


def _overlap_kind(c: Candidate) -> str:
    partners = "_mp" * (c.mp_degree > 1) + "_pp" * (c.pp_degree > 1)
    return "sharding" + partners if c.sharding_degree > 1 and partners else "no_overlap"


def _axis_edit(entry: list[Any], value: Any) -> Edit:
    if entry[0] == "-o":
        return Append(("-o", f"{entry[1]}={value}"))
    if is_file_entry(entry):
        return SetKey(entry[0], entry[1], f"{entry[2]}{value}" if entry[2:] and entry[2] else value)
    return Append((entry[0], f"{entry[1] or '' if entry[1:] else ''}{value}"))


def _constant_edits(entry: list[Any]) -> list[Edit]:
    if is_file_entry(entry):
        return [SetKey(entry[0], str(key), value) for key, value in zip(entry[1::2], entry[2::2])]
    return [Append(tuple(str(word) for word in entry))]


class RunCmdEditor(CommandEditor):
    def __init__(self, command: CommandSettings, job: Job) -> None:
        super().__init__()
        self._command, self._cwd, self._mode = command, command.working_directory, job.search_algo.name
        self._run_cmd = RunCmd(command, job)
        self.leaves_copies = bool(job.run_cmd.get("generate_launch_cfg", True))
        self.warnings = [
            f"{command.file}: the key {key!r} under run_cmd is unknown and ignored{hint}"
            for key, hint in self._run_cmd.unknown_keys.items()
        ]
        self._files_by_spelling: dict[str, ConfigFile] = {}
        keys = self._run_cmd.file_keys()
        unseen_files = [spelling for spelling in dict.fromkeys(file for file, _ in keys) if self._load(spelling)]
        for spelling, file in self._files_by_spelling.items():
            # This raises now for a key that cannot be set, and not in the middle of a search.
            file.edited((key, None) for named, key in keys if named == spelling)
        self.files = [*{file.path: file for file in self._files_by_spelling.values()}.values()]
        for name, entry in self._run_cmd.entries.items():
            if not (is_file_entry(entry) and entry[0] in unseen_files):
                self.passed_names.update(command.refined_ops if name == "refined_recompute" else [name])

    def edit(self, command: Command, candidate: Candidate) -> Command:
        edits = self._run_cmd.edits(candidate, layout_values(candidate), command.is_final)
        argv = command.argv + [word for edit in edits if isinstance(edit, Append) for word in edit.words]
        env = dict(command.env)
        if candidate.role in ("replica", "twin") or (self._mode == "customize" and not command.is_final):
            # Makes Paddle skip the optimizer update, which a replica would otherwise do unsharded.
            env["FLAGS_shard_bypass_dygraph_optimizer"] = str(int(candidate.role == "replica"))
        known, command = self._files_by_spelling, replace(command, argv=argv, env=env)
        settings = [edit for edit in edits if isinstance(edit, SetKey) and edit.file in known]
        for file in self.files:
            values = ((edit.key, edit.value) for edit in settings if known[edit.file].path == file.path)
            command = with_edited_copy(command, file, values, self._command)
        return command

    def variant(self, candidate: Candidate) -> str:
        return repr(self._run_cmd.overlap_edits(candidate))

    def _load(self, spelling: str) -> bool:
        """Returns whether the file exists, but the trainer will not see its copy."""
        choices = [*self._command.file.path_choices(spelling), self._cwd / spelling]
        files = [
            ConfigFile.read(path).named_in(self._command.texts, self._cwd)
            for path in dict.fromkeys(path.resolve() for path in choices if path.is_file())
        ]
        if not files:
            tried = " and ".join(dict.fromkeys(map(str, choices)))
            self.missing_files.append(f"the file {spelling!r} in run_cmd does not exist; tried {tried}")
            return False
        texts = self._command.texts
        mentioned = [file for file in files if any(file.repoint(text, self._cwd, "\0") != text for text in texts)]
        self._files_by_spelling[spelling] = (mentioned or files)[0]
        if mentioned or not self._command.words:
            return False
        self.warnings.append(
            f"the command does not name {spelling}, so the trainer cannot see a trial's copy of it; "
            "pass the file as an argument"
        )
        return True
