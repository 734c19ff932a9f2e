"""What keeps one command off the user's files on this machine: which fence, what stays writable, and its mirror."""

import contextlib
import getpass
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from raytuner.job.settings import Isolation
from raytuner.node import fence
from raytuner.node.mirror import Mirror, can_be_mirrored, link_entries
from raytuner.node.processes import Fence

NO_FENCE = "the kernel offers neither Landlock nor read-only mounts in a user namespace"

_LONGEST_TEMP_DIR_CHARS = 16
"""Ray and data loaders put sockets below it, and a socket's whole path may have 107 bytes."""
_CACHE_VARIABLE = re.compile(
    r"\w+_CACHE_(?:DIR|PATH|ROOT)|(?:HF_\w+|HUGGINGFACE_HUB|TRANSFORMERS|MODELSCOPE)_CACHE|TORCH_EXTENSIONS_DIR|PPNLP_HOME"
)
_CACHES_OF_ANY_MACHINE = ("torch_extensions", "uv", "pip", "modelscope", "paddle", "vllm", "flashinfer", "miopen")
_CACHES_IN_HOME = (".triton", ".nv", ".deep_gemm", ".tilelang", ".cupy", ".apptainer/cache", ".singularity/cache")
_MADE_IF_MISSING = ("torch_extensions", "modelscope", "paddle", ".triton", ".nv")
"""Their packages make them when they are first used, which a fenced trial could not."""


def scratch_folder() -> Path:
    """A new one with a short path, which only this user can enter."""
    short_temp = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR_CHARS else "/tmp"
    return Path(tempfile.mkdtemp(prefix="rt-", dir=short_temp)).resolve()


@cache
def available_fence(starts_containers: bool = False, folder: str | None = None) -> str | None:
    """The best kind that allows one write and refuses another, tried below `folder` or in the temporary one."""
    # Landlock's first version cannot move a file between folders, and none can mount, as a container has to.
    kinds = [fence.LANDLOCK, fence.MOUNTS] if fence.landlock_version() >= 2 else [fence.MOUNTS, fence.LANDLOCK]
    for kind in [fence.MOUNTS] if starts_containers else kinds:
        with tempfile.TemporaryDirectory(prefix=".raytuner-fence-", dir=folder) as empty:
            words = [sys.executable, "-I", "-S", fence.__file__, kind, empty]
            if subprocess.run(words, capture_output=True, check=False).returncode == 0:
                return kind
    return None


def host_without_fence(isolation: Isolation) -> str | None:
    """This machine's name, if it has none."""
    return None if isolation.is_by_engine or available_fence(isolation.starts_containers) else socket.gethostname()


class Confinement:
    def __init__(self, isolation: Isolation, cwd: Path, env: Mapping[str, str], scratch: Path) -> None:
        """`scratch` is an empty folder of the command's own. Until `use_mirror`, it runs in `cwd` itself."""
        self.original = self.cwd = cwd.resolve()
        self.mirror: Mirror | None = None
        self.mirror_root: Path | None = None
        (temp := scratch / "t").mkdir()
        if env.get("TMPDIR", "/tmp") != "/tmp":
            # Slurm jobs often stage their data there.
            link_entries(Path(env["TMPDIR"]), temp)
        self.env = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(temp))
        self.env["TORCHINDUCTOR_CACHE_DIR"] = env.get("TORCHINDUCTOR_CACHE_DIR") or _usual_inductor_cache(env)
        wanted = [*map(Path, isolation.writable), *_cache_folders({**env, **self.env})]
        paths = {(self.original / path.expanduser()).resolve() for path in wanted}
        # A fence has no exceptions within a folder.
        self.shared = {path for path in paths if not self.original.is_relative_to(path) and _is_or_gets_made(path)}
        self._own = [scratch]
        self._kind = None if isolation.is_by_engine else available_fence(isolation.starts_containers)

    @property
    def fence(self) -> Fence | None:
        return Fence(self._kind, sorted(map(str, {*self._own, *self.shared}))) if self._kind else None

    def allow(self, folder: Path) -> None:
        self._own.append(folder.resolve())

    def use_mirror(self, root: Path, texts: Sequence[str], is_made: bool = False) -> None:
        """`texts` are those that may name a path. With `is_made`, another node has made the mirror at `root`."""
        for path in re.findall(r"(?<![\w.])/[\w./+-]+", " ".join(texts)):
            # An automount that came only after the fence of mounts would be writable.
            os.path.exists(path)  # noqa: PTH110
        if not can_be_mirrored(self.original):
            return
        if not is_made:
            shutil.rmtree(root, ignore_errors=True)
            names = {name for name in re.findall(r"[\w.+-]+", " ".join(texts)) if len(name) < 200}
            self.mirror = Mirror(self.original, root, {*self.shared, *self._own}, names)
        self.allow(root)
        self.mirror_root, self.cwd = root, root / self.original.relative_to("/")
        self.env["PWD"] = str(self.cwd)

    def twin_of(self, path: Path) -> Path | None:
        """The mirror's own folder or copy for a path in the working directory. None where it has only a link."""
        twin = self.mirror_root and path.is_relative_to(self.original) and self.cwd / path.relative_to(self.original)
        return twin if twin and twin.exists() and twin.resolve() == twin else None

    def in_mirror(self, word: str) -> str:
        """A launch script is run from the mirror, as many begin by changing to their own folder."""
        is_ours = word.endswith((".sh", ".bash")) and Path(word).is_relative_to(self.original)
        return str(self.cwd / Path(word).relative_to(self.original)) if is_ours else word

    def outside_mirror(self, text: str) -> str:
        """With each path in the mirror put back to the original's."""
        return text.replace(str(self.mirror_root), "") if self.mirror_root else text


def _usual_inductor_cache(env: Mapping[str, str]) -> str:
    """It lies in the temporary folder, and would otherwise be lost with each trial's own."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return f"{env.get('TMPDIR') or '/tmp'}/torchinductor_{user}"


def _cache_folders(env: Mapping[str, str]) -> Iterator[Path]:
    """Only the caches themselves, as people keep checkpoints beside them, even in ~/.cache."""
    yield from (Path(value) for name, value in env.items() if value and _CACHE_VARIABLE.fullmatch(name))
    home = Path(env.get("HOME") or "/nonexistent")
    caches = Path(env.get("XDG_CACHE_HOME") or home / ".cache")
    for name in ("hub", "datasets", "modules", "xet"):
        yield Path(env["HF_HOME"], name) if env.get("HF_HOME") else caches / f"huggingface/{name}"
    yield from (Path(env.get("TORCH_HOME") or caches / "torch", name) for name in ("hub", "kernels"))
    yield from [Path(env["TRITON_HOME"], ".triton")] if env.get("TRITON_HOME") else []
    usual = [*(caches / name for name in _CACHES_OF_ANY_MACHINE), *(home / name for name in _CACHES_IN_HOME)]
    yield from (path for path in usual if path.name in _MADE_IF_MISSING or path.is_dir())


def _is_or_gets_made(path: Path) -> bool:
    """A fence can open only what exists. What may be a file is not made, as a folder would then be in its way."""
    with contextlib.suppress(OSError):
        if not (path.exists() or re.fullmatch(r"\.[A-Za-z]\w*", path.suffix)):
            path.mkdir(parents=True, exist_ok=True)
        return path.exists()
    return False
