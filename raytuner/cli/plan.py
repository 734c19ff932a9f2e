"""`raytuner plan`."""

import argparse
import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from raytuner.build import JobParts, search_engine
from raytuner.cli.job_flags import cost_basis_from_flags, job_from_flags
from raytuner.command.builder import warn_of_unseen_axes
from raytuner.command.difference import command_changes
from raytuner.core.candidate import Candidate, layout_label
from raytuner.core.errors import InputError, counted, logger
from raytuner.core.values import whole_flag
from raytuner.job.schema import Job
from raytuner.preflight import warn_of_contradictions
from raytuner.report.costs import CostBasis
from raytuner.report.plan_view import (
    is_worth_a_change,
    likely_gain,
    search_cost,
    search_cost_sentence,
    show_basis,
    show_diff,
    show_estimates,
    show_likely_gain,
    show_removed_settings,
    show_settings,
    show_space,
)
from raytuner.report.sizing_view import Size, best_size, show_sizes, show_ways_to_fit
from raytuner.report.terminal import make_console
from raytuner.search.engine import SearchEngine
from raytuner.session.options import RESULTS_FOLDER
from raytuner.session.resume import cluster_entry
from raytuner.session.sizing import size_of, ways_to_fit
from raytuner.space.explain import matches, parse_layout, reasons_for_absence
from raytuner.store.files import write_csv


def main(arguments: argparse.Namespace) -> int:
    cost_basis, console = cost_basis_from_flags(arguments), make_console(stderr=arguments.json)
    if arguments.json and arguments.why:
        raise InputError("--why explains a layout in words, so it has no --json; leave one of them out")
    if "," in (arguments.nodes or ""):
        return _compare_sizes(console, arguments, cost_basis)
    parts = JobParts(job_from_flags(arguments)).with_gpus_detected()
    job, engine, builder = parts.job, search_engine(parts, console.print), parts.builder
    if cost_basis.is_given:
        _require_estimates(job)
    for warning in builder.warnings:
        logger.warning("%s", warning)
    warn_of_contradictions(parts)
    if job.command or builder.passed_names:
        warn_of_unseen_axes(builder, engine.space.candidates)
    if arguments.csv:
        write_csv(Path(arguments.csv), [candidate.as_dict() for candidate in engine.space.candidates])
    if arguments.why:
        _explain(console, engine, parts, arguments.why, arguments.top)
    elif arguments.json:
        print(json.dumps(_Plan(engine, parts, arguments.top).as_dict(), indent=2))
    else:
        _Plan(engine, parts, arguments.top).show(console, cost_basis, arguments.rules)
    return 0


