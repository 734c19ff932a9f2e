"""`raytuner init`: a first job file, from the command that the user trains with today."""

import argparse
import json
import shlex
from pathlib import Path

from raytuner.command.containers import srun_line
from raytuner.core.documents import parse_yaml
from raytuner.core.errors import InputError, counted
from raytuner.core.values import whole_flag
from raytuner.init.first_job import Wishes, first_job
from raytuner.init.job_draft import findings_text, job_text
from raytuner.job.schema import SHIPPED_SCHEMA
from raytuner.store.files import replace_file


def main(arguments: argparse.Namespace) -> int:
    out = Path(arguments.out)
    if out.exists():
        raise InputError(f"{out} exists already; remove it, or choose another --out")
    if not arguments.command and (arguments.run_script or not arguments.model):
        raise InputError(
            "end the line with the command that you train with, as in `raytuner init -- torchrun train.py`"
        )
    job = first_job(wishes_from_flags(arguments, out))
    text = job_text(job)
    if out.suffix == ".json":
        text = json.dumps({"$schema": SHIPPED_SCHEMA.as_uri(), **parse_yaml(text, str(out))}, indent=2) + "\n"
    replace_file(out, text)
    print(f"{findings_text(job)}\n\nWrote {out}: {counted(job.layouts, 'valid layout')}.")
    for advice in job.advice:
        print(advice)
    name = shlex.quote(str(out))
    print(f"  raytuner plan {name}    # what should fit and be fastest")
    if options := job.trainer.get("srun_options"):
        print("Install raytuner in the container. Then measure on all nodes of an allocation:")
        print(f"  {srun_line(options, str(out))}")
    else:
        print(f"  raytuner run {name}     # measure it")
    return 0


def wishes_from_flags(arguments: argparse.Namespace, out: Path) -> Wishes:
    sizes = {key: getattr(arguments, key) for key in ("nodes", "gpus_per_node")}
    return Wishes(
        command=arguments.command,
        out=out,
        runs_script=arguments.run_script,
        framework=arguments.framework,
        model=arguments.model,
        gpu_name=(arguments.gpu_name or "").strip() or None,
        cluster={key: whole_flag(f"--{key.replace('_', '-')}", text) for key, text in sizes.items() if text},
        model_cfg={key: value for key in ("global_batch_size", "seq_length") if (value := getattr(arguments, key))},
    )
