"""What is left of a search's limits on trials, time and GPU time."""

import math
from typing import Any, NamedTuple

from raytuner.job.settings import Limits
from raytuner.results.measurement import Ending, EndReason

_OVERRUN = 1.25
"""A run may take this many times as long as expected."""


class Budget(NamedTuple):
    limits: Limits
    trials: int
    search_s: float
    gpu_time_s: float
    """For which a trial may still hold its GPUs."""

    @classmethod
    def left(cls, limits: Limits, trials: int, elapsed_s: float, gpu_hours: float, gpus: int) -> "Budget":
        gpu_time_s = ((limits.gpu_hours or math.inf) - gpu_hours) * 3600 / gpus
        return cls(limits, trials, (limits.search_s or math.inf) - elapsed_s, gpu_time_s)

    def has_time_for(self, cost_s: Any, reserve_s: float) -> Any:
        return _OVERRUN * (cost_s + reserve_s) <= min(self.search_s, self.gpu_time_s)

    def limit_on(self, cost_s: float, reserve_s: float = 0, reserve_trials: int = 0) -> Ending | None:
        """The limit that forbids a run of this cost, with so much kept back."""
        if self.trials <= reserve_trials:
            return Ending(EndReason.TRIAL_LIMIT, f"the task_limit of {self.limits.trials} trials is reached")
        if self.has_time_for(cost_s, reserve_s):
            return None
        if self.search_s < self.gpu_time_s:
            return Ending(EndReason.TIME_LIMIT, f"the max_search_time of {self.limits.search_s:g} s allows no more")
        return Ending(EndReason.GPU_HOURS, f"the max_gpu_hours of {self.limits.gpu_hours:g} allow no more")
