"""A seeded, made-up cluster and model, whose formulas are not those of raytuner's physics."""

import math
import random

from tests.misbehaving_trainer import OUT_OF_MEMORY
from tests.support import make_job

CAPACITY_MIB = 78_000


class SimulatedCluster:
    def __init__(self, seed):
        self._random = draw = random.Random(seed)
        self.layers, self.hidden, self.nodes = draw.choice([(24, 2048, 1), (32, 4096, 2), (40, 5120, 4), (48, 7168, 8)])
        self._tensor_cost, self._pipeline_cost = draw.uniform(0.02, 0.15), draw.uniform(0, 0.08)
        self._small_batch_cost, self._sync_cost = draw.uniform(0.05, 0.5), draw.uniform(0.1, 2)
        self._activation_bytes = draw.uniform(30, 55)

    def job(self, **keys):
        model = {"num_layers": self.layers, "hidden_size": self.hidden, "num_attention_heads": self.hidden // 128}
        model |= {"seq_length": 2048, "global_batch_size": 64 * self.nodes}
        metric = {"name": "step_time_s", "OptimizationDirection": "Minimize"}
        fixed = {"vpp_degree": 1, "recompute_granularity": "full", "task_limit": 40}
        return make_job(model, nodes=self.nodes, gpu_name="A100", metric_cfg=metric, **fixed | keys)

    def seconds(self, c):
        steps, stage = c.gradient_accumulation_steps, c.sharding_stage * (c.sharding_degree > 1)
        compute_s = 72 * self.layers * self.hidden**2 * 2048 * 8 / 150e12 * (1.33 if c.use_recompute else 1)
        compute_s *= 1 + self._small_batch_cost * math.sqrt(c.mp_degree) / c.micro_batch_size * 2048 / self.hidden
        compute_s *= 1 + self._tensor_cost * math.log2(c.mp_degree) + self._pipeline_cost * math.log2(c.pp_degree)
        sync_s = self._sync_cost * self._parameters(c) / 2e10 * (1, 1, steps / 2 + 0.5, steps + 0.5)[stage]
        return compute_s * (1 + (c.pp_degree - 1) / steps) + sync_s * (c.dp_degree * c.sharding_degree > 1)

    def memory_mib(self, c):
        sharded_bytes = (0, 12, 16, 18)[c.sharding_stage] * (1 - 1 / c.sharding_degree)
        per_token = self.hidden * self.layers * (3 if c.use_recompute else self._activation_bytes / c.mp_degree**0.8)
        return 2500 + (self._parameters(c) * (18 - sharded_bytes) + 2048 * c.micro_batch_size * per_token) / 2**20

    def failure(self, c):
        return OUT_OF_MEMORY if self.memory_mib(c) > CAPACITY_MIB else None

    def run(self, c):
        if self.memory_mib(c) > CAPACITY_MIB:
            return "oom", None, None
        return "ok", self.seconds(c) * self._random.lognormvariate(0, 0.005), self.memory_mib(c)

    def _parameters(self, c):
        return 12 * self.layers * self.hidden**2 / (c.mp_degree * c.pp_degree)
