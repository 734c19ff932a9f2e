"""Candidates as arrays, for work on all of them at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from raytuner.config.schema import Job
from raytuner.space.candidate import Candidate, recompute_level


@dataclass(frozen=True)
class Columns:
    mp: np.ndarray
    sharding: np.ndarray
    pp: np.ndarray
    dp: np.ndarray
    stage: np.ndarray
    """0 where nothing is sharded."""
    mbs: np.ndarray
    vpp: np.ndarray
    recompute_level: np.ndarray
    cp: np.ndarray
    ep: np.ndarray
    sequence_parallel: np.ndarray
    batch: np.ndarray
    nodes: np.ndarray
    overlap: np.ndarray
    """-1 except for overlap twins."""
    custom: np.ndarray
    """One column per custom axis: the position of the value in the job's list."""
    refined: np.ndarray

    @classmethod
    def of(cls, job: Job, candidates: Sequence[Candidate]) -> Self:
        always_sp = job.use_sequence_parallel
        scalars = [
            (
                c.mp_degree,
                c.sharding_degree,
                c.pp_degree,
                c.dp_degree,
                c.sharding_stage if c.sharding_degree > 1 else 0,
                c.micro_batch_size,
                c.vpp_degree,
                recompute_level(c),
                c.cp_degree or 1,
                c.ep_degree or 1,
                always_sp if c.sequence_parallel is None else c.sequence_parallel,
                c.global_batch_size,
                c.nodes,
                -1 if c.sharding_overlap is None else c.sharding_overlap,
            )
            for c in candidates
        ]
        positions = [{value: i for i, value in enumerate(axis.value)} for axis in job.custom_search_dim.values()]
        custom = [[position[value] for position, (_, value) in zip(positions, c.custom)] for c in candidates]
        refined = [[count for _, count in c.refined] for c in candidates]
        arrays = np.ascontiguousarray(np.array(scalars, dtype=np.int64).T)
        return cls(*arrays, *(np.array(rows, dtype=np.int64) for rows in (custom, refined)))

    def __len__(self) -> int:
        return len(self.mp)

    def take(self, indices: np.ndarray | list[int]) -> Self:
        return type(self)(*(getattr(self, column.name)[indices] for column in fields(self)))

    @property
    def micro_batches(self) -> np.ndarray:
        return np.maximum(self.batch // (self.dp * self.sharding * self.mbs), 1)

    @property
    def gpus(self) -> np.ndarray:
        return self.dp * self.sharding * self.mp * self.pp * self.cp
