"""Learns the training command inside a launch script, by running the script, isolated, up to that command."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from raytuner.command.config_files import paths_in
from raytuner.command.flags import Flags
from raytuner.command.launchers import LauncherSyntax, has_launcher, programs_of, split_command
from raytuner.command.scripts import launch_script, line_end_problem, shell_line, text_of
from raytuner.command.wrappers import PLACEMENT_VARIABLES, PYTHON, split_wrappers, without_variables
from raytuner.core.documents import MAX_JSON_BYTES, read_text
from raytuner.core.errors import InputError, brief
from raytuner.core.secrets import hide_secrets, secrets_in
from raytuner.frameworks.arguments import Fact
from raytuner.frameworks.launcher import Torchrun, slurm_resources
from raytuner.job.settings import Isolation
from raytuner.logs.trouble import REFUSED_WRITE
from raytuner.logs.verdict import refused_path
from raytuner.node.isolation import NO_FENCE, Confinement, available_fence, scratch_folder
from raytuner.node.processes import ProcessSpec, ProcessTree, is_readable

_LIMIT_S = 120
_LOOK_INTERVAL_S = 0.01
_PREPARES = re.compile(
    r"(?:pip|venv|wandb|huggingface_hub)\b|(?:prep|download|convert|tokeniz|setup|check_)(?!.*train)"
)
"""The names of scripts and modules that are not the training."""
_OF_THE_SHELL = re.compile(r"_|SHLVL|PWD|OLDPWD|RAYTUNER_.*|SLURM_.*|BASH_FUNC_.*|LC_CTYPE")

_SET_BY_SBATCH = {
    "JOB_NAME": ("--job-name", "-J"),
    "JOB_ACCOUNT": ("--account", "-A"),
    "JOB_PARTITION": ("--partition", "-p"),
    "JOB_QOS": ("--qos", "-q"),
    "JOB_RESERVATION": ("--reservation",),
    "CLUSTER_NAME": ("--clusters", "-M"),
    "CPUS_PER_TASK": ("--cpus-per-task", "-c"),
    "CPUS_PER_GPU": ("--cpus-per-gpu",),
    "GPUS": ("--gpus", "-G"),
    "GPUS_PER_TASK": ("--gpus-per-task",),
    "NTASKS_PER_GPU": ("--ntasks-per-gpu",),
    "MEM_PER_NODE": ("--mem",),
    "MEM_PER_CPU": ("--mem-per-cpu",),
    "MEM_PER_GPU": ("--mem-per-gpu",),
}
"""Slurm's variables, without their prefix, that repeat one of sbatch's options."""

RELEASE_SIGNAL = "USR1"
"""Ends a waiting stand-in as if its program had succeeded."""
ELSEWHERE = ("ssh", "pdsh", "docker", "podman", "singularity", "apptainer", "enroot")
"""These would run their command on another machine or in a container."""

_WAIT = f"trap 'exit 0' {RELEASE_SIGNAL}\nwhile :; do sleep 0.05; done\n"
# Scripts ask Python for small things, such as the number of GPUs or a free port.
_PYTHON = 'case "$1" in -c|-V|--version|-|"") exec {python} "$@";; esac\n' + _WAIT
_START_HERE = """exec {python} -c '
import os, sys
from raytuner.command.wrappers import split_wrappers
wrappers, words = split_wrappers(sys.argv[1:], {programs})
with open(os.path.join({folder}, "cluster-options"), "a") as options:
    print(*(wrappers[0].words if wrappers else ()), sep=chr(0), file=options)
