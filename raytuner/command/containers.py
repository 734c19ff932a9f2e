"""The container that a command starts: Apptainer, Docker or Podman as a wrapper that ends at its image, or pyxis."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

_APPTAINERS, _ENGINES = ("apptainer", "singularity"), ("docker", "podman")
CONTAINER_PROGRAMS = (*_APPTAINERS, *_ENGINES)
_ENGINE_SWITCHES = re.compile(
    r"-[ditPqD]+|--(?:detach|interactive|tty|rm|rmi|init|privileged|read-only(?:-tmpfs)?|publish-all|quiet|rootfs|replace"
    r"|no-healthcheck|no-hosts|no-hostname|oom-kill-disable|sig-proxy|env-host|http-proxy|tls-?verify|tls|passwd|debug"
    r"|unsetenv-all|use-api-socket|disable-content-trust|remote|syslog|transient-store)"
)
_APPTAINER_OPTIONS_WITH_A_VALUE = re.compile(
    r"-[BHWoS]|--(?:bind|mount|env|env-file|home|pwd|cwd|workdir|overlay|scratch|app|hostname|network(?:-args)?|dns|arch"
    r"|security|(?:add|drop)-caps|fusemount|no-mount|apply-cgroups|cpus|cpu-shares|cpuset-\w+|memory[\w-]*|pids-limit"
    r"|blkio-weight[\w-]*|pem-path|authfile|docker-host|netns-path|device|cdi-dirs|config)"
)
_MARKS_OF_A_CONTAINER = ("ENROOT_PID", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
_BIND_OPTIONS = ("-v", "--volume", "-B", "--bind")
_SOURCE_KEYS, _TARGET_KEYS = ("source", "src"), ("target", "destination", "dst")
_PLAIN_MOUNT_KEYS = {*_SOURCE_KEYS, *_TARGET_KEYS, "type", "readonly", "ro", "consistency"}
_OF_A_TERMINAL = ("-d", "--detach", "-i", "--interactive", "-t", "--tty")
_OF_NETWORK = (
    "--network",
    "--net",
    "--ipc",
    "--shm-size",
    "-p",
    "--publish",
    "-P",
    "--publish-all",
    "-h",
    "--hostname",
)

Option = tuple[str, str | None]
"""A flag and its value, which a switch lacks."""


class Mount(NamedTuple):
    source: str
    """A path on the host, or the name of a volume."""
    target: str
    modes: tuple[str, ...] = ()

    @property
    def read_only(self) -> "Mount":
        return self._replace(modes=(*(mode for mode in self.modes if mode not in ("rw", "ro")), "ro"))


@dataclass(frozen=True)
class Container:
    program: tuple[str, ...]
    """With its own options, but without the subcommand."""
    verb: str
    options: tuple[Option, ...]
    image: str

    @property
    def name(self) -> str:
        return Path(self.program[0]).name

    @property
    def has_engine(self) -> bool:
        """Docker and Podman hand on no variable and no folder, and their containers outlive the client."""
        return self.name in _ENGINES

    @property
    def words(self) -> list[str]:
        spelled = (
            [flag] if value is None else [f"{flag}={value}"] if flag.startswith("--") else [flag, value]
            for flag, value in self.options
        )
        return [*self.program, self.verb, *(word for words in spelled for word in words), self.image]

    @property
    def mounts(self) -> list[Mount]:
        return [mount for option in self.options for mount in self._mounts_of(*option)]

    @property
    def variables(self) -> dict[str, str]:
        """Those that its options give a value."""
        given = self.values("--env", *["-e"] * self.has_engine)
        return {name: value for name, equals, value in (text.partition("=") for text in given) if equals}

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in self.options if flag in flags and value is not None]

    def without(self, *flags: str) -> Self:
        return replace(self, options=tuple(option for option in self.options if option[0] not in flags))

    def with_options(self, *options: Option) -> Self:
        """They take the place of the user's own of those names."""
        return replace(self, options=(*self.without(*(flag for flag, _ in options)).options, *options))

    def with_mounts(self, mounts: Iterable[Mount]) -> Self:
        """In place of all that it has. Of two at one target, the later stays."""
        flag, by_target = "-v" if self.has_engine else "-B", {Path(mount.target): mount for mount in mounts}
        texts = (":".join(filter(None, [m.source, m.target, ",".join(m.modes)])) for _, m in sorted(by_target.items()))
        others = (option for option in self.options if not [*self._mounts_of(*option)])
        return replace(self, options=(*others, *((flag, text) for text in texts)))

    def on_the_hosts_network(self) -> Self:
        """Ranks have to reach each other, and NCCL needs more shared memory than an engine's 64 MB."""
        return self.without(*_OF_NETWORK).with_options(("--network", "host"), ("--ipc", "host"))

    def without_terminal(self) -> Self:
        """Under srun there is none, and a step whose container is detached would end at once."""
        return self.without(*_OF_A_TERMINAL)

    def with_other_mounts_read_only(self) -> Self:
        """Those that `mounts` leaves out, as `-v` cannot say the same."""

        def guarded(flag: str, value: str | None) -> Option:
            if value and flag == "--volumes-from":
                return flag, f"{value.partition(':')[0]}:ro"
            if value and flag == "--mount" and "type=tmpfs" not in value and not [*self._mounts_of(flag, value)]:
                keys = [part for part in value.split(",") if part.partition("=")[0] not in ("ro", "rw", "readonly")]
                has_source = any(key.partition("=")[0] in _SOURCE_KEYS for key in keys)
                return flag, ",".join([*keys, "readonly"]) if has_source else value
            return flag, value

        return replace(self, options=tuple(guarded(*option) for option in self.options))

    def for_one_short_run(self) -> Self:
        """Without a terminal, and without anything that would clash with another container or stay behind."""
        if not self.has_engine:
            return self
        lasting = ("--name", "--restart", "--cidfile", "--rmi")
        return self.without(*lasting).without_terminal().on_the_hosts_network().with_options(("--rm", None))

    @property
    def directory_flags(self) -> tuple[str, str]:
        return ("-w", "--workdir") if self.has_engine else ("--pwd", "--cwd")

    def on_host(self, inside: Path) -> Path:
        """Where a path of the container's lies on the host. One that no mount holds is returned as it is."""
        path = Path(*self.values(*self.directory_flags)[-1:]) / inside
        holders = [mount for mount in self.mounts if path.is_relative_to(mount.target)]
        deepest = max(holders, key=lambda mount: len(mount.target), default=None)
        return Path(deepest.source) / path.relative_to(deepest.target) if deepest else inside

    def _mounts_of(self, flag: str, value: str | None) -> Iterator[Mount]:
        if value and flag == "--mount":
            keys = {key: text for key, _, text in (part.partition("=") for part in value.split(","))}
            source, target = (next(filter(None, map(keys.get, names)), "") for names in (_SOURCE_KEYS, _TARGET_KEYS))
            is_read_only = keys.get("readonly", keys.get("ro", "false")) not in ("false", "0")
            if source and keys.get("type", "bind") in ("bind", "volume") and keys.keys() <= _PLAIN_MOUNT_KEYS:
                yield Mount(source, target, ("ro",) * is_read_only)
        elif value and flag in _BIND_OPTIONS:
            for source, *rest in (text.split(":") for text in ([value] if self.has_engine else value.split(","))):
                # To an engine, a path by itself is a new volume.
                if rest or not self.has_engine:
                    yield Mount(source, rest[0] if rest else source, tuple(rest[1].split(",")) if rest[1:] else ())


