"""Resuming from a history CSV, such as one that Paddle wrote."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from raytuner.config.schema import Job
from raytuner.config.settings import output_path
from raytuner.report import labels
from raytuner.report.terminal import short_path
from raytuner.results.files import write_failure
from raytuner.results.fingerprint import digest
from raytuner.results.folder import OutputFolder
from raytuner.results.journal import Record
from raytuner.results.paddle_history import read_history
from raytuner.tuning.session import Session

logger = logging.getLogger("raytuner")


@dataclass(frozen=True)
class History:
    path: Path
    digest: str

    def hand_to(self, session: Session, folder: OutputFolder) -> None:
        results = list(read_history(self.path, session.search.job))
        if folder.paddle_history or self.path in folder.histories:
            _keep_copy(self.path)
        if count := session.take_over(results):
            session.listener.note(
                f"Took {labels.count(count, 'result')} over from {short_path(self.path)}. It does not record the "
                f"model or the command; if they have changed since, remove it and {short_path(folder.root)}"
            )


def history_to_take_over(job: Job, folder: OutputFolder, record: Record) -> History | None:
    path = folder.paddle_history
    if job.resume_csv_file_path:
        path = output_path(job, job.resume_csv_file_path)
        if not path.exists():
            logger.warning("resume_csv_file_path: %s does not exist, so nothing is taken from it", path)
    # Once there is a journal, our own history is only a view of it.
    if path is None or not path.is_file() or (record.trials and path in folder.histories):
        return None
    if not job.resume_csv_file_path and path.read_bytes().partition(b"\n")[0].endswith(b",status"):
        # Our own, from a journal that is elsewhere or gone, so nothing says that it is this job's.
        _keep_copy(path)
        return None
    history = History(path, digest(path.read_bytes()))
    if folder.was_imported_earlier(history.digest):
        logger.warning("%s belongs to the results that were set apart, and is not used", path)
        return None
    return history


def _keep_copy(path: Path) -> None:
    copy = path.with_stem(f"{path.stem}_copy")
    try:
        shutil.copyfile(path, copy)
    except OSError as error:
        raise write_failure(copy, error) from None
