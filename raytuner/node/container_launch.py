"""Starts a trial's processes inside the command's container, with their variables and folders, and ends them again."""

import os
import re
import shlex
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path

from raytuner.command.containers import Container, Mount, Option
from raytuner.command.wrappers import split_at_container
from raytuner.node.gpus import installed_uuids
from raytuner.node.isolation import Confinement

_DEVICE_LIST = "NVIDIA_VISIBLE_DEVICES"
# Slurm may kill all of ours at once, and a daemon's container would train on. So it ends itself when the pipe has no
# writer left. Opening that for writing first keeps the open for reading from blocking.
_WHILE_THE_OWNER_LIVES = """\
"$@" &
trainer=$!
(exec 8<>{pipe} 9<{pipe} 8>&-; read -r _ <&9; kill -KILL $trainer) >/dev/null 2>&1 &
trap 'kill $trainer; wait $trainer; exit' TERM INT
wait $trainer
"""


class ContainerLaunch:
    """A short script inside the container sets the variables, so no secret stands in a command line."""

    def __init__(self, argv: list[str], cwd: Path, scratch: Path, is_final: bool, logical_gpus: bool) -> None:
        self._in_front, container, self._inside = split_at_container(argv)
        assert container
        self._cwd, self._scratch, self._is_final = cwd, scratch, is_final
        self._names: list[str] = []
        self._own_variables: dict[str, str] = {}
        self._container, self._start, self._lifeline = container, 'exec "$@"\n', None
        if container.has_engine:
            self._container = self._for_an_engine(container, logical_gpus)
            os.mkfifo(pipe := scratch / f"lifeline-{uuid.uuid4().hex[:6]}")
            self._lifeline = os.fdopen(os.open(pipe, os.O_RDWR), "wb")
            self._start = _WHILE_THE_OWNER_LIVES.format(pipe=shlex.quote(str(pipe)))

    def close(self) -> None:
        if self._lifeline:
            self._lifeline.close()

    def mount(self, trial_dir: Path, confinement: Confinement | None) -> None:
        """Our folders get the paths that they have on the host, so that arguments and files stay valid."""
        own = [Mount(str(path), str(path)) for path in (self._scratch, trial_dir)]
        given = [self._absolute(mount) for mount in self._container.mounts]
        container = self._container.with_other_mounts_read_only() if confinement else self._container
        mounts, flags = _isolated(given, confinement) if confinement else given, container.directory_flags
        start = container.values(*flags)[-1:] or [str(self._cwd)] * (not container.has_engine)
        if confinement and confinement.mirror_root and start and Path(start[0]).is_relative_to(confinement.original):
            # A command that starts at the host's own path starts in the mirror instead, as it does without a container.
            original, root = str(confinement.original), str(confinement.mirror_root)
            mounts = [Mount(original, original).read_only, *mounts, Mount(root, root)]
            container = container.without(*flags).with_options((flags[0], root + start[0]))
        self._container = container.with_mounts([*mounts, *own])

    def argv(self, variables: Mapping[str, str], unset: Collection[str], python_path: str) -> list[str]:
        """For one process. `python_path` goes in front of the container's own."""
        exported = {name: value for name, value in (self._own_variables | {**variables}).items() if name.isidentifier()}
        lines = [f"export {name}={shlex.quote(value)}" for name, value in exported.items()]
        lines += [f"unset {name}" for name in unset]
        lines += [f'export PYTHONPATH={shlex.quote(python_path)}"${{PYTHONPATH:+:$PYTHONPATH}}"'] * bool(python_path)
        self._names.append(name := f"raytuner-{uuid.uuid4().hex[:12]}")
        (script := self._scratch / f"{name}.sh").write_text("\n".join([*lines, self._start]), errors="surrogateescape")
        container = self._container.with_options(("--name", name)) if self._container.has_engine else self._container
        return [*self._in_front, *container.words, "sh", str(script), *self._inside]

    @property
    def ending(self) -> list[str]:
        """The command that ends the containers. That of the real training is kept, as it may hold checkpoints."""
        verb = ["kill"] if self._is_final else ["rm", "--force", "--volumes"]
        return [*self._in_front, *self._container.program, *verb, *self._names] * self._container.has_engine

    def _for_an_engine(self, given: Container, logical_gpus: bool) -> Container:
        container = given.for_one_short_run().with_options(("--stop-timeout", "0"))
        if self._is_final and ("--rm", None) not in given.options:
            container = container.without("--rm")
        options = [
            _with_all_gpus(flag, value)
            for flag, value in container.options
            if not (logical_gpus and (flag == "--gpus" or (flag == "--device" and "/gpu=" in (value or ""))))
        ]
        container = Container(container.program, container.verb, tuple(dict.fromkeys(options)), container.image)
        is_rootless = container.name == "podman" or "/run/user/" in os.environ.get("DOCKER_HOST", "")
        if not (is_rootless or self._is_final or container.values("--user", "-u")):
            # Files that root had made could not be removed afterwards.
            container = container.with_options(("--user", f"{os.getuid()}:{os.getgid()}"))
            self._own_variables = {
                name: os.environ[name] for name in ("HOME", "USER") if os.getuid() and name in os.environ
            }
        return container.with_options(("--init", None)) if container.name == "docker" else container

    def _absolute(self, mount: Mount) -> Mount:
        is_volume = self._container.has_engine and not mount.source.startswith(("/", "."))
        return mount if is_volume else mount._replace(source=str((self._cwd / mount.source).resolve()))


def _with_all_gpus(flag: str, value: str | None) -> Option:
    """The trial's device list counts all GPUs that we see. A daemon also sees those that Slurm gave to other jobs."""
    ours = ",".join(installed_uuids()) if "SLURM_JOB_ID" in os.environ else ""
    if flag == "--gpus":
        return flag, f'"device={ours}"' if ours else "all"
    if value and value.startswith(f"{_DEVICE_LIST}="):
        return flag, f"{_DEVICE_LIST}={ours or 'all'}"
    return flag, value and re.sub(r"^nvidia\.com/gpu=.*", "nvidia.com/gpu=all", value)


def _isolated(given: list[Mount], confinement: Confinement) -> list[Mount]:
    """No fence reaches what a daemon starts. So each mount shows the mirror, or is read-only unless it is shared."""
    original, shared = confinement.original, confinement.shared
    mounts = [Mount(str(path), str(path)) for path in shared]
    for mount in given:
        source = Path(mount.source)
        if not source.is_absolute():
            is_cache = ".cache" in Path(mount.target).parts or (original / source) in shared
            mounts.append(mount if is_cache else mount.read_only)
            continue
        if any(map(source.is_relative_to, (*shared, Path("/dev")))):
            mounts.append(mount)
            continue
        # The mirror's links lead to the original's own path, so the mirror cannot be mounted there itself.
        if (
            (twin := confinement.twin_of(source))
            and not original.is_relative_to(mount.target)
            and Path(mount.target) != source
        ):
            mounts = [Mount(str(original), str(original)).read_only, *mounts, mount._replace(source=str(twin))]
        else:
            mounts.append(mount.read_only)
        inner = [path for path in shared if path.is_relative_to(source) and "ro" not in mount.modes]
        mounts += [Mount(str(path), str(mount.target / path.relative_to(source))) for path in inner]
    return mounts