def container_at_start(words: Sequence[str]) -> tuple[Container, int] | None:
    """The container that the words begin with, and how many words that takes."""
    if not words or (name := Path(words[0]).name) not in CONTAINER_PROGRAMS:
        return None
    has_engine = name in _ENGINES
    _, end = _options_from(words, 1, has_engine)
    verb_at = end + (words[end : end + 1] in (["container"], ("container",)))
    if "".join(words[verb_at : verb_at + 1]) not in ("run", "exec"):
        return None
    options, image_at = _options_from(words, verb_at + 1, has_engine)
    if image_at >= len(words):
        return None
    return Container(tuple(words[:end]), words[verb_at], tuple(options), words[image_at]), image_at + 1


def _options_from(words: Sequence[str], index: int, has_engine: bool) -> tuple[list[Option], int]:
    options: list[Option] = []
    while index < len(words) and (word := words[index]).startswith("-"):
        flag, equals, value = word.partition("=")
        is_switch = (
            _ENGINE_SWITCHES.fullmatch(word) if has_engine else not _APPTAINER_OPTIONS_WITH_A_VALUE.fullmatch(word)
        )
        if equals and (word.startswith("--") or len(flag) == 2):
            options.append((flag, value))
        elif not is_switch and len(word) > 2 and word[1] != "-":
            options.append((word[:2], word[2:]))
        elif not is_switch:
            options.append((word, "".join(words[(index := index + 1) : index + 1])))
        else:
            options += (
                [(f"-{letter}", None) for letter in word[1:]] if has_engine and word[1] != "-" else [(word, None)]
            )
        index += 1
    return options, index


