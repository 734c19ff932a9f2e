"""`raytuner plan`."""

import argparse
import logging
import shlex
from pathlib import Path

from rich.console import Console

from raytuner.command.visibility import warn_of_unseen_axes
from raytuner.core.rule import Rule
from raytuner.core.wording import counted
from raytuner.discovery.training import warn_of_contradictions
from raytuner.report.plan_view import show_estimates, show_space
from raytuner.report.terminal import make_console
from raytuner.search.engine import SearchEngine
from raytuner.space.explain import matches, parse_layout, reasons_for_absence
from raytuner.store.history_csv import write_csv
from raytuner.subcommands.job_flags import job_from_flags
from raytuner.wiring.command_setup import command_builder
from raytuner.wiring.search_setup import rule_book, search_engine, with_gpus_detected

logger = logging.getLogger("raytuner")


def main(arguments: argparse.Namespace) -> int:
    job = with_gpus_detected(job_from_flags(arguments))
    engine, builder = search_engine(job), command_builder(job)
    settings, samples = engine.space.settings, engine.space.candidates
    for warning in builder.warnings:
        logger.warning("%s", warning)
    warn_of_contradictions(job)
    if job.command or builder.passed_names:
        warn_of_unseen_axes(builder, engine.space.candidates)
    if arguments.csv:
        write_csv(Path(arguments.csv), [candidate.as_dict() for candidate in engine.space.candidates])
    console = make_console()
    if arguments.why:
        _explain(console, engine, [*rule_book(job, settings).all, *engine.space.narrowing], arguments.why)
        return 0
    show_space(console, engine)
    if engine.is_probing:
        console.print("\nThese only probe for the batch size. The search over the axes follows, with the batch found.")
    elif not engine.estimator().model.missing:
        samples = engine.different_leaders(arguments.top)
        show_estimates(console, engine, samples)
    if lines := [shlex.join(argv) for c in samples[:2] if (argv := builder.render(c).resolve().argv)]:
        console.print("\nSample commands:")
        for line in lines:
            console.print(f"  {line}", soft_wrap=True)
    return 0


def _explain(console: Console, engine: SearchEngine, rules: list[Rule], text: str) -> None:
    settings = engine.space.settings
    wanted = parse_layout(settings, text)
    if not (found := [candidate for candidate in engine.space.candidates if matches(candidate, wanted)]):
        console.print(f"No candidate has {text}:")
        for reason in reasons_for_absence(settings, rules, wanted):
            console.print(f"  {reason}")
        return
    console.print(f"{counted(len(found), 'valid candidate')} with {text}.")
    places = {candidate: place for place, candidate in enumerate(engine.ranked_by_estimate(), start=1)}
    best = min(found, key=lambda candidate: places.get(candidate, len(places) + 1))
    if best in places and not settings.model.missing:
        console.print(f"By estimate, the best of them comes in place {places[best]:,} of {len(places):,}.")
        show_estimates(console, engine, [best])
