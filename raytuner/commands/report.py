"""`raytuner report`."""

import argparse
from pathlib import Path

from raytuner.errors import InputError
from raytuner.report.page import write_report
from raytuner.results.folder import OutputFolder
from raytuner.results.journal import read_journal


def main(arguments: argparse.Namespace) -> int:
    folder = OutputFolder.at(Path(arguments.folder))
    record = read_journal(folder.journal) if folder.journal.is_file() else None
    if record is None or record.run is None:
        raise InputError(f"{arguments.folder} holds no search; give the --out folder of a run, with its journal.jsonl")
    write_report(record, folder.report)
    print(folder.report)
    return 0