words = sys.argv[1 + len(wrappers[0].words) :] if wrappers else ["true"]
os.execvpe(words[0], words, os.environ | {{"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}})
' {name} "$@"
"""
_SCONTROL = 'if [ "$2" = hostnames ] || [ "$2" = hostname ]; then seq "${SLURM_NNODES:-1}" | sed s/.*/localhost/; fi\n'


@dataclass
class LearnedCommand:
    words: list[str]
    env: dict[str, str]
    """The variables that the script set."""
    cwd: Path
    resources: dict[str, Fact] = field(default_factory=dict)
    """What it asks Slurm for."""
    srun_words: list[str] = field(default_factory=list)
    """The options of sbatch, and of the srun that started the training."""
    notes: list[str] = field(default_factory=list)
    passing_files: dict[str, str | None] = field(default_factory=dict)
    """What the script made for this one launch, by the command's spelling. None stands for a folder or a pipe."""
    secret_env: dict[str, str] = field(default_factory=dict, repr=False)
    """The variables that the script set, and that hold a secret."""


def learn_command(words: list[str], launchers: Sequence[LauncherSyntax]) -> LearnedCommand:
    """`words` is the script with its arguments, behind a shell or sbatch or by itself."""
    words, slurm_options = _as_local_command(without_variables(words, ()))
    script = launch_script(words, Path.cwd())
    if (text := shell_line(words) or (script.text if script else None)) is None:
        raise InputError(f"--run-script needs a shell script that is on this machine, but got `{shlex.join(words)}`")
    if problem := line_end_problem(words, Path.cwd()):
        raise InputError(problem)
    _require_fence_or_consent(words)
    scratch = scratch_folder()
    try:
        learned = _run_isolated(words, slurm_options, launchers, has_launcher(text, launchers), scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    learned.resources = slurm_resources(slurm_options)
    if broken := next((text for text in (*learned.words, *learned.env.values()) if "\r" in text), None):
        raise InputError(
            f"the script's value {brief(hide_secrets(broken))} holds a carriage return, so a file that it "
            "reads or sources has Windows (CRLF) line ends; convert that file with dos2unix"
        )
    return learned


def _require_fence_or_consent(words: list[str]) -> None:
    if available_fence():
        return
    problem = f"`{hide_secrets(shlex.join(words))}` cannot be kept off your files while it runs, as {NO_FENCE}"
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{problem}. Run this in a terminal to be asked, or give init the training command itself")
    with contextlib.suppress(EOFError):
        if input(f"{problem}. Run it up to its training command all the same? [y/N] ").strip().lower() in ("y", "yes"):
            return
    raise InputError("the script was not run; give init the training command itself")


def _run_isolated(
    words: list[str], slurm_options: Flags, launchers: Sequence[LauncherSyntax], expects_launcher: bool, scratch: Path
) -> LearnedCommand:
    confinement, script = Confinement(Isolation(), Path.cwd(), {}, scratch), launch_script(words, Path.cwd())
    confinement.use_mirror(scratch / "mirror", [*words, (script and script.text) or ""])
    (folder := scratch / "stand-ins").mkdir()
    _write_stand_ins(folder, programs := {*programs_of(launchers), "uv"})
    env = os.environ | confinement.env | {"PATH": f"{folder}:{os.environ['PATH']}"}
    env |= (
        _slurm_variables(slurm_options, slurm_resources(slurm_options), confinement.cwd) if slurm_options.words else {}
    )
    watcher = _Watcher(folder, launchers, programs, expects_launcher, confinement)
    learned = watcher.run([*map(confinement.in_mirror, words)], env)
    options = folder / "cluster-options"
    if options.exists():
        # The last srun is the one that started the training.
        learned.srun_words = confinement.outside_mirror(options.read_text().splitlines()[-1]).split("\0")
    learned.srun_words[:0] = slurm_options.words
    real = confinement.outside_mirror
    learned.env = {name: real(value) for name, value in _set_by_script(learned, env, str(folder), launchers).items()}
    learned.words, learned.cwd = [*map(real, learned.words)], Path(real(str(learned.cwd)) or "/")
    learned.passing_files = {real(name): text and real(text) for name, text in learned.passing_files.items()}
    return learned


def _as_local_command(words: list[str]) -> tuple[list[str], Flags]:
    """Returns the command without sbatch, and the options that sbatch would have been given."""
    wrappers, rest = split_wrappers(words)
    in_front, options = [word for each in wrappers for word in each.words], []
    if Path(rest[0]).name == "sbatch":
        files = (index for index, word in enumerate(rest) if index and Path(word[:250]).is_file())
        start = next((index for index in files if rest[index - 1] not in ("-o", "-e")), None)
        if start is None:
            raise InputError(f"--run-script found no script on this machine in `{shlex.join(rest)}`")
        options, rest = rest[:start], ["bash", *rest[start:]]
    elif Path(rest[0]).is_file() and (os.sep not in rest[0] or not os.access(rest[0], os.X_OK)):
        rest = ["bash", *rest]
    script = launch_script(rest, Path.cwd())
    text = read_text(Path(script.name), MAX_JSON_BYTES) if script and script.text is not None else ""
    directives = [word for line in re.findall(r"(?m)^#SBATCH\s+([^#\n]*)", text) for word in line.split()]
    # Slurm also takes a short option with its value attached, as in -N2.
    apart = (re.fullmatch(r"(-[A-Za-z])(.+)", word) or (word,) for word in (*directives, *options))
    words = [word.strip("'\"") for each in apart for word in (each.groups() if isinstance(each, re.Match) else each)]
    return [*in_front, *rest], Flags(words)


def _slurm_variables(options: Flags, resources: dict[str, Fact], cwd: Path) -> dict[str, str]:
    nodes = resources["nodes"].value if "nodes" in resources else 1
    variables = dict.fromkeys(("NNODES", "JOB_NUM_NODES"), nodes) | dict.fromkeys(("JOB_ID", "JOBID"), 1)
    variables |= dict.fromkeys(("PROCID", "NODEID", "LOCALID"), 0) | dict.fromkeys(
        ("NODELIST", "JOB_NODELIST"), "localhost"
    )
    tasks, per_node = options.get("--ntasks", "-n") or "", options.get("--ntasks-per-node", "--tasks-per-node") or ""
    per_node = per_node if per_node.isdecimal() else str(max(int(tasks) // nodes, 1) if tasks.isdecimal() else 1)
    variables |= dict.fromkeys(("NTASKS_PER_NODE", "TASKS_PER_NODE"), per_node)
    variables |= dict.fromkeys(("NTASKS", "NPROCS"), tasks or nodes * int(per_node))
    variables |= {"SUBMIT_DIR": cwd, "JOB_NAME": "job", "CPUS_PER_TASK": 1, "JOB_USER": os.environ.get("USER", "user")}
    variables |= {name: value for name, flags in _SET_BY_SBATCH.items() if (value := options.get(*flags))}
    variables["CPUS_ON_NODE"] = int(per_node) * int(
        cpus if (cpus := str(variables["CPUS_PER_TASK"])).isdecimal() else 1
    )
    if first_index := re.match(r"\d+", options.get("--array", "-a") or ""):
        variables |= {"ARRAY_JOB_ID": 1, "ARRAY_TASK_ID": first_index[0]}
    if gpus := resources.get("gpus_per_node"):
        variables |= dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), gpus.value)
        variables["JOB_GPUS"] = ",".join(map(str, range(gpus.value)))
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def _set_by_script(
    learned: LearnedCommand, before: dict[str, str], stand_ins: str, launchers: Sequence[LauncherSyntax]
) -> dict[str, str]:
    changed = {name: value for name, value in learned.env.items() if before.get(name) != value}
    changed = {name: value for name, value in changed.items() if not _OF_THE_SHELL.fullmatch(name)}
    if "PATH" in changed:
        changed["PATH"] = changed["PATH"].replace(f"{stand_ins}:", "")
    learned.secret_env = {name: value for name, value in changed.items() if secrets_in((), {name: value})}
    for name in learned.secret_env:
        del changed[name]
        learned.notes.append(f"{name} is a secret, so it is not in the job file; export it before you run the job")
    # These count the GPUs for some launchers, so they stay where a pasted command would have them.
    counting = {name: changed[name] for name in ("CUDA_VISIBLE_DEVICES", "NNODES", "NPROC_PER_NODE") if name in changed}
    launcher = split_command(learned.words, launchers).launcher
    if counting and launcher and not isinstance(launcher, Torchrun):
        learned.words = ["env", *(f"{name}={value}" for name, value in counting.items()), *learned.words]
    return {name: value for name, value in changed.items() if name not in (*PLACEMENT_VARIABLES, *counting)}


class _Watcher:
    """Looks at the script's processes. That also finds a launcher that it calls by a path, past the stand-ins."""

    def __init__(
        self,
        stand_ins: Path,
        launchers: Sequence[LauncherSyntax],
        programs: set[str],
        expects_launcher: bool,
        confinement: Confinement,
    ) -> None:
        self._launchers, self._programs = launchers, programs
        self._stand_ins, self._expects_launcher = stand_ins, expects_launcher
        self._skipped: dict[int, str] = {}
        self._confinement = confinement

    def run(self, words: list[str], env: dict[str, str]) -> LearnedCommand:
        tree = ProcessTree([ProcessSpec(words, env, str(self._confinement.cwd))], fence=self._confinement.fence)
        deadline, output, (output_fd,) = time.monotonic() + _LIMIT_S, b"", tree.output_fds
        try:
            while not tree.guardian_gone and time.monotonic() < deadline:
                if is_readable(tree.events_fd, _LOOK_INTERVAL_S):
                    tree.read_events()
                if is_readable(output_fd, 0):
                    output = (output + os.read(output_fd, 1 << 16))[-4000:]
                # A script may put its training in the background, and end.
                if not (processes := tree.processes()) and tree.exit_codes:
                    break
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        if learned := self._look_at(process):
                            learned.notes += [f"the script's `{line}` was not run" for line in self._skipped.values()]
                            learned.notes += self._refusals(
                                output + (os.read(output_fd, 1 << 16) if is_readable(output_fd, 0) else b"")
                            )
                            return learned
        finally:
            tree.kill()
            os.close(output_fd)
        ending = f"ended with code {tree.exit_codes[0]}" if tree.exit_codes else f"ran for {_LIMIT_S} s"
        last_lines = hide_secrets("\n".join(output.decode(errors="replace").strip().splitlines()[-5:]))
        problem = (
            f"`{shlex.join(words)}` {ending} without starting a training"
            + f". Its last lines:\n{last_lines}" * bool(last_lines)
        )
        if self._refusals(output):
            problem += "\nThe script may write only below its working directory here, and those writes are not kept."
        raise InputError(self._confinement.outside_mirror(problem))

    def _refusals(self, output: bytes) -> list[str]:
        lines = self._confinement.outside_mirror(output.decode(errors="replace")).splitlines()
        paths = dict.fromkeys(refused_path(line) for line in lines if REFUSED_WRITE.search(line))
        return [
            f"the script was not allowed to change {path}; see to that yourself if the training needs it"
            for path in paths
            if path
        ]

    def _look_at(self, process: psutil.Process) -> LearnedCommand | None:
        words = process.cmdline()
        is_stand_in = len(words) > 1 and Path(words[1]).parent == self._stand_ins
        if is_stand_in:
            words = [Path(words[1]).name, *words[2:]]
        elif len(words) > 1 and PYTHON.fullmatch(Path(words[0]).name) and Path(words[1]).name in self._programs:
            words = words[1:]
        name = Path(words[0]).name if words else ""
        if process.pid in self._skipped or not (
            name in (*self._programs, *ELSEWHERE, "sbatch") or PYTHON.fullmatch(name)
        ):
            return None
        if PYTHON.fullmatch(name) and words[1:2] in ([], ["-c"], ["-V"], ["--version"], ["-"]):
            return None
        if self._is_training(name, words):
            learned = LearnedCommand(words, process.environ(), Path(process.cwd()))
            self._note_new_files(learned)
            return learned
        if name in (*ELSEWHERE, "sbatch") and (name == "sbatch" or has_launcher(shlex.join(words), self._launchers)):
            raise InputError(f"the script starts its training through {name}; give init the command that {name} runs")
        # A stand-in that has not got as far as its first `sleep` would die of the signal.
        if is_stand_in and process.children():
            self._skipped[process.pid] = hide_secrets(shlex.join(words[:4]))
            process.send_signal(signal.Signals[f"SIG{RELEASE_SIGNAL}"])
        return None

    def _note_new_files(self, learned: LearnedCommand) -> None:
        """They are read now, as the script may remove them when it ends. One of them may name another."""
        texts = [*learned.words, *(value for name, value in learned.env.items() if os.environ.get(name) != value)]
        for text in texts:
            for name in {*paths_in(text)} - learned.passing_files.keys():
                with contextlib.suppress(OSError, ValueError):
                    if name.startswith("/dev/fd/"):
                        learned.passing_files[name] = None
                    elif self._is_new(path := learned.cwd / name):
                        learned.passing_files[name] = content = text_of(path)
                        texts += [content] if content else []

    def _is_new(self, path: Path) -> bool:
        """Whether it is there only for this run of the script: in its temporary folder, or made in its mirror."""
        path, confinement = path.resolve(strict=True), self._confinement
        made = [confinement.cwd / name for name in confinement.mirror.changes()] if confinement.mirror else []
        temp = Path(confinement.env["TMPDIR"])
        return path != temp and any(map(path.is_relative_to, [temp, *made]))

    def _is_training(self, name: str, words: list[str]) -> bool:
        parts = split_command(words, self._launchers)
        prepares = any(_PREPARES.match(Path(word).name) for word in parts.script[: 2 + ("-m" in parts.script[:2])])
        if prepares or name in ("ssh", "pdsh", "sbatch"):
            return False
        runs_python = any(word == "-m" or word.endswith(".py") for word in parts.script[:3])
        return bool(parts.launcher) or (runs_python and not self._expects_launcher)


def _write_stand_ins(folder: Path, programs: set[str]) -> None:
    """A launcher's stand-in only waits, so that its arguments and variables can be read from outside."""
    python = shlex.quote(sys.executable)
    scripts = dict.fromkeys((*programs, *ELSEWHERE, "sbatch"), _WAIT)
    scripts |= dict.fromkeys(("python", "python3"), _PYTHON.format(python=python))
    for name in ("srun", "mpirun", "mpiexec"):
        scripts[name] = _START_HERE.format(
            python=python, name=name, folder=f'"{folder}"', programs=json.dumps([*programs])
        )
    # The fence refuses these outside the mirror, which must not end a script that has `set -e`.
    helpers = {name: shutil.which(name) for name in ("mkdir", "rm", "touch", "cp", "ln", "mv", "tee")}
    scripts |= {name: f'{shlex.quote(path)} "$@" || true\n' for name, path in helpers.items() if path}
    scripts |= {"scontrol": _SCONTROL, "scancel": "", "squeue": ""}
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}")
        (folder / name).chmod(0o700)
