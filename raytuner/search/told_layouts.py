"""Works out the context of a layout that the user describes: whose result is it, and on how many nodes?"""

import logging
import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.core.measurement import Kind, Trial
from raytuner.core.values import is_blank, parse_whole
from raytuner.core.wording import did_you_mean
from raytuner.job.settings import SpaceSettings
from raytuner.space.layout_parsing import candidate_from_values
from raytuner.space.space import Space

logger = logging.getLogger("raytuner")

Layout = Candidate | Mapping[str, Any]


def trial_of(space: Space, layout: Layout) -> Trial:
    """A layout of the space comes back in the space's own spelling."""
    settings, cluster = space.settings, space.settings.cluster
    if isinstance(layout, Candidate):
        # 1 is also what a Candidate has whose nodes were never given.
        candidate, states_nodes = layout, layout.nodes > 1 or layout.num_gpus <= cluster.gpus_per_node
        is_elsewhere = False
    else:
        candidate, states_nodes = _parsed(settings, layout), not is_blank(layout.get("nodes"))
        is_elsewhere = states_nodes and candidate.role == "layout" and candidate.nodes != cluster.nodes
    kind = Kind.of_role(candidate.role)
    if not is_elsewhere and (index := space.index_of(candidate)) is not None:
        candidate = space.candidates[index]
    elif kind != Kind.PROBE:
        if not states_nodes:
            candidate = replace(candidate, nodes=math.ceil(candidate.num_gpus / cluster.gpus_per_node))
        is_here = (candidate.num_gpus, candidate.global_batch_size) == (cluster.gpus, settings.global_batch_size)
        kind = Kind.UNLISTED if is_here and not is_elsewhere else Kind.EARLIER
    return Trial(candidate, settings.model, cluster.sized_for(candidate), kind)


def _parsed(settings: SpaceSettings, cells: Mapping[str, Any]) -> Candidate:
    names = [*settings.axes.names, *(field.name for field in fields(Candidate)), "num_gpus"]
    if unknown := [name for name in cells if name not in names]:
        raise InputError(f"{unknown[0]!r} is not an axis{did_you_mean(unknown[0], names)}")
    try:
        candidate = candidate_from_values(settings, cells)
        gpus = candidate.num_gpus if is_blank(cells.get("num_gpus")) else parse_whole(cells["num_gpus"])
    except ValueError as error:
        raise InputError(str(error)) from None
    if "dp_degree" not in cells and gpus % candidate.num_gpus == 0:
        return replace(candidate, dp_degree=gpus // candidate.num_gpus)
    if gpus != candidate.num_gpus:
        logger.warning("num_gpus %d is ignored, as the layout's degrees multiply to %d", gpus, candidate.num_gpus)
    return candidate