def container_obstacle(container: Container | None, inside: Sequence[str]) -> str | None:
    """Why trials could not be placed, watched and ended in it. `inside` is the command after all wrappers."""
    way_out = "or run raytuner itself inside the container"
    program = [Path(word).name for word in inside[:4]]
    if container is None:
        if program[:1] == ["sudo"] and {*program} & {*CONTAINER_PROGRAMS}:
            return f"a container under sudo could not be ended with its trial; leave sudo out, {way_out}"
        if program and program[0].removesuffix("-compose") in _ENGINES:
            return f"only `{program[0]} run IMAGE COMMAND` can be tuned; write the command that way, {way_out}"
        return None
    if container.image.startswith("instance://") or (container.has_engine and container.verb == "exec"):
        fresh = f"{container.name} {'run' if container.has_engine else 'exec'} IMAGE"
        return f"trainers in a container that is running already would outlive their trials; use `{fresh}`, {way_out}"
    if not inside or inside[0].startswith("-"):
        return f"the image's own entrypoint hides the training command; write that command after the image, {way_out}"
    return None


def container_options(srun_words: Sequence[str]) -> list[str]:
    """Those of pyxis among the options of srun, each as one word."""
    takes_value = re.compile(r"--container-(?:image|mounts|workdir|name|env|save)")
    pairs = zip(srun_words, [*srun_words[1:], ""])
    own = ((word, after) for word, after in pairs if word.startswith(("--container", "--no-container")))
    return [f"{word}={after}" if takes_value.fullmatch(word) else word for word, after in own]


def srun_line(options: Sequence[str], job_file: str) -> str:
    """Runs a search inside the container on every node. The paths are absolute, as it has a directory of its own."""
    job = Path(job_file).absolute()
    out = job.parent / "raytuner-results" / job.stem
    return shlex.join(["srun", "--ntasks-per-node=1", *options, "raytuner", "run", str(job), "--out", str(out)])


def with_folder_mounted(options: Sequence[str], folder: Path) -> list[str]:
    """pyxis mounts nothing unasked, and the job and its results have to be where they are on the host."""
    given = [word.partition("=")[2] for word in options if word.startswith("--container-mounts=")]
    mounts = [mount for text in given for mount in text.split(",")]
    pairs = ([*mount.split(":"), mount][:2] for mount in mounts)
    if any(source == target and folder.is_relative_to(source) for source, target in pairs):
        return [*options]
    others = [word for word in options if not word.startswith("--container-mounts=")]
    return [*others, f"--container-mounts={','.join([*mounts, f'{folder}:{folder}'])}"]


def is_in_container() -> bool:
    """Of this process. Slurm's variables without its commands are a sign too."""
    has_lost_slurm = "SLURM_JOB_ID" in os.environ and not shutil.which("srun")
    return has_lost_slurm or any(name in os.environ for name in _MARKS_OF_A_CONTAINER)
