"""Days and money: the length and the price of the real training, what a search cost, and what its winner saves."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from raytuner.core.errors import brief
from raytuner.core.values import parse_cell_number
from raytuner.model.description import rounded_count
from raytuner.report.formatting import rough
from raytuner.results.history import History, Standing
from raytuner.store.entries import RunEntry

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_WORDS = {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_SMALLEST_SAVING = 0.01
_MOST_TOKENS, _HIGHEST_PRICE = 1e21, 1e9


@dataclass(frozen=True)
class CostBasis:
    tokens: float | None = None
    price: float | None = None
    """Of one GPU for one hour."""

    @property
    def is_given(self) -> bool:
        return bool(self.tokens or self.price)

    def hours(self, tokens_per_s: float) -> float | None:
        return self.tokens / tokens_per_s / 3600 if self.tokens else None


def parse_tokens(text: str) -> float:
    match = re.fullmatch(r"(.*?)\s*([a-z]*)", text.strip().lower(), re.DOTALL)
    assert match
    try:
        tokens = parse_cell_number(match[1], decimal_comma=False) * ({"": 1} | _SUFFIXES | _WORDS)[match[2]]
    except (ValueError, KeyError):
        tokens = 0
    if not 1 <= tokens <= _MOST_TOKENS:
        raise ValueError(f"expected a number of tokens such as 500M, 300B, 15T or 1.5e12, got {brief(text)}")
    return tokens


def parse_price(text: str) -> float:
    try:
        price = parse_cell_number(text.strip("$\u20ac\u00a3\u00a5 "), decimal_comma=False)
    except ValueError:
        price = 0
    if not 0 < price <= _HIGHEST_PRICE:
        raise ValueError(f"expected the price of one GPU-hour as a number above 0, such as 2.5, got {brief(text)}")
    return price


def cost_sentences(history: History, run: RunEntry) -> Iterator[str]:
    cost_basis = CostBasis(run.training_tokens, run.gpu_hour_price)

    def spent(gpu_hours: float) -> str:
        return f"{rough(gpu_hours)} GPU-hours" + (
            f", which cost {rough(gpu_hours * cost_basis.price)}" if cost_basis.price else ""
        )

    yield f"The search's trials took {spent(history.gpu_hours)}.{payback(payback_of_search(history))}"
    if not (cost_basis.tokens and history.contenders()) or run.conversion:
        return
    winner = history.contenders()[0]
    if (hours := _training_hours(history, winner, cost_basis)) is None:
        yield (
            f"The length of the training is not known: that needs model_cfg.seq_length, and a metric whose name gives "
            f"its unit, as tokens_per_second does. The name here is {run.metric!r}."
        )
        return
    gpus = winner.layout.num_gpus
    tokens = rounded_count(cost_basis.tokens)
    yield f"Training on {tokens} tokens should take {rough(hours / 24)} days, or {spent(hours * gpus)}."
    current = next((each for each in history.standings() if each.layout.as_dict() == run.current_layout), None)
    if current and current.layout == winner.layout:
        yield "Your current layout is the winner, so there is nothing to save."
    elif current and (before := _training_hours(history, current, cost_basis)):
        verb, saved = "saves" if before >= hours else "takes a further", abs(before - hours)
        yield f"Against your current layout, the winner {verb} {rough(saved / 24)} days, or {spent(saved * gpus)}."
    elif current:
        yield "Your current layout did not run, so there is no saving to state."
    else:
        yield "With a current_layout in the job, this would also say what the winner saves."


def payback_hours(gpu_hours: float, gpus: int, time_share: float) -> float | None:
    """Of training. `time_share` is the winner's step time over that of the user's current layout."""
    return None if time_share > 1 - _SMALLEST_SAVING else gpu_hours / gpus / (1 - time_share)


def payback(hours: float | None) -> str:
    if hours is None:
        return ""
    span = f"{rough(hours)} hours" if hours >= 1 else f"{rough(hours * 60)} minutes"
    return f" Against your current layout, that is paid back after {span} of training."


def payback_of_search(history: History) -> float | None:
    current = next((each for each in history.ranking() if each.layout.as_dict() == history.current_layout), None)
    if not (current and (winners := history.contenders())):
        return None
    slowdown = history.objective.metric.slowdown(winners[0].metric or 0, current.metric or 0)
    return payback_hours(history.gpu_hours, current.layout.num_gpus, math.exp(slowdown))


def _training_hours(history: History, standing: Standing, cost_basis: CostBasis) -> float | None:
    model = standing.deciding.trial.model
    step_s = history.objective.metric.seconds_per_step(standing.metric, standing.layout, model)
    if step_s is None or model is None or "seq_length" in model.missing:
        return None
    return cost_basis.hours(standing.layout.global_batch_size * model.tokens / step_s)
