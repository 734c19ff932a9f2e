"""`raytuner run -- COMMAND`: the job that `init` would write, kept in the output folder so that the run can resume."""

import argparse
import contextlib
import sys
from dataclasses import replace
from pathlib import Path

from raytuner.cli.init import wishes_from_flags
from raytuner.command.config_files import paths_in
from raytuner.command.scripts import text_of
from raytuner.core.candidate import safe_name
from raytuner.core.errors import InputError
from raytuner.frameworks.arguments import CONFIG_SUFFIXES
from raytuner.init.first_job import Wishes, first_job
from raytuner.init.job_draft import JobDraft, findings_text, job_text
from raytuner.node.gpus import installed_uuids
from raytuner.session.options import RESULTS_FOLDER
from raytuner.store.entries import digest
from raytuner.store.files import replace_file

_FIRST_LINE = "# Written by `raytuner run -- COMMAND`. Your edits are kept while the command is the same: "
_SCRIPT_SUFFIXES = (".sh", ".sbatch", ".slurm")


def default_folder(arguments: argparse.Namespace) -> Path:
    """Each command has one of its own, named after its script."""
    words = [word for text in arguments.command for word in text.split()]
    script = next((word for word in words if word.endswith((".py", *_SCRIPT_SUFFIXES))), "".join(words[:1]))
    return RESULTS_FOLDER / f"{safe_name(Path(script).stem)[:40]}-{digest(arguments.command)[:6]}"


def job_file_for(arguments: argparse.Namespace, folder: Path) -> Path:
    """Writes it, unless it is there already for this command, these flags and what they say of the training."""
    path = folder / "job.yaml"
    wishes = wishes_from_flags(arguments, path)
    names = [name for word in wishes.command for name in paths_in(word)]
    texts = [text_of(Path(name)) for name in names if name.endswith((*CONFIG_SUFFIXES, *_SCRIPT_SUFFIXES))]
    draft = first_job(on_this_machine := replace(wishes, may_assume_one_gpu=arguments.cpu and not installed_uuids()))
    # These may also come from the script itself, or from a file that only the script names.
    read = [draft.model_cfg["global_batch_size"].value, draft.current_layout, draft.wired]
    first_line = _FIRST_LINE + digest([repr(replace(wishes, out=Path())), texts, read])[:12]
    found = (text_of(path) or "").partition("\n")[0].strip()
    if found == first_line:
        print(f"Going on with {path}, which was written for this command.")
        return path
    if path.exists() and not found.startswith(_FIRST_LINE):
        raise InputError(
            f"{path} was not written for this command; run it as `raytuner run {path}`, or choose another --out"
        )
    draft = _with_a_known_batch(draft, on_this_machine)
    if path.exists():
        replace_file(kept := path.with_name(f"job-{digest(text_of(path))[:6]}.yaml"), text_of(path) or "")
        print(f"The command or its files have changed, so the earlier job file is kept as {kept}.")
    replace_file(path, f"{first_line}\n{job_text(draft)}")
    print(findings_text(draft), "", f"Wrote {path}.", *draft.advice, sep="\n")
    return path


def _with_a_known_batch(draft: JobDraft, wishes: Wishes) -> JobDraft:
    """A guessed batch would change the training. One whose name is ambiguous is checked by the first trial."""
    batch = draft.model_cfg["global_batch_size"]
    if not batch.is_guess or draft.does_a_trial_check_the_batch:
        return draft
    problem = "the global batch could not be read from the command"
    question = f"How many samples does one optimizer step take on all GPUs together (perhaps {batch.value})? "
    with contextlib.suppress(EOFError):
        while sys.stdin and sys.stdin.isatty():
            if (answer := input(question).strip()).isdecimal() and int(answer):
                return first_job(replace(wishes, model_cfg=wishes.model_cfg | {"global_batch_size": int(answer)}))
    raise InputError(
        f"{problem}. Add --global-batch-size N before the `--`, with the samples that one optimizer step takes on all "
        "GPUs together"
    )
