"""What `raytuner plan` shows: the likely gain, the cost of a search, the best layouts, and the space."""

import math
from typing import Any, NamedTuple

from rich.console import Console

from raytuner.core.candidate import Candidate, layout_label
from raytuner.core.errors import counted
from raytuner.core.speed_setting import Option, Setting, value_text
from raytuner.estimate.estimator import Estimate
from raytuner.job.settings import ChosenSettings, Limits
from raytuner.model.description import model_size
from raytuner.report import formatting
from raytuner.report.answer import diff_lines
from raytuner.report.costs import payback, payback_hours
from raytuner.report.terminal import DIFF_STYLES, print_table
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
_NUMBERS_WIDTH, _PARTS_WIDTH = 50, 54
_SMALLEST_GAIN = 0.02


def show_space(console: Console, engine: SearchEngine, lists_rules: bool) -> None:
    cluster, tally, count = engine.space.settings.cluster, engine.space.tally, len(engine.space.candidates)
    console.print(
        f"\n{counted(count, 'valid candidate')} of {tally.total:,} combinations, on "
        f"{counted(cluster.nodes, 'node')} x {counted(cluster.gpus_per_node, 'GPU')}; strategy {engine.settings.name}"
    )
    if (distinct := engine.availability.is_distinct.sum()) < count:
        console.print(f"Only {distinct:,} of them differ in something that the trainer sees.")
    if tally.removed and not lists_rules:
        console.print('--rules lists what removed the others, and --why "mp2 mbs4" explains one layout.')
    elif tally.removed:
        console.print()
        rows = [[name, f"{removed:,}", tally.reasons[name]] for name, removed in tally.removed.items()]
        print_table(console, ["rule", "removed", "why"], rows, {1})


class SearchCost(NamedTuple):
    runs: int
    gpu_hours: float | None = None
    """None for a model that has no estimates."""
    minutes: float | None = None
    payback_hours: float | None = None


def search_cost(engine: SearchEngine, limits: Limits, may_shorten: bool) -> SearchCost:
    runs, seconds = likely_search_s(engine, limits, may_shorten)
    gpus = engine.space.settings.cluster.gpus
    if engine.space.settings.model.missing:
        return SearchCost(runs)
    gpu_hours = min(seconds * gpus / 3600, limits.gpu_hours or math.inf, (limits.search_s or math.inf) * gpus / 3600)
    hours = payback_hours(gpu_hours, gpus, 1 / (1 + (likely_gain(engine) or 0)))
    return SearchCost(runs, gpu_hours, gpu_hours / gpus * 60, hours)


def search_cost_sentence(cost: SearchCost, on_cpu: bool = False) -> str:
    """The estimates are those of a GPU, so they say nothing of the time on a CPU."""
    if on_cpu or cost.gpu_hours is None or cost.minutes is None:
        return f"A search should take some {counted(cost.runs, 'run')}, each of one launch and a few steps."
    return (
        f"A search should take about {formatting.rough(cost.gpu_hours)} GPU-hours: some {counted(cost.runs, 'run')} in "
        f"{formatting.rough(cost.minutes)} minutes, if a launch takes {USUAL_LAUNCH_S:g} s."
        f"{payback(cost.payback_hours)}"
    )


def likely_gain(engine: SearchEngine) -> float | None:
    """Of the best layout by estimate over the user's current one, under the user's own settings."""
    if (current := engine.phase.current_layout) is None or engine.space.settings.model.missing:
        return None
    return engine.estimate(current).step_time_s / engine.estimate(engine.ranked_by_estimate()[0]).step_time_s - 1


def is_worth_a_change(engine: SearchEngine) -> bool:
    """Unless the user's own layout should fit, and is about as fast as any."""
    if (current := engine.phase.current_layout) is None or (likely_gain(engine) or 0) >= _SMALLEST_GAIN:
        return True
    return bool(engine.estimator().hardware.memory_mib) and engine.estimate(current).chance_to_fit < 0.5


def show_likely_gain(console: Console, engine: SearchEngine, best: Candidate) -> None:
    current, gain = engine.phase.current_layout, likely_gain(engine)
    if current is None or gain is None:
        text = f"The likely best layout is {layout_label(best)}. Add `current_layout` to see its gain."
    elif gain >= _SMALLEST_GAIN:
        size = f"{gain:.0%} faster than" if gain < 1 else f"{1 + gain:.1f} times as fast as"
        text = f"{layout_label(best)} should be about {size} your {layout_label(current)}."
    elif is_worth_a_change(engine):
        text = f"Your {layout_label(current)} may not fit. The likely best layout is {layout_label(best)}."
    else:
        text = f"By the estimates, no layout is clearly faster than your {layout_label(current)}."
    more = " Speed settings may gain more." * bool(engine.space.free_settings)
    console.print(text + more, style="bold")


def show_diff(console: Console, changes: dict[str, Any]) -> None:
    if lines := [*diff_lines(changes)]:
        console.print("\nThe likely best layout would change your command like this:")
    for line in lines:
        console.print(f"  {line}", style=DIFF_STYLES.get(line[0]), soft_wrap=True)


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
    """The user's current layout is marked. On a narrow terminal, only the first layout's memory is split up."""
    show_basis(console, engine)
    estimator, current = engine.estimator(), engine.phase.current_layout
    estimates, hardware = [estimator.estimate(candidate) for candidate in ranked], estimator.hardware
    unit, unit_mib = ("GiB", 1024) if estimates[0].memory_mib >= 2048 else ("MiB", 1)
    labels = [layout_label(candidate) + " (yours)" * (candidate == current) for candidate in ranked]
    spare_width = console.width - max(map(len, labels)) - _NUMBERS_WIDTH
    rows = []
    for label, candidate, estimate in zip(labels, ranked, estimates):
        tokens_per_s = candidate.global_batch_size * estimator.model.tokens / estimate.step_time_s
        row = {"layout": label, "s/step": f"{estimate.step_time_s:.3g}"}
        row |= {"tok/s/GPU": f"{tokens_per_s / candidate.num_gpus:,.0f}", "MFU": f"{estimate.mfu:.0%}"}
        row["fits"] = f"{estimate.chance_to_fit:.0%}" if hardware.memory_mib else "?"
        row[unit] = f"{estimate.memory_mib / unit_mib:.1f}"
        if spare_width >= _PARTS_WIDTH:
            row |= {name: f"{estimate.memory_parts_mib[part] / unit_mib:.1f}" for part, name in _MEMORY_HEADERS.items()}
        if current:
            row["gain"] = f"{estimator.estimate(current).step_time_s / estimate.step_time_s - 1:+.0%}" * (
                candidate != current
            )
        rows.append(row)
    print_table(console, [*rows[0]], [[*row.values()] for row in rows], set(range(1, len(rows[0]))))
    console.print(f"\nThe first one's step: {describe_time(estimates[0])}")
    if spare_width < _PARTS_WIDTH:
        parts = (f"{part} {estimates[0].memory_parts_mib[part] / unit_mib:.1f}" for part in _MEMORY_HEADERS)
        console.print(f"Its memory in {unit}: {', '.join(parts)}")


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
