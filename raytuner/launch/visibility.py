"""Which differences between candidates the trainer can see."""

import logging
from collections.abc import Sequence
from typing import Any

from raytuner.launch.command import CommandBuilder, layout_values
from raytuner.space.candidate import Candidate, recompute_level

logger = logging.getLogger("raytuner")


def varied_axes(candidates: Sequence[Candidate]) -> list[str]:
    first = candidates[0].as_dict()
    varied: set[str] = set()
    for candidate in candidates:
        varied.update(name for name, value in candidate.as_dict().items() if value != first.get(name))
    # A change between an inert spelling and a real value is the doing of the axis that it hangs on.
    if len({c.sharding_stage for c in candidates if c.sharding_degree > 1}) < 2:
        varied.discard("sharding_stage")
    if len({c.recompute_granularity for c in candidates if c.use_recompute}) < 2:
        varied.discard("recompute_granularity")
    return [name for name in first if name in varied]


def unseen_axes(builder: CommandBuilder, candidates: Sequence[Candidate]) -> list[str]:
    passed = builder.passed_names() | {"estimated_dp_degree", "num_gpus", "nodes", "sharding_overlap"}
    if "gradient_accumulation_steps" in passed:
        passed.add("global_batch_size")
    unseen = [name for name in varied_axes(candidates) if name not in passed]
    # Trainers work out their data parallelism from the world size.
    implied = "dp_degree" if "dp_degree" in unseen or "sharding_stage" not in passed else "sharding_degree"
    return [name for name in unseen if name != implied]


def warn_of_unseen_axes(builder: CommandBuilder, candidates: Sequence[Candidate]) -> None:
    for name in unseen_axes(builder, candidates):
        logger.warning(
            "%s is searched but never reaches the trainer; put {%s} in the command or give it a run_cmd entry. "
            "Candidates with the same command are launched once",
            name,
            name,
        )


def representatives(builder: CommandBuilder, candidates: Sequence[Candidate]) -> list[int]:
    """For each candidate, the position of the one that is launched for all that have its command."""
    has_twins = candidates[-1].role == "twin"
    if not has_twins and not unseen_axes(builder, candidates):
        return list(range(len(candidates)))
    passed = sorted(builder.passed_names())
    groups: dict[Any, list[int]] = {}
    for index, candidate in enumerate(candidates):
        values = layout_values(candidate)
        overlap = repr(builder.run_cmd.overlap_edits(candidate))
        seen = (candidate.num_gpus, candidate.role, overlap, *(values[name] for name in passed))
        groups.setdefault(seen, []).append(index)
    chosen = [0] * len(candidates)
    for members in groups.values():
        plainest = min(members, key=lambda index: _distance_from_defaults(candidates[index]))
        for index in members:
            chosen[index] = plainest
    return chosen


def _distance_from_defaults(c: Candidate) -> tuple[int, ...]:
    """A trainer that is not told of a feature leaves it off, so the result is filed under that layout."""
    exempt = sum(count for _, count in c.refined)
    return -c.dp_degree, c.vpp_degree, bool(c.use_recompute), -recompute_level(c), exempt, c.sharding_stage
