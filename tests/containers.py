"""Real containers that need no image: an empty root, into which the host's own programs are mounted."""

import shutil
import sys

import pytest

from tests.support import ROOT


def container_words(engine, folder, *options):
    """Up to the image. The test is skipped if that program is not installed."""
    if not shutil.which(engine):
        pytest.skip(f"{engine} is not on PATH")
    root = folder / "image"
    for name in ("usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev", "root"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts", "resolv.conf"):
        (root / "etc" / name).touch()
    needed = dict.fromkeys(("/usr", sys.base_prefix, sys.prefix, str(ROOT)))
    mounts = [word for path in needed for word in ("-v" if engine == "podman" else "-B", f"{path}:{path}:ro")]
    if engine == "apptainer":
        return ["apptainer", "exec", "--userns", *mounts, *options, str(root)]
    storage = ["--root", str(folder / "storage"), "--storage-driver", "vfs"]
    return ["podman", *storage, "run", "--network", "host", *mounts, *options, "--rootfs", str(root)]
