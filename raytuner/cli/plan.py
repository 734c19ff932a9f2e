"""`raytuner plan`."""

import argparse
import shlex
from pathlib import Path

from rich.console import Console

from raytuner.build import JobParts, search_engine
from raytuner.cli.job_flags import cost_basis_from_flags, job_from_flags
from raytuner.command.builder import warn_of_unseen_axes
from raytuner.core.errors import InputError, counted, logger
from raytuner.core.values import whole_flag
from raytuner.job.schema import Job
from raytuner.preflight import warn_of_contradictions
from raytuner.report.costs import CostBasis
from raytuner.report.plan_view import (
    show_basis,
    show_estimates,
    show_removed_settings,
    show_search_cost,
    show_settings,
    show_space,
)
from raytuner.report.sizing_view import best_size, show_sizes, show_ways_to_fit
from raytuner.report.terminal import make_console
from raytuner.search.engine import SearchEngine
from raytuner.session.sizing import size_of, ways_to_fit
from raytuner.space.explain import matches, parse_layout, reasons_for_absence
from raytuner.store.files import write_csv


def main(arguments: argparse.Namespace) -> int:
    cost_basis, console = cost_basis_from_flags(arguments), make_console()
    if "," in (arguments.nodes or ""):
        return _compare_sizes(console, arguments, cost_basis)
    parts = JobParts(job_from_flags(arguments)).with_gpus_detected()
    job, engine, builder = parts.job, search_engine(parts, console.print), parts.builder
    if cost_basis.is_given:
        _require_estimates(job)
    samples = engine.space.candidates
    for warning in builder.warnings:
        logger.warning("%s", warning)
    warn_of_contradictions(parts)
    if job.command or builder.passed_names:
        warn_of_unseen_axes(builder, engine.space.candidates)
    if arguments.csv:
        write_csv(Path(arguments.csv), [candidate.as_dict() for candidate in engine.space.candidates])
    if arguments.why:
        _explain(console, engine, parts, arguments.why)
        return 0
    show_space(console, engine)
    if engine.is_probing:
        console.print("\nThese only probe for the batch size. The search over the axes follows, with the batch found.")
    elif not engine.estimator().model.missing:
        samples = engine.different_leaders(arguments.top)
        show_estimates(console, engine, samples)
        size, knows_memory = best_size(engine), engine.estimator().hardware.memory_mib is not None
        if cost_basis.is_given:
            console.print()
            show_sizes(console, [size], cost_basis, knows_memory)
        if engine.settings.name in ("optuna", "grid", "random"):
            show_search_cost(console, engine, parts.limits, parts.batch_reaches_trainer)
        if knows_memory and not size.should_fit:
            show_ways_to_fit(console, size.nodes, [*ways_to_fit(parts, size.nodes)])
    else:
        samples = [*filter(None, [engine.phase.current_layout]), *engine.ranked_by_estimate()[:2]]
        console.print(
            "\nThe model is not described, so there are no estimates. The trials' speed and memory guide the search."
        )
    if not engine.is_probing and (parts.speed_settings.searched or parts.speed_settings.left_out):
        show_settings(console, engine, parts.speed_settings, samples[0])
    show_removed_settings(console, [builder.removed_settings(layout) for layout in samples[: arguments.top]])
    if lines := [shlex.join(argv) for c in samples[:2] if (argv := builder.render(c).resolve().argv)]:
        console.print("\nSample commands:")
        for line in lines:
            console.print(f"  {line}", soft_wrap=True)
    return 0


def _compare_sizes(console: Console, arguments: argparse.Namespace, cost_basis: CostBasis) -> int:
    if arguments.why or arguments.csv:
        raise InputError("--why and --csv are for one size; give --nodes a single number")
    counts = sorted({whole_flag("--nodes", text) for text in arguments.nodes.split(",") if text.strip()})
    if not counts:
        raise InputError("--nodes: expected numbers, as in --nodes 1,2,4,8")
    parts = JobParts(job_from_flags(argparse.Namespace(**vars(arguments) | {"nodes": None}))).with_gpus_detected()
    _require_estimates(parts.job)
    warn_of_contradictions(parts)
    sizes = [size_of(parts, nodes) for nodes in counts]
    # Where no size has a layout, this raises the error of the first.
    nodes = next((size.nodes for size in sizes if size.layout), counts[0])
    engine = search_engine(parts.changed(nodes=nodes, current_layout={}), console.print)
    show_basis(console, engine)
    knows_memory = engine.estimator().hardware.memory_mib is not None
    show_sizes(console, sizes, cost_basis, knows_memory)
    if knows_memory and not any(size.should_fit for size in sizes):
        largest = max(size.nodes for size in sizes if size.layout)
        show_ways_to_fit(console, largest, [*ways_to_fit(parts, largest)])
    return 0


def _require_estimates(job: Job) -> None:
    keys = job.model_cfg
    needed = {
        "hidden_size": keys.hidden_size,
        "seq_length": keys.tokens_per_sample,
        "global_batch_size": keys.global_batch_size,
    }
    if missing := [name for name, value in needed.items() if value is None]:
        raise InputError(f"sizes, days and costs need a number for {' and '.join(missing)} in model_cfg")


def _explain(console: Console, engine: SearchEngine, parts: JobParts, text: str) -> None:
    settings, rules = engine.space.settings, [*parts.rules.all, *engine.space.narrowing]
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
    show_removed_settings(console, [parts.builder.removed_settings(best)])
