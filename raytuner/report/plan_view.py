"""What `raytuner plan` shows: the space, and the estimates for its best layouts."""

import math

from rich.console import Console

from raytuner.core.candidate import Candidate, layout_label
from raytuner.core.errors import counted
from raytuner.core.speed_setting import Option, Setting, value_text
from raytuner.estimate.estimator import Estimate
from raytuner.job.settings import ChosenSettings, Limits
from raytuner.model.description import model_size
from raytuner.report import formatting
from raytuner.report.costs import payback
from raytuner.report.terminal import print_table
from raytuner.search.engine import SearchEngine
from raytuner.search.run_costs import USUAL_LAUNCH_S, likely_search_s

_MEMORY_HEADERS = {
    "weights": "wts",
    "gradients": "grads",
    "optimizer": "optim",
    "activations": "activ",
    "logits": "logits",
    "workspace": "work",
}
_NUMBERS_WIDTH = 96


def show_space(console: Console, engine: SearchEngine) -> None:
    cluster, tally, count = engine.space.settings.cluster, engine.space.tally, len(engine.space.candidates)
    console.print(
        f"{counted(count, 'valid candidate')} of {tally.total:,} combinations, on "
        f"{counted(cluster.nodes, 'node')} x {counted(cluster.gpus_per_node, 'GPU')}; strategy {engine.settings.name}"
    )
    if (distinct := engine.availability.is_distinct.sum()) < count:
        console.print(f"Only {distinct:,} of them differ in something that the trainer sees.")
    if tally.removed:
        console.print()
        rows = [[name, f"{removed:,}", tally.reasons[name]] for name, removed in tally.removed.items()]
        print_table(console, ["rule", "removed", "why"], rows, {1})


def show_search_cost(console: Console, engine: SearchEngine, limits: Limits, may_shorten: bool) -> None:
    runs, seconds = likely_search_s(engine, limits, may_shorten)
    gpus, current = engine.space.settings.cluster.gpus, engine.phase.current_layout
    gpu_hours = min(seconds * gpus / 3600, limits.gpu_hours or math.inf, (limits.search_s or math.inf) * gpus / 3600)
    text = (
        f"A search should take about {formatting.rough(gpu_hours)} GPU-hours: some {counted(runs, 'run')} in "
        f"{formatting.rough(gpu_hours / gpus * 60)} minutes, if a launch takes {USUAL_LAUNCH_S:g} s."
    )
    if current:
        best_s, current_s = (engine.estimate(each).step_time_s for each in (engine.ranked_by_estimate()[0], current))
        text += payback(gpu_hours, gpus, best_s / current_s) or " By the estimates, it may find nothing faster."
    console.print(f"\n{text}")


def show_basis(console: Console, engine: SearchEngine) -> None:
    """What the estimates rest on."""
    estimator = engine.estimator()
    hardware, name = estimator.hardware, engine.space.settings.cluster.gpu_name
    gpu = name if hardware.is_known else f"{name or 'an unnamed GPU'} (taken to be as fast as an A100; set gpu_name)"
    size = formatting.memory(hardware.memory_mib) or "unknown memory (set gpu_memory_gib)"
    console.print(f"\nThe model has {model_size(estimator.model)}.")
    if unmodelled := estimator.model.unmodelled:
        # init names the model's type where no other key explains a difference in size.
        what = "all its weights" if unmodelled == ("model_type",) else f"its {', '.join(unmodelled)}"
        console.print(f"The estimates do not account for {what}.", style="yellow")
    basis = "They build on the earlier results." if engine.history.from_elsewhere else "They are unmeasured."
    console.print(f"Estimates for {gpu}, with {size}. {basis}")


