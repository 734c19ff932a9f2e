"""What `raytuner plan` shows of cluster sizes: speed, days and cost, each with its range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console

from raytuner.core.candidate import Candidate, layout_label
from raytuner.core.errors import counted
from raytuner.model.description import rounded_count
from raytuner.report import formatting
from raytuner.report.costs import CostBasis
from raytuner.report.terminal import print_table
from raytuner.search.engine import SearchEngine

if TYPE_CHECKING:
    from raytuner.estimate.estimator import Estimate


_LIKELY = 0.5

_NUMBERS_WIDTH = 125


@dataclass(frozen=True)
class Size:
    nodes: int
    gpus: int
    layout: Candidate | None = None
    estimate: "Estimate | None" = None
    tokens_per_s: float = 0
    time_factors: tuple[float, float] = (1, 1)
    """See `Estimator.step_time_factors`."""
    problem: str = ""
    """Why there is no layout."""

    @property
    def should_fit(self) -> bool:
        return self.estimate is not None and self.estimate.chance_to_fit >= _LIKELY


def best_size(engine: SearchEngine) -> Size:
    layout, settings = engine.ranked_by_estimate()[0], engine.space.settings
    estimate = engine.estimate(layout)
    tokens_per_s = layout.global_batch_size * settings.model.tokens / estimate.step_time_s
    factors = engine.estimator().step_time_factors(layout)
    return Size(settings.cluster.nodes, settings.cluster.gpus, layout, estimate, tokens_per_s, factors)


def show_sizes(console: Console, sizes: Sequence[Size], cost_basis: CostBasis, knows_memory: bool) -> None:
    planned = [size for size in sizes if size.layout]
    fitting = [size for size in planned if size.should_fit and knows_memory]
    base = (fitting or planned or sizes)[0]
    rows = [_row(size, base, cost_basis, knows_memory) for size in planned]
    if rows and console.width >= max(len(row["best layout"]) for row in rows) + _NUMBERS_WIDTH * len(rows[0]) // 9:
        numeric = set(range(len(rows[0]))) - {2}
        print_table(console, [*rows[0]], [[*row.values()] for row in rows], numeric)
    else:
        for row in rows:
            size_text = f"{counted(int(row.pop('nodes')), 'node')}, {row.pop('GPUs')} GPUs"
            console.print(f"{size_text}: {row.pop('best layout')}", style="bold")
            console.print("  " + ", ".join(f"{name} {text}" for name, text in row.items()))
    for size in sizes:
        if size.problem:
            console.print(f"On {counted(size.nodes, 'node')}: {size.problem}", style="yellow")
    if not planned:
        return
    console.print(
        "\nA range is meant to hold four times in five, on a healthy cluster. It leaves out restarts and evaluation."
    )
    if len(sizes) > 1:
        console.print(
            f"Scaling is the speed per GPU against that on {counted(base.nodes, 'node')}, at the same global batch."
        )
    if fitting and len(sizes) > 1:
        smallest = fitting[0]
        console.print(
            f"The smallest size that should fit is {counted(smallest.nodes, 'node')} ({smallest.gpus:,} GPUs)."
        )


def show_ways_to_fit(console: Console, nodes: int, ways: Sequence[str]) -> None:
    console.print(f"\nNothing is likely to fit on {counted(nodes, 'node')}.", style="yellow")
    no_way = "No single change that was tried helps; combine more GPUs, sharding, recompute, offload and LoRA."
    console.print("Each of these should make a layout fit:" if ways else no_way)
    for way in ways:
        console.print(f"  {way}")


def _row(size: Size, base: Size, cost_basis: CostBasis, knows_memory: bool) -> dict[str, str]:
    assert size.layout and size.estimate
    shortest, longest = size.time_factors

    def ranged(value: float, spell: Callable[[float], str], is_rate: bool = False) -> str:
        low, high = (value / longest, value / shortest) if is_rate else (value * shortest, value * longest)
        return f"{spell(value)} ({spell(low)} to {spell(high)})"

    row = {
        "nodes": str(size.nodes),
        "GPUs": f"{size.gpus:,}",
        "best layout": layout_label(size.layout),
        "fits": f"{size.estimate.chance_to_fit:.0%}" if knows_memory else "?",
        "tokens/s": ranged(size.tokens_per_s, rounded_count, is_rate=True),
        "MFU": f"{size.estimate.mfu:.0%}",
        "scaling": f"{size.tokens_per_s / size.gpus / (base.tokens_per_s / base.gpus):.0%}",
    }
    if hours := cost_basis.hours(size.tokens_per_s):
        row["days"] = ranged(hours / 24, formatting.rough)
        name, price = ("cost", cost_basis.price) if cost_basis.price else ("GPU-hours", 1)
        row[name] = ranged(hours * size.gpus * price, rounded_count)
    elif cost_basis.price:
        row["cost of 1B tokens"] = ranged(
            1e9 / size.tokens_per_s / 3600 * size.gpus * cost_basis.price, formatting.rough
        )
    return row
