"""A stand-in for a working directory, with real folders, copies of small files, and links to all the rest.

What a trial does to it by a relative path never reaches the original. A write through a link would, so it is the
fence that has to refuse those. docs/your-files.md states the limits.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

MIRROR_PREFIX = ".raytuner-mirror-"
MOST_TOP_ENTRIES = 3000

_MOST_ENTRIES, _MOST_ENTRIES_OF_A_TREE, _MOST_FAR_NEIGHBOURS = 2000, 1000, 200
_MOST_ENTRIES_LISTED, _ENTRIES_PER_LISTING = 40_000, 20
"""Opening a folder takes as long as reading that many of its entries."""
_LARGEST_COPY_BYTES, _MOST_COPIED_BYTES = 1 << 20, 32 << 20
_LINKED_WHOLE = {".git", "node_modules"}
_MARKS_OF_FOLDERS_LINKED_WHOLE = {"pyvenv.cfg", "conda-meta", "journal.jsonl"}
"""Those of environments, and of raytuner's own output."""

_Tree = dict[Path, list[os.DirEntry[str]]]
"""The entries of each folder, parents first."""


def _entries(folder: Path, most: int) -> list[os.DirEntry[str]] | None:
    """None if it has more, or cannot be read. A folder of a million files is never listed whole."""
    try:
        with os.scandir(folder) as scan:
            found = [*islice(scan, most + 1)]
    except OSError:
        return None
    return sorted(found, key=lambda entry: entry.name) if len(found) <= most else None


def can_be_mirrored(folder: Path) -> bool:
    return _entries(folder, MOST_TOP_ENTRIES) is not None


def link_entries(folder: Path, twin: Path) -> None:
    for entry in _entries(folder, MOST_TOP_ENTRIES) or ():
        (twin / entry.name).symlink_to(entry.path)


class Mirror:
    """The original's whole path is repeated below `root`, so that `../data` is found too."""

    def __init__(self, original: Path, root: Path, linked: Collection[Path], names: Collection[str]) -> None:
        """`linked` has what must stay the original. Where there is too much to take, the `names` come first."""
        self._original, self._root, self._linked = original, root, linked
        self._bytes_left, self._listing_left = _MOST_COPIED_BYTES, _MOST_ENTRIES_LISTED
        self._before: dict[Path, dict[str, int]] = {}
        """For each real folder, the time of each entry."""
        for parent in reversed(original.parents):
            self._twin(parent).mkdir(mode=0o700, parents=True, exist_ok=True)
            listed = _entries(parent, MOST_TOP_ENTRIES if parent == original.parent else _MOST_FAR_NEIGHBOURS)
            for name in [entry.name for entry in listed] if listed else {*names, *_first_names(parent)} - {".", ".."}:
                if not original.is_relative_to(parent / name) and os.path.lexists(parent / name):
                    self._twin(parent / name).symlink_to(parent / name)
        self._copy_tree(names)

    def changes(self) -> Iterator[str]:
        """The paths that were made, changed or removed since, relative to the original."""
        for folder, before in self._before.items():
            if not self._twin(folder).is_dir():
                continue
            after = _times(self._twin(folder))
            for name in sorted((before.keys() | after.keys()) - {"__pycache__"}):
                if before.get(name) != after.get(name) and folder.name != "__pycache__":
                    yield str((folder / name).relative_to(self._original))

    def _twin(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _copy_tree(self, names: Collection[str]) -> None:
        """Each top folder is taken whole or is one link, as a search for data files would pass over a link inside."""
        top = sorted(_entries(self._original, MOST_TOP_ENTRIES) or [], key=lambda entry: entry.name not in names)
        trees = [(entry.name not in names, tree) for entry in top if (tree := self._tree_below(entry))]
        folders, entries_left = {self._original: top}, _MOST_ENTRIES
        for _, tree in sorted(trees, key=lambda each: (each[0], _size(each[1]))):
            if _size(tree) <= entries_left:
                folders |= tree
                entries_left -= _size(tree)
        for folder, entries in folders.items():
            (twin := self._twin(folder)).mkdir(exist_ok=True)
            for entry in entries:
                if Path(entry.path) not in folders:
                    self._copy_or_link(entry, f"{twin}/{entry.name}")
        self._before = {folder: _times(self._twin(folder)) for folder in folders}

    def _tree_below(self, top: os.DirEntry[str]) -> _Tree:
        """Empty for a file, and for a folder that is to be a link."""
        tree: _Tree = {}
        queue, room = [top], _MOST_ENTRIES_OF_A_TREE
        for entry in queue:
            is_linked = entry.name in _LINKED_WHOLE or entry.name.startswith(MIRROR_PREFIX)
            if not entry.is_dir(follow_symlinks=False) or is_linked or Path(entry.path) in self._linked:
                continue
            inside = _entries(Path(entry.path), room) if self._listing_left > 0 else None
            self._listing_left -= _ENTRIES_PER_LISTING + (room if inside is None else len(inside))
            if inside is None:
                return {}
            if not any(each.name in _MARKS_OF_FOLDERS_LINKED_WHOLE for each in inside):
                tree[Path(entry.path)], room = inside, room - len(inside)
                queue += inside
        return tree

    def _copy_or_link(self, entry: os.DirEntry[str], twin: str) -> None:
        try:
            if entry.is_symlink():
                # A link such as `latest -> run1` then stays within the mirror.
                shutil.copy(entry.path, twin, follow_symlinks=False)
                return
            is_small = entry.is_file() and entry.stat().st_size <= min(_LARGEST_COPY_BYTES, self._bytes_left)
            if is_small and Path(entry.path) not in self._linked:
                # The time is kept, as make, Python's bytecode and data-set caches go by it.
                shutil.copy2(entry.path, twin)
                self._bytes_left -= entry.stat().st_size
                return
        except OSError:
            Path(twin).unlink(missing_ok=True)
        Path(twin).symlink_to(entry.path)


def _size(tree: _Tree) -> int:
    return sum(map(len, tree.values())) + len(tree)


def _first_names(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as scan:
            return [entry.name for entry in islice(scan, _MOST_FAR_NEIGHBOURS)]
    except OSError:
        return []


def _times(folder: Path) -> dict[str, int]:
    entries = _entries(folder, 2 * MOST_TOP_ENTRIES) or ()
    return {
        e.name: 0 if e.is_dir(follow_symlinks=False) else e.stat(follow_symlinks=False).st_mtime_ns for e in entries
    }