def show_estimates(console: Console, engine: SearchEngine, ranked: list[Candidate]) -> None:
    show_basis(console, engine)
    estimator = engine.estimator()
    estimates, hardware = [estimator.estimate(candidate) for candidate in ranked], estimator.hardware
    unit, unit_mib = ("GiB", 1024) if estimates[0].memory_mib >= 2048 else ("MiB", 1)
    rows = [
        [
            layout_label(candidate),
            f"{estimate.step_time_s:.3g}",
            f"{candidate.global_batch_size * estimator.model.tokens / estimate.step_time_s / candidate.num_gpus:,.0f}",
            f"{estimate.mfu:.0%}",
            f"{estimate.chance_to_fit:.0%}" if hardware.memory_mib else "?",
            f"{estimate.memory_mib / unit_mib:.1f}",
            *(f"{estimate.memory_parts_mib[part] / unit_mib:.1f}" for part in _MEMORY_HEADERS),
        ]
        for candidate, estimate in zip(ranked, estimates)
    ]
    headers = ["layout", "s/step", "tok/s/GPU", "MFU", "fits", unit, *_MEMORY_HEADERS.values()]
    if console.width >= max(len(row[0]) for row in rows) + _NUMBERS_WIDTH:
        print_table(console, headers, rows, set(range(1, len(headers))))
    else:
        for label, seconds, tokens, mfu, fits, total, *parts in rows:
            console.print(label, style="bold")
            console.print(f"  {seconds} s/step, {tokens} tok/s/GPU, MFU {mfu}, {total} {unit}, fits: {fits}")
            console.print(
                "  " + ", ".join(f"{name} {size}" for name, size in zip(_MEMORY_HEADERS.values(), parts)), style="dim"
            )
    console.print(f"\nThe first one's step: {describe_time(estimates[0])}")


def show_settings(console: Console, engine: SearchEngine, chosen: ChosenSettings, layout: Candidate) -> None:
    """Each effect is estimated for `layout`."""

    def row(setting: Setting, option: Option, note: str) -> str:
        speed, freed_mib = engine.estimator().effect_of(layout, setting, option)
        effects = [f"about {abs(speed - 1):.0%} {'faster' if speed > 1 else 'slower'}"] * (abs(speed - 1) >= 0.01)
        if abs(freed_mib) >= 512 and not engine.estimator().model.missing:
            effects.append(f"{formatting.memory(abs(freed_mib))} {'less' if freed_mib > 0 else 'more'}")
        effect = "only if the steps wait for data" if setting.hides_data_wait else ", and ".join(effects)
        return f"  {setting.name}={value_text(option.value)}: " + ": ".join(
            filter(None, [note, effect or "its effect is not known"])
        )

    if tried := [(each, option) for each in engine.space.free_settings for option in each.options[1:]]:
        own = ", ".join(f"{each.name}={value_text(each.reference.value)}" for each in engine.space.free_settings)
        console.print(f"\nThe search also tries these settings, against your own ({own}):", soft_wrap=True)
    for setting, option in tried:
        console.print(row(setting, option, ""), soft_wrap=True)
    if chosen.left_out:
        console.print("\nThese settings are left out. Each line says what would unlock it:")
    for setting, option, remedy in chosen.left_out:
        console.print(row(setting, option, remedy), soft_wrap=True)


def describe_time(estimate: Estimate) -> str:
    shares = {name: seconds / estimate.step_time_s for name, seconds in estimate.step_time_parts_s.items()}
    return ", ".join(f"{name.replace('_', ' ')} {share:.0%}" for name, share in shares.items() if share >= 0.005)


def show_removed_settings(console: Console, removed: list[list[str]]) -> None:
    """`removed` has the settings that each of the layouts shown takes out of the user's command."""
    by_rows: dict[tuple[int, ...], list[str]] = {}
    for name in dict.fromkeys(name for names in removed for name in names):
        by_rows.setdefault(tuple(row for row, names in enumerate(removed, start=1) if name in names), []).append(name)
    if by_rows:
        console.print("\nA setting of your command is removed where a layout replaces it or cannot have it:")
    for rows, names in by_rows.items():
        where = (
            "every layout shown" if len(rows) == len(removed) else f"layout {', '.join(map(str, rows))} of those shown"
        )
        console.print(f"  {', '.join(names)}: removed in {where}", soft_wrap=True)
