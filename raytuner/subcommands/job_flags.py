"""The job that `run` and `plan` are given: a file, with the flags laid over it."""

import argparse
from typing import Any

from raytuner.core.errors import InputError
from raytuner.core.values import whole_flag
from raytuner.job.documents import parse_yaml
from raytuner.job.schema import Job
from raytuner.wiring.loading import load_job


def flag_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for assignment in arguments.set:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise InputError(f"--set {assignment}: expected KEY=VALUE, as in --set task_limit=20")
        # Anything but a list or an object stays text, unless it is a plain word or number.
        is_yaml = text.startswith(("[", "{")) or text.replace(".", "").replace("-", "").isalnum()
        overrides[key.strip()] = parse_yaml(text, f"--set {key}") if is_yaml and not key.startswith("env.") else text
    if arguments.nodes is not None:
        overrides["nodes"] = whole_flag("--nodes", arguments.nodes)
    if arguments.gpus_per_node is not None:
        overrides["gpus_per_node"] = whole_flag("--gpus-per-node", arguments.gpus_per_node)
    if arguments.search:
        overrides["search_algo.name"] = arguments.search
    if arguments.command:
        overrides["command"] = arguments.command
    return overrides


def job_from_flags(arguments: argparse.Namespace) -> Job:
    return load_job(arguments.job, flag_overrides(arguments))
