"""How each layout divides the model: which ranks share the state and the experts, and which layers each stage holds."""

from typing import NamedTuple

import numpy as np

from raytuner.model.blocks import Block
from raytuner.model.description import Model, chunk_layers
from raytuner.space.columns import Columns

FIRST, MIDDLE, LAST = range(3)


def zero_stage(model: Model, c: Columns) -> np.ndarray:
    """Without sharding, most trainers still split some of the state over the context-parallel ranks."""
    over_context = model.trainer.context_stage
    applies = (c.sharding == 1) & (c.cp > 1) & ((c.dp == 1) | (over_context == 3))
    return np.where(applies, over_context, c.stage)


def sharding_ranks(model: Model, c: Columns) -> np.ndarray:
    """Those that hold one copy of the sharded state between them."""
    return np.where(zero_stage(model, c) > 0, c.sharding * c.cp, 1)


def expert_tensor_ranks(model: Model, c: Columns) -> np.ndarray:
    """How many ways each expert is split. Where ep spans the tensor-parallel ranks, the experts are whole."""
    return np.where(model.trainer.experts_ignore_tensor_ranks | experts_span_tensor_ranks(c), 1, c.mp)


def experts_span_tensor_ranks(c: Columns) -> np.ndarray:
    return np.asarray(np.where(c.stage > 0, 1, c.dp) * c.sharding * c.cp % c.ep != 0)


def expert_sharding_ranks(model: Model, c: Columns) -> np.ndarray:
    """Those of `sharding_ranks`, and of the tensor-parallel ranks, that hold the same experts."""
    return np.maximum(sharding_ranks(model, c) * c.mp / (expert_tensor_ranks(model, c) * c.ep), 1)


class Stages(NamedTuple):
    """The first stage, the fullest of those in between, and the last. One of the three needs the most memory."""

    layers: np.ndarray
    """[stage, kind, candidate]: how many layers of each of `layer_kinds` it holds."""
    place: np.ndarray
    """[stage, candidate]: its position in the pipeline, from 0."""
    most_layers: np.ndarray
    """On any stage."""


def layer_kinds(model: Model) -> dict[tuple[Block, ...], int]:
    """Each different layer, with its number in the model."""
    kinds = dict.fromkeys((run.blocks for run in model.layers), 0)
    for run in model.layers:
        kinds[run.blocks] += run.count
    return kinds


def stages_of(model: Model, c: Columns) -> Stages:
    _, firsts, shape_of = np.unique(c.pp * (c.vpp.max() + 1) + c.vpp, return_index=True, return_inverse=True)
    shapes = [_stages(model, int(c.pp[index]), int(c.vpp[index])) for index in firsts]
    return Stages(*(np.stack(values, axis=-1)[..., shape_of] for values in zip(*shapes)))


def _stages(model: Model, pp: int, vpp: int) -> Stages:
    kinds = layer_kinds(model)
    if model.layer_count % (pp * vpp) and not model.trainer.lightens_end_stages:
        # There is no telling which stages are the short ones.
        mix = np.array([*kinds.values()]) / model.layer_count
        layers = np.tile(np.ceil(model.layer_count / pp) * mix, (pp, 1))
    else:
        layers = _layers_by_chunk(model, [*kinds], pp * vpp).reshape(vpp, pp, -1).sum(axis=0)
    sizes = [
        sum(m.rows * m.columns * m.copies for block in kind for m in block.matrices(model.hidden)) for kind in kinds
    ]
    places = [0, 1 + int(np.argmax(layers[1:-1] @ sizes)) if pp > 2 else 0, pp - 1]
    return Stages(layers[places], np.array(places), layers.sum(axis=1).max())


def _layers_by_chunk(model: Model, kinds: list[tuple[Block, ...]], chunks: int) -> np.ndarray:
    """[chunk, kind]"""
    run_edges = np.cumsum([0, *(run.count for run in model.layers)])
    chunk_edges = np.cumsum([0, *chunk_layers(model.layer_count, chunks)])
    before = np.clip(chunk_edges[:, None] - run_edges[:-1], 0, np.diff(run_edges))
    return np.asarray(np.diff(before, axis=0) @ np.eye(len(kinds))[[kinds.index(run.blocks) for run in model.layers]])
