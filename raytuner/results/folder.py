"""The output folder: its paths, its lock, and the setting apart of results that no longer hold."""

import fcntl
import itertools
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raytuner.errors import InputError
from raytuner.results.files import write_failure
from raytuner.results.fingerprint import differences
from raytuner.results.journal import Journal
from raytuner.space.candidate import Candidate

logger = logging.getLogger("raytuner")

_LONGEST_NAME_CHARS = 200


@dataclass(frozen=True)
class OutputFolder:
    root: Path
    trials: Path
    probe_history: Path
    final_logs: Path
    paddle_history: Path | None = None
    paddle_log: Path | None = None

    @classmethod
    def at(cls, root: Path) -> "OutputFolder":
        root = root.absolute()
        return cls(root, root / "trials", root / "tuner_gbs_history.csv", root / "best")

    @classmethod
    def beside(cls, job_file: Path, root: Path | None) -> "OutputFolder":
        """Paddle's files where Paddle puts them, and ours in a folder of their own."""
        folder, stem = job_file.absolute().parent, job_file.name.partition(".")[0]
        return cls(
            root=root.absolute() if root else folder / f"{stem}_raytuner",
            trials=folder,
            probe_history=Path.cwd() / "tuner_gbs_history.csv",
            final_logs=folder / "best_cfg",
            paddle_history=folder / f"{stem}_history.csv",
            paddle_log=folder / f"{stem}_auto_tuner.log",
        )

    @property
    def histories(self) -> list[Path]:
        return [self.root / "history.csv", *filter(None, [self.paddle_history])]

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

    def open_journal(self, fingerprint: dict[str, str]) -> Journal:
        journal = Journal(self.journal)
        record = journal.record
        changed = differences(record.fingerprint, fingerprint)
        if changed or (record.trials and not record.fingerprint):
            what = f"the {' and the '.join(changed)} changed" if changed else "the journal's header is damaged"
            kept_in = self._set_apart([trial.name for trial in record.trials])
            logger.warning("%s, so the earlier results do not apply; they are kept in %s", what, kept_in)
            journal = Journal(self.journal)
        if not journal.record.fingerprint:
            journal.start(fingerprint)
        return journal

    def was_imported_earlier(self, csv_digest: str) -> bool:
        """Whether a history CSV went into results that have since been set apart."""
        return any(csv_digest.encode() in path.read_bytes() for path in self.root.glob("earlier/*/journal.jsonl"))

    def _set_apart(self, trial_names: list[str]) -> Path:
        folders = (self.root / "earlier" / str(number) for number in itertools.count(1))
        target = next(folder for folder in folders if not folder.exists())
        moves = {self.trials / safe_name(name): target / "trials" / safe_name(name) for name in trial_names if name}
        # The journal goes last: until it has moved, a new start does all this again.
        tables = [*self.histories, *map(enhanced_path, self.histories), self.probe_history]
        for path in (*tables, self.best, self.best_files, self.report, self.journal):
            moves[path] = target / path.name
        try:
            (target / "trials").mkdir(parents=True)
            for source, destination in moves.items():
                if source.exists():
                    shutil.move(source, destination)
        except OSError as error:
            raise write_failure(target, error) from None
        return target


def enhanced_path(history: Path) -> Path:
    return history.with_name(f"{history.stem}_enhanced.csv")


def safe_name(text: str) -> str:
    """One path component, whatever the axis values hold."""
    return re.sub(r"[^A-Za-z0-9_.-]|\.(?=\.)|^\.", "-", text)[:_LONGEST_NAME_CHARS]


def trial_name(job_id: int, c: Candidate) -> str:
    """Paddle's name for a trial's folder."""
    name = (
        f"Job{job_id}_GBS{c.global_batch_size}_DP{c.dp_degree}_MP{c.mp_degree}_PP{c.pp_degree}_VPP{c.vpp_degree}"
        f"_Sharding{c.sharding_degree}_Stage{c.sharding_stage}_MBS{c.micro_batch_size}_Recompute_{c.use_recompute}"
        f"_Granularity_{c.recompute_granularity}_AccStep{c.gradient_accumulation_steps}"
    )
    optional = {
        "Overlap_": c.sharding_overlap,
        "CP": c.cp_degree,
        "EP": c.ep_degree,
        "SP": c.sequence_parallel,
    }
    name += "".join(f"_{label}{value}" for label, value in optional.items() if value is not None)
    for axis, value in c.refined + c.custom:
        name += f"_{''.join(part.capitalize() for part in axis.split('_'))}{value}"
    return safe_name(name)
