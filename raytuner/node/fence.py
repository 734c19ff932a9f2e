"""Has the kernel refuse every write outside some folders, for this process and all that it starts.

It guards against accidents, not against a hostile program. The guardian loads it, so it needs only the standard
library. As a script, `fence.py KIND FOLDER` exits with 0 if that kind of fence works in the empty folder.
"""

import ctypes
import os
import re
import struct
import sys
from pathlib import Path

LANDLOCK, MOUNTS = "Landlock", "read-only mounts"

# cuInit names its threads through /proc, and NCCL needs the host's own /dev/shm.
_SYSTEM_FOLDERS = (Path("/dev"), Path("/proc"))
_LIBC = ctypes.CDLL(None, use_errno=True)
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PR_SET_NO_NEW_PRIVS = 444, 445, 446, 38
_WRITE_FILE, _REMOVE_OR_MAKE_ENTRIES, _MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 4096, 16384, 1 << 19
_LOCKED_OPTIONS = {"nosuid": 2, "nodev": 4, "noexec": 8}
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000


def landlock_version() -> int:
    """Of its ABI. Below 1 where there is none."""
    return int(_LIBC.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)) if sys.platform == "linux" else 0


def enter(kind: str, writable: list[str]) -> None:
    """There is no way back out. It needs a process with one thread, and raises OSError if it fails."""
    (_enter_landlock if kind == LANDLOCK else _enter_mounts)([Path(path) for path in writable])


def _checked(result: int, what: object) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(what))
    return result


def _enter_landlock(writable: list[Path]) -> None:
    version = _checked(landlock_version(), LANDLOCK)
    of_files = _WRITE_FILE | _TRUNCATE * (version >= 3)
    rights = of_files | _REMOVE_OR_MAKE_ENTRIES | _MOVE_BETWEEN_FOLDERS * (version >= 2)
    rules = _checked(_LIBC.syscall(_CREATE_RULESET, struct.pack("Q", rights), ctypes.c_size_t(8), 0), LANDLOCK)
    for path in (*_SYSTEM_FOLDERS, *writable):
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights if path.is_dir() else of_files, descriptor)
        _checked(_LIBC.syscall(_ADD_RULE, rules, 1, rule, 0), path)
        os.close(descriptor)
    _checked(_LIBC.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs")
    _checked(_LIBC.syscall(_RESTRICT_SELF, rules, 0), LANDLOCK)
    os.close(rules)


def _enter_mounts(writable: list[Path]) -> None:
    user, group = os.getuid(), os.getgid()
    # Root takes no user namespace, in which it would lose its access to other owners' files.
    if _LIBC.unshare(_NEW_MOUNTS) < 0:
        _checked(_LIBC.unshare(_NEW_MOUNTS | _NEW_USER), "unshare")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _mount(None, Path("/"), _RECURSIVE | _SLAVE)
    for path in sorted(writable):
        _mount(path, path, _BIND | _RECURSIVE)
    for point, options in _mount_points().items():
        if "rw" in options and not any(map(point.is_relative_to, (*_SYSTEM_FOLDERS, *writable))):
            locked = sum(bit for name, bit in _LOCKED_OPTIONS.items() if name in options)
            try:
                _mount(None, point, _REMOUNT | _BIND | _READ_ONLY | locked)
            except OSError:
                # Only a mount that is hidden or out of reach may stay as it is.
                if os.access(point, os.X_OK) and not os.statvfs(point).f_flag & os.ST_RDONLY:
                    raise


def _mount(source: Path | None, target: Path, flags: int) -> None:
    _checked(_LIBC.mount(source and bytes(source), bytes(target), None, ctypes.c_ulong(flags), None), target)


def _mount_points() -> dict[Path, list[str]]:
    """Each with its options."""
    found = {}
    for fields in map(bytes.split, Path("/proc/self/mountinfo").read_bytes().splitlines()):
        point = re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), fields[4])
        found[Path(os.fsdecode(point))] = fields[5].decode().split(",")
    return found


def _allows_one_write_and_refuses_another(kind: str, folder: Path) -> bool:
    (allowed := folder / "allowed").mkdir()
    enter(kind, [str(allowed)])
    (allowed / "file").write_text("written")
    try:
        (folder / "file").write_text("written")
    except OSError:
        return True
    return False


if __name__ == "__main__":
    sys.exit(not _allows_one_write_and_refuses_another(sys.argv[1], Path(sys.argv[2]).resolve()))
