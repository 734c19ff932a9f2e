"""Applies the entries of `run_cmd` to a command, and to copies of the files that they name."""

from dataclasses import replace

from raytuner.command.builder import CommandEditor
from raytuner.command.config_files import ConfigFile
from raytuner.command.placeholders import layout_values
from raytuner.command.rendered import Command, late
from raytuner.core.candidate import Candidate
from raytuner.job.settings import CommandSettings
from raytuner.paddle.mode_settings import PaddleSettings
from raytuner.paddle.run_cmd import Append, RunCmd, SetKey, is_file_entry


class RunCmdEditor(CommandEditor):
    def __init__(self, command: CommandSettings, paddle: PaddleSettings) -> None:
        super().__init__()
        self._command, self._cwd, self._mode = command, command.working_directory, paddle.mode
        self._run_cmd = RunCmd(command, paddle)
        self.leaves_copies = bool(paddle.run_cmd.get("generate_launch_cfg", True))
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

    def edit(self, command: Command, candidate: Candidate, is_final: bool) -> Command:
        edits = self._run_cmd.edits(candidate, layout_values(candidate), is_final)
        argv = command.argv + [word for edit in edits if isinstance(edit, Append) for word in edit.words]
        env, files, copies = dict(command.env), dict(command.files), dict(command.copies)
        if candidate.role in ("replica", "twin") or (self._mode == "customize" and not is_final):
            # Makes Paddle skip the optimizer update, which a replica would otherwise do unsharded.
            env["FLAGS_shard_bypass_dygraph_optimizer"] = str(int(candidate.role == "replica"))
        known = self._files_by_spelling
        settings = [edit for edit in edits if isinstance(edit, SetKey) and edit.file in known]
        for index, file in enumerate(self.files):
            name = copies.setdefault(file.path, f"{index}/" * (file.path.name in files) + file.path.name)
            # If a framework has edited the file already, run_cmd edits that copy, and so has the last word.
            start = ConfigFile(file.path, files.get(name, file.text))
            files[name] = start.edited((e.key, e.value) for e in settings if known[e.file].path == file.path)
            copy_path = f"{late('trial_dir')}/{name}"
            argv = [file.repoint(word, self._cwd, copy_path) for word in argv]
            env = {variable: file.repoint(value, self._cwd, copy_path) for variable, value in env.items()}
        return replace(command, argv=argv, env=env, files=files, copies=copies)

    def variant(self, candidate: Candidate) -> str:
        return repr(self._run_cmd.overlap_edits(candidate))

    def _load(self, spelling: str) -> bool:
        """Returns whether the file exists, but the trainer will not see its copy."""
        choices = [*self._command.file.path_choices(spelling), self._cwd / spelling]
        files = [ConfigFile.read(path) for path in dict.fromkeys(path.resolve() for path in choices if path.is_file())]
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
