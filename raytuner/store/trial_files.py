"""Each trial's folder: its command, its rendered files and its logs."""

import contextlib
import shlex
from pathlib import Path

from raytuner.store.safe_writes import replace_file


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
