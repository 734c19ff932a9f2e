"""`raytuner report`."""

import argparse
from pathlib import Path

from raytuner.core.errors import InputError
from raytuner.report.page import write_report
from raytuner.store.folder import OutputFolder
from raytuner.store.journal import read_journal
from raytuner.store.ownership import require_ours
from raytuner.wiring.stored_history import stored_history


def main(arguments: argparse.Namespace) -> int:
    folder = OutputFolder.at(Path(arguments.folder))
    content = read_journal(folder.journal) if folder.journal.is_file() else None
    if content is None or content.run is None:
        raise InputError(f"{arguments.folder} holds no search; give the --out folder of a run, with its journal.jsonl")
    require_ours([folder.report])
    write_report(stored_history(content, content.run), content.run, content.ending, folder.report)
    print(folder.report)
    return 0
