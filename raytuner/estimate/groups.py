"""Which ranks share the state and the experts in each layout."""

import numpy as np

from raytuner.core.model import Model
from raytuner.space.columns import Columns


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
    data_ranks = np.where(c.stage > 0, 1, c.dp) * c.sharding * c.cp
    return np.where(model.trainer.experts_ignore_tensor_ranks | (data_ranks % c.ep != 0), 1, c.mp)


def expert_sharding_ranks(model: Model, c: Columns) -> np.ndarray:
    """Those of `sharding_ranks`, and of the tensor-parallel ranks, that hold the same experts."""
    return np.maximum(sharding_ranks(model, c) * c.mp / (expert_tensor_ranks(model, c) * c.ep), 1)
