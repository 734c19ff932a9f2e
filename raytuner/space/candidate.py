"""One layout."""

from dataclasses import dataclass
from typing import Any

_RECOMPUTE_LEVELS = {"core_attn": 1, "full_attn": 2, "full": 3, None: 3}
NEUTRAL_VALUES: dict[str, Any] = {"cp_degree": 1, "ep_degree": 1, "sequence_parallel": False, "use_recompute": False}
"""What an axis amounts to where it is left blank."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """A value for every axis. Get one from `Search`; read it through `as_dict()` or the axis names.

    An axis that the job does not use is None.
    """

    mp_degree: int = 1
    sharding_degree: int = 1
    pp_degree: int = 1
    dp_degree: int = 1
    sharding_stage: int = 1
    micro_batch_size: int = 1
    vpp_degree: int = 1
    use_recompute: bool | None = None
    recompute_granularity: str | None = None
    cp_degree: int | None = None
    ep_degree: int | None = None
    sequence_parallel: bool | None = None
    custom: tuple[tuple[str, Any], ...] = ()
    refined: tuple[tuple[str, int], ...] = ()
    """For each op, the layers per stage in which it is exempt from recompute."""
    global_batch_size: int = 1
    nodes: int = 1
    role: str = "layout"
    """"layout"; "probe" for the batch size; "replica" and "twin" under dp_estimation."""
    estimated_dp_degree: int | None = None
    sharding_overlap: bool | None = None

    @property
    def num_gpus(self) -> int:
        return self.dp_degree * self.sharding_degree * self.mp_degree * self.pp_degree * (self.cp_degree or 1)

    @property
    def gradient_accumulation_steps(self) -> int:
        return self.global_batch_size // (self.dp_degree * self.sharding_degree * self.micro_batch_size)

    def as_dict(self) -> dict[str, Any]:
        """Axis name to value, in Paddle's column order."""
        axes: dict[str, Any] = {
            "mp_degree": self.mp_degree,
            "sharding_degree": self.sharding_degree,
            "pp_degree": self.pp_degree,
            "dp_degree": self.dp_degree,
            "sharding_stage": self.sharding_stage,
            "micro_batch_size": self.micro_batch_size,
            "vpp_degree": self.vpp_degree,
            "use_recompute": self.use_recompute,
            "recompute_granularity": self.recompute_granularity,
        }
        for name in ("cp_degree", "ep_degree", "sequence_parallel"):
            if (value := getattr(self, name)) is not None:
                axes[name] = value
        axes.update(self.custom)
        axes.update(self.refined)
        if self.role in ("replica", "twin"):
            for name in ("estimated_dp_degree", "num_gpus", "nodes", "global_batch_size", "sharding_overlap"):
                axes[name] = getattr(self, name)
        elif self.role == "probe":
            axes["global_batch_size"] = self.global_batch_size
        return axes


def recompute_level(candidate: Candidate) -> int:
    """0 off, 1 the attention core, 2 the attention block, 3 the whole layer."""
    return _RECOMPUTE_LEVELS[candidate.recompute_granularity] if candidate.use_recompute else 0


def identity(c: Candidate) -> tuple[Any, ...]:
    """Equal for two spellings of one layout: a stage without sharding, a granularity without recompute."""
    return (
        (c.mp_degree, c.sharding_degree, c.pp_degree, c.dp_degree, c.micro_batch_size, c.vpp_degree),
        c.sharding_stage if c.sharding_degree > 1 else None,
        recompute_level(c),
        (c.cp_degree or 1, c.ep_degree or 1, bool(c.sequence_parallel)),
        c.custom,
        c.refined,
        (c.global_batch_size, c.role, c.sharding_overlap),
    )
