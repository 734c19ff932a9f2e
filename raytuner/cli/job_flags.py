"""The job that `run` and `plan` are given: a file, with the flags laid over it."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raytuner.api import load_job
from raytuner.core.documents import parse_yaml
from raytuner.core.errors import InputError
from raytuner.core.values import whole_flag
from raytuner.job.schema import Job
from raytuner.report.costs import CostBasis, parse_price, parse_tokens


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
    if arguments.gpu_name:
        overrides["gpu_name"] = arguments.gpu_name
    if arguments.search:
        overrides["search_algo.name"] = arguments.search
    if arguments.command:
        overrides["command"] = arguments.command
    return overrides


def job_from_flags(arguments: argparse.Namespace) -> Job:
    job = load_job(arguments.job, flag_overrides(arguments))
    if missing := [name for name in arguments.earlier if not os.path.exists(Path(name).expanduser())]:  # noqa: PTH110
        raise InputError(f"--from: {missing[0]!r} does not exist; give an output folder or a CSV file")
    paths = [str(Path(name).expanduser().absolute()) for name in arguments.earlier]
    return job.model_copy(update={"earlier_results": (*job.earlier_results, *paths)}) if paths else job


def cost_basis_from_flags(arguments: argparse.Namespace) -> CostBasis:
    def parsed(flag: str, text: str | None, parse: Callable[[str], float]) -> float | None:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise InputError(f"{flag}: {error}") from None

    return CostBasis(
        parsed("--tokens", arguments.tokens, parse_tokens), parsed("--price", arguments.price, parse_price)
    )
