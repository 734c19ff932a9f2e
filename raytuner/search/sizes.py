"""The best layout by estimate on one size of cluster."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raytuner.core.candidate import Candidate
from raytuner.search.engine import SearchEngine

if TYPE_CHECKING:
    from raytuner.estimate.estimator import Estimate

_LIKELY = 0.5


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
    return Size(
        settings.cluster.nodes,
        settings.cluster.gpus,
        layout,
        estimate,
        tokens_per_s,
        engine.estimator().step_time_factors(layout),
    )
