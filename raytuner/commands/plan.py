"""`raytuner plan`."""

import argparse
import logging
import shlex
from pathlib import Path

from raytuner.commands.job_flags import job_from_flags
from raytuner.config.settings import cluster_shape, strategy_name
from raytuner.launch.command import CommandBuilder
from raytuner.launch.visibility import representatives, warn_of_unseen_axes
from raytuner.report import labels
from raytuner.report.terminal import make_console, print_table
from raytuner.results.history import write_csv
from raytuner.search.search import Search

logger = logging.getLogger("raytuner")


def main(arguments: argparse.Namespace) -> int:
    search = Search(job_from_flags(arguments))
    job, candidates, tally = search.job, search.candidates, search._space.tally
    builder = CommandBuilder(job)
    for warning in builder.warnings:
        logger.warning("%s", warning)
    has_command = bool(job.command or builder.run_cmd.entries)
    if has_command:
        warn_of_unseen_axes(builder, candidates)
    if arguments.csv:
        write_csv(Path(arguments.csv), [candidate.as_dict() for candidate in candidates])
    console = make_console()
    nodes, gpus_per_node = cluster_shape(job)
    console.print(
        f"{labels.count(len(candidates), 'valid candidate')} of {tally.total:,} combinations, on "
        f"{labels.count(nodes, 'node')} x {labels.count(gpus_per_node, 'GPU')}; strategy {strategy_name(job)}"
    )
    if search._is_probing:
        console.print("These only probe for the batch size. The search over the axes follows, with the batch found.")
    elif has_command and (distinct := len(set(representatives(builder, candidates)))) < len(candidates):
        console.print(f"Only {distinct:,} of them differ in something that the trainer sees.")
    if tally.removed:
        console.print()
        rows = [[name, f"{count:,}", tally.reasons[name]] for name, count in tally.removed.items()]
        print_table(console, ["rule", "removed", "why"], rows, {1})
    if has_command:
        console.print("\nSample commands:")
        for candidate in dict.fromkeys([candidates[0], candidates[len(candidates) // 2], candidates[-1]]):
            console.print(f"  {shlex.join(builder.render(candidate).resolve().argv)}", soft_wrap=True)
    return 0
