"""`raytuner plan`."""

import argparse
import logging
import shlex
from pathlib import Path

from rich.console import Console

from raytuner.commands.job_flags import job_from_flags
from raytuner.config.settings import cluster_shape, strategy_name
from raytuner.launch.command import CommandBuilder
from raytuner.launch.visibility import warn_of_unseen_axes
from raytuner.report import labels
from raytuner.report.estimates import show_estimates
from raytuner.report.terminal import make_console, print_table
from raytuner.results.history import write_csv
from raytuner.search.state import SearchState
from raytuner.space.explain import matches, parse_layout, reasons_for_absence

logger = logging.getLogger("raytuner")


def main(arguments: argparse.Namespace) -> int:
    search = SearchState(job_from_flags(arguments))
    builder = CommandBuilder(search.job)
    for warning in builder.warnings:
        logger.warning("%s", warning)
    has_command = bool(search.job.command or builder.passed_names())
    if has_command:
        warn_of_unseen_axes(builder, search.space.candidates)
    if arguments.csv:
        write_csv(Path(arguments.csv), [candidate.as_dict() for candidate in search.space.candidates])
    console = make_console()
    if arguments.why:
        _explain(console, search, arguments.why)
        return 0
    _show_space(console, search)
    samples = search.space.candidates
    if search.is_probing:
        console.print("\nThese only probe for the batch size. The search over the axes follows, with the batch found.")
    elif not search.estimator.shape.missing:
        samples = search.best_estimates(arguments.top)
        show_estimates(console, search, samples)
    if search.job.command or builder.run_cmd.entries:
        console.print("\nSample commands:")
        for candidate in samples[:2]:
            console.print(f"  {shlex.join(builder.render(candidate).resolve().argv)}", soft_wrap=True)
    return 0


def _explain(console: Console, search: SearchState, text: str) -> None:
    wanted = parse_layout(search.job, text)
    if not (found := [candidate for candidate in search.space.candidates if matches(candidate, wanted)]):
        console.print(f"No candidate has {text}:")
        for reason in reasons_for_absence(search.job, wanted):
            console.print(f"  {reason}")
        return
    console.print(f"{labels.count(len(found), 'valid candidate')} with {text}.")
    ranked = search.best_estimates(len(search.space.candidates))
    places = {candidate: place for place, candidate in enumerate(ranked, start=1)}
    best = min(found, key=lambda candidate: places.get(candidate, len(places) + 1))
    if best in places and not search.estimator.shape.missing:
        console.print(f"By estimate, the best of them comes in place {places[best]:,} of {len(ranked):,}.")
        show_estimates(console, search, [best])


def _show_space(console: Console, search: SearchState) -> None:
    (nodes, gpus_per_node), tally = cluster_shape(search.job), search.space.tally
    console.print(
        f"{labels.count(len(search.space.candidates), 'valid candidate')} of {tally.total:,} combinations, on "
        f"{labels.count(nodes, 'node')} x {labels.count(gpus_per_node, 'GPU')}; strategy {strategy_name(search.job)}"
    )
    if (distinct := search.ledger.is_distinct.sum()) < len(search.space.candidates):
        console.print(f"Only {distinct:,} of them differ in something that the trainer sees.")
    if tally.removed:
        console.print()
        rows = [[name, f"{count:,}", tally.reasons[name]] for name, count in tally.removed.items()]
        print_table(console, ["rule", "removed", "why"], rows, {1})
