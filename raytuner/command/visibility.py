"""Which differences between candidates the trainer can see."""

from collections.abc import Sequence
from typing import Any

from raytuner.command.builder import CommandBuilder
from raytuner.command.placeholders import layout_values
from raytuner.core.axis_table import AXES, AXIS_BY_NAME, built_in_axis, is_inert
from raytuner.core.candidate import Candidate
from raytuner.core.errors import logger


def _varied_axes(candidates: Sequence[Candidate], passed: set[str]) -> list[str]:
    def is_varied(name: str) -> bool:
        if (axis := built_in_axis(name, candidates[0])) is None:
            return any(candidate.as_dict()[name] != first[name] for candidate in candidates)
        # An axis that is inert in some layouts varies only if its value differs among the others.
        values = (getattr(candidate, name) for candidate in candidates if not is_inert(axis, candidate))
        one = next(values, None)
        return any(value != one for value in values)

    first = candidates[0].as_dict()
    return [name for name in first if name not in passed and is_varied(name)]


def unseen_axes(builder: CommandBuilder, candidates: Sequence[Candidate]) -> list[str]:
    passed = builder.passed_names | {"estimated_dp_degree", "num_gpus", "nodes", "sharding_overlap"}
    if "gradient_accumulation_steps" in passed:
        passed.add("global_batch_size")
    unseen = _varied_axes(candidates, passed)
    # Trainers work out their data parallelism from the world size.
    implied = "dp_degree" if "dp_degree" in unseen or "sharding_stage" not in passed else "sharding_degree"
    return [name for name in unseen if name != implied]


def warn_of_unseen_axes(builder: CommandBuilder, candidates: Sequence[Candidate]) -> None:
    for name in unseen_axes(builder, candidates):
        logger.warning(
            f"{name} is searched but never reaches the trainer; put {{{name}}} in the command or give it a run_cmd "
            "entry. Candidates with the same command are launched once"
        )


def representatives(builder: CommandBuilder, candidates: Sequence[Candidate]) -> list[int]:
    """Of candidates that give the same command, only one is launched. This gives its position for each candidate."""
    has_twins = candidates[-1].role == "twin"
    if not has_twins and not unseen_axes(builder, candidates):
        return list(range(len(candidates)))
    passed = sorted(builder.passed_names)
    groups: dict[Any, list[int]] = {}
    for index, candidate in enumerate(candidates):
        values = layout_values(candidate)
        variants = tuple(editor.variant(candidate) for editor in builder.editors)
        seen = (candidate.num_gpus, candidate.role, variants, *(values[name] for name in passed))
        groups.setdefault(seen, []).append(index)
    chosen = [0] * len(candidates)
    for members in groups.values():
        plainest = min(members, key=lambda index: _distance_from_defaults(candidates[index]))
        for index in members:
            chosen[index] = plainest
    return chosen


def _distance_from_defaults(c: Candidate) -> tuple[int, ...]:
    """A trainer leaves off what it is not told of, so the layout with the fewest features describes its run best."""
    exempt = sum(count for _, count in c.refined)
    granularity = AXIS_BY_NAME["recompute_granularity"].number(c.recompute_granularity) if c.use_recompute else 0
    # Recompute that is switched on without a granularity is full.
    recompute = bool(c.use_recompute), -granularity, exempt
    optional = sum(axis.is_in_use(getattr(c, axis.name)) for axis in AXES if axis.is_optional)
    return -c.dp_degree, c.vpp_degree, *recompute, c.sharding_stage, optional
