"""The output folder: its paths, its lock, and the setting apart of results that no longer hold."""

import contextlib
import fcntl
import itertools
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raytuner.core.candidate import safe_name
from raytuner.core.documents import MAX_JSON_BYTES
from raytuner.core.errors import InputError, logger
from raytuner.store.entries import Fingerprint, differences
from raytuner.store.files import is_ours, replace_file, require_ours, write_failure
from raytuner.store.journal import Journal

_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".py", "")


@dataclass(frozen=True)
class OutputFolder:
    root: Path
    trials: Path
    final_logs: Path

    @classmethod
    def at(cls, root: Path) -> "OutputFolder":
        root = root.absolute()
        return cls(root, root / "trials", root / "best")

    @property
    def history(self) -> Path:
        return self.root / "history.csv"

    @property
    def journal(self) -> Path:
        return self.root / "journal.jsonl"

    @property
    def best(self) -> Path:
        return self.root / "best.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def best_files(self) -> Path:
        return self.root / "best"

    def require_no_foreign_files(self, tables: list[Path]) -> None:
        """Raises InputError if a run would write over a file that no run has written."""
        require_ours([self.journal, self.best, self.report, *tables])
        has_been_used = self.journal.exists() or self.best.exists()
        for folder in (self.best_files, self.root / "earlier"):
            if not has_been_used and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                require_ours([folder])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock with the process, so a crash leaves none behind."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = (self.root / ".lock").open("a")
        except OSError as error:
            raise InputError(f"cannot write to {self.root}: {error.strerror}; choose another --out") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another search is already running in {self.root}; wait for it, or choose another --out"
                ) from None
            except OSError as error:
                logger.warning("%s cannot be locked (%s); run one search at a time there", self.root, error.strerror)
            yield

    def open_journal(self, fingerprint: Fingerprint, tables: list[Path]) -> Journal:
        """If the stored results belong to another job, they are first set apart, along with these CSV files."""
        journal = Journal(self.journal)
        found = journal.found
        changed = differences(found.fingerprint, fingerprint)
        if changed or (found.trials and not found.fingerprint):
            what = f"the {' and the '.join(changed)} changed" if changed else "the journal's header is damaged"
            kept_in = self._set_apart([trial.name for trial in found.trials], tables)
            logger.warning("%s, so the earlier results do not apply; they are kept in %s", what, kept_in)
            journal = Journal(self.journal)
        # A header that lacks some parts is written again, so that they are compared from now on.
        if fingerprint.keys() - journal.found.fingerprint.keys():
            journal.start(fingerprint)
        return journal

    def was_imported_earlier(self, csv_digest: str) -> bool:
        """Whether a history CSV went into results that have since been set apart."""
        return any(csv_digest.encode() in path.read_bytes() for path in self.root.glob("earlier/*/journal.jsonl"))

    def _set_apart(self, trial_names: list[str], tables: list[Path]) -> Path:
        folders = (self.root / "earlier" / str(number) for number in itertools.count(1))
        target = next(folder for folder in folders if not folder.exists())
        moves = {self.trials / safe_name(name): target / "trials" / safe_name(name) for name in trial_names if name}
        # The journal goes last: until it has moved, a new start does all this again.
        for path in (*tables, self.best, self.report, self.journal):
            moves |= {path: target / path.name} if is_ours(path) else {}
        try:
            (target / "trials").mkdir(parents=True)
            # The user's real training may have written to best/, or may be reading it, so nothing leaves that folder.
            for path in self.best_files.glob("*"):
                if path.suffix in _CONFIG_SUFFIXES and path.is_file() and path.stat().st_size <= MAX_JSON_BYTES:
                    (target / "best").mkdir(exist_ok=True)
                    shutil.copyfile(path, target / "best" / path.name)
            for source, destination in moves.items():
                if source.exists():
                    shutil.move(source, destination)
        except OSError as error:
            raise write_failure(target, error) from None
        return target


class TrialFiles:
    """Runs on the driver's node, so that the nodes need no shared file system."""

    def begin(self, folder: str, files: dict[str, str], is_final: bool = False) -> None:
        """An earlier attempt's logs are removed. Those of an earlier real training are kept, and added to."""
        for stale in () if is_final else Path(folder).glob("workerlog.*"):
            stale.unlink()
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            replace_file(Path(folder, name), text)

    def note_command(self, folder: str, argv: list[str]) -> None:
        replace_file(Path(folder, "command.txt"), shlex.join(argv) + "\n")

    def append(self, folder: str, output: dict[int, bytes]) -> None:
        for rank, data in output.items():
            # The verdict does not depend on this copy, and the journal reports a full disk.
            with contextlib.suppress(OSError), Path(folder, f"workerlog.{rank}").open("ab") as log:
                log.write(data)