class _Plan:
    def __init__(self, engine: SearchEngine, parts: JobParts, top: int) -> None:
        self._engine, self._parts, self._current = engine, parts, engine.phase.current_layout
        self._has_estimates = not (engine.is_probing or engine.space.settings.model.missing)
        if self._has_estimates:
            self._leaders = engine.different_leaders(top)
        else:
            self._leaders = (engine.space.candidates if engine.is_probing else engine.ranked_by_estimate())[:top]
        is_search = not engine.is_probing and engine.settings.name in ("optuna", "grid", "random")
        self._cost = search_cost(engine, parts.limits, parts.batch_reaches_trainer) if is_search else None

    def show(self, console: Console, cost_basis: CostBasis, lists_rules: bool) -> None:
        engine, settings, builder = self._engine, self._parts.speed_settings, self._parts.builder
        if self._has_estimates:
            show_likely_gain(console, engine, self._leaders[0])
        elif engine.is_probing:
            console.print(
                "The first trials probe for the batch size. The search follows, with the batch that they find."
            )
        else:
            start = f" It starts from your {layout_label(self._current)}." if self._current else ""
            console.print(f"The model is not described, so there are no estimates, and trials guide the search.{start}")
        if self._cost:
            console.print(search_cost_sentence(self._cost))
        if self._has_estimates:
            self._show_estimates(console, cost_basis)
        if not engine.is_probing and (settings.searched or settings.left_out):
            show_settings(console, engine, settings, self._leaders[0])
        show_removed_settings(console, [builder.removed_settings(layout) for layout in self._leaders])
        show_space(console, engine, lists_rules)
        if lines := [shlex.join(argv) for c in self._leaders[:2] if (argv := builder.render(c).resolve().argv)]:
            console.print("\nSample commands of trials:")
        for line in dict.fromkeys(lines):
            console.print(f"  {line}", soft_wrap=True)

    def as_dict(self) -> dict[str, Any]:
        """docs/results.md describes the keys."""
        engine, settings = self._engine, self._parts.speed_settings

        def entry(layout: Candidate) -> dict[str, Any]:
            estimate = asdict(engine.estimate(layout)) if self._has_estimates else None
            return {"label": layout_label(layout), "candidate": layout.as_dict(), "estimate": estimate}

        return {
            "current": self._current and entry(self._current),
            "best": [*map(entry, self._leaders)],
            "likely_gain": likely_gain(engine) if self._has_estimates else None,
            "changes": self._changes(),
            "search": self._cost and self._cost._asdict(),
            "settings": {each.name: [option.value for option in each.options] for each in settings.searched},
            "settings_left_out": [
                {"name": each.name, "value": option.value, "remedy": remedy}
                for each, option, remedy in settings.left_out
            ],
            "valid_candidates": len(engine.space.candidates),
            "removed_by_rule": {name: int(count) for name, count in engine.space.tally.removed.items()},
            "cluster": cluster_entry(self._parts.job),
        }

    def _show_estimates(self, console: Console, cost_basis: CostBasis) -> None:
        engine = self._engine
        show_estimates(console, engine, [*dict.fromkeys([*self._leaders, *filter(None, [self._current])])])
        size, knows_memory = best_size(engine), engine.estimator().hardware.memory_mib is not None
        if cost_basis.is_given:
            console.print()
            show_sizes(console, [size], cost_basis, knows_memory)
        if knows_memory and not size.should_fit:
            show_ways_to_fit(console, size.nodes, [*ways_to_fit(self._parts, size.nodes)])
        elif is_worth_a_change(engine) and (changes := self._changes()):
            show_diff(console, changes)

    def _changes(self) -> dict[str, Any] | None:
        """None where there is no command to compare with, or no estimate to go by."""
        builder, job = self._parts.builder, self._parts.job
        if not (self._has_estimates and job.command) or builder.obstacles:
            return None
        folder = RESULTS_FOLDER.absolute() / (job.source.stem if job.source else "job") / "best"
        return command_changes(builder, self._leaders[0], self._current, folder)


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
    if arguments.json:
        print(json.dumps({"sizes": [_size_entry(size, cost_basis) for size in sizes]}, indent=2))
        return 0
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


def _size_entry(size: Size, cost_basis: CostBasis) -> dict[str, Any]:
    entry: dict[str, Any] = {"nodes": size.nodes, "gpus": size.gpus, "problem": size.problem or None}
    if size.layout and size.estimate:
        entry |= {
            "label": layout_label(size.layout),
            "candidate": size.layout.as_dict(),
            "estimate": asdict(size.estimate),
        }
        entry |= {"tokens_per_s": size.tokens_per_s, "training_hours": cost_basis.hours(size.tokens_per_s)}
    return entry


def _require_estimates(job: Job) -> None:
    keys = job.model_cfg
    needed = {
        "hidden_size": keys.hidden_size,
        "seq_length": keys.tokens_per_sample,
        "global_batch_size": keys.global_batch_size,
    }
    if missing := [name for name, value in needed.items() if value is None]:
        raise InputError(f"sizes, days and costs need a number for {' and '.join(missing)} in model_cfg")


def _explain(console: Console, engine: SearchEngine, parts: JobParts, text: str, top: int) -> None:
    settings, rules = engine.space.settings, [*parts.rules.all, *engine.space.narrowing]
    wanted = parse_layout(settings, text)
    if not (found := [candidate for candidate in engine.space.candidates if matches(candidate, wanted)]):
        console.print(f"No candidate has {text}:")
        for reason in reasons_for_absence(settings, rules, wanted):
            console.print(f"  {reason}")
        return
    console.print(f"{counted(len(found), 'valid candidate')} with {text}.")
    places = {candidate: place for place, candidate in enumerate(engine.ranked_by_estimate(), start=1)}
    best, *others = sorted(found, key=lambda candidate: places.get(candidate, len(places) + 1))
    if best in places and not settings.model.missing:
        console.print(f"By estimate, the best of them comes in place {places[best]:,} of {len(places):,}.")
        show_estimates(console, engine, [best, *others][:top])
    show_removed_settings(console, [parts.builder.removed_settings(best)])
