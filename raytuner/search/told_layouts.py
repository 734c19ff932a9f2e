"""Works out the context of a layout that the user describes: was it run on this cluster, or on which other?"""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from raytuner.core.candidate import Candidate, layout_label
from raytuner.core.errors import InputError, counted, did_you_mean, logger
from raytuner.core.values import is_blank, parse_whole
from raytuner.job.settings import SpaceSettings
from raytuner.results.measurement import Kind, Trial
from raytuner.space.given_layouts import candidate_from_values
from raytuner.space.space import Space

Layout = Candidate | Mapping[str, Any]


def trial_of(space: Space, layout: Layout) -> Trial:
    """A layout of the space comes back in the space's own spelling."""
    settings, cluster = space.settings, space.settings.cluster
    if isinstance(layout, Candidate):
        # One node is the field's default, so a Candidate that has it may never have been given a number.
        candidate, states_nodes = layout, layout.nodes > 1
    else:
        candidate, states_nodes = _parsed(settings, layout), not is_blank(layout.get("nodes"))
    # Replicas and twins take only a part of the cluster by design.
    is_elsewhere = candidate.role in ("layout", "probe") and (
        candidate.num_gpus != cluster.gpus or (states_nodes and candidate.nodes != cluster.nodes)
    )
    if not is_elsewhere and (index := space.index_of(candidate)) is not None:
        candidate = space.at(index)
        return Trial(candidate, settings.model, cluster.sized_for(candidate), Kind.of_role(candidate.role))
    if not is_elsewhere and candidate.role == "probe":
        return Trial(candidate, settings.model, cluster, Kind.PROBE)
    # A Candidate from another job may have other custom axes than this one.
    own_axes = _parsed(settings, dict(candidate.custom + candidate.refined + candidate.changed_settings))
    names = ("custom", "refined", "changed_settings", "reference_settings")
    candidate = replace(candidate, **{name: getattr(own_axes, name) for name in names})
    if not states_nodes:
        candidate = replace(candidate, nodes=math.ceil(candidate.num_gpus / cluster.gpus_per_node))
    is_here = not is_elsewhere and candidate.global_batch_size == settings.global_batch_size
    return Trial(candidate, settings.model, cluster.sized_for(candidate), Kind.UNLISTED if is_here else Kind.EARLIER)


def warn_of_guessed_context(layout: Layout, trial: Trial) -> None:
    """A degree or a batch size that was left out by mistake would otherwise move the estimates without a word."""
    c = trial.layout
    states_batch = isinstance(layout, Candidate) or "global_batch_size" in layout
    is_possible = c.global_batch_size % (c.dp_degree * c.sharding_degree * c.micro_batch_size) == 0
    if trial.kind == Kind.EARLIER and not (states_batch and is_possible):
        logger.warning(
            f"{layout_label(c)} is taken for a result from another cluster, with {counted(c.num_gpus, 'GPU')} and a "
            f"global batch of {c.global_batch_size}; if that is wrong, give all its degrees and its global_batch_size"
        )


def _parsed(settings: SpaceSettings, cells: Mapping[str, Any]) -> Candidate:
    names = [*settings.axes.names, *(field.name for field in fields(Candidate)), "num_gpus"]
    if unknown := [name for name in cells if name not in names]:
        raise InputError(f"{unknown[0]!r} is not an axis{did_you_mean(unknown[0], names)}")
    try:
        candidate = candidate_from_values(settings, cells)
        gpus = None if is_blank(cells.get("num_gpus")) else parse_whole(cells["num_gpus"])
    except ValueError as error:
        raise InputError(str(error)) from None
    on_nodes = None if is_blank(cells.get("nodes")) else candidate.nodes * settings.cluster.gpus_per_node
    if "dp_degree" not in cells and (total := gpus or on_nodes) and total % candidate.num_gpus == 0:
        return replace(candidate, dp_degree=total // candidate.num_gpus)
    if gpus and gpus != candidate.num_gpus:
        logger.warning("num_gpus %d is ignored, as the layout's degrees multiply to %d", gpus, candidate.num_gpus)
    return candidate
