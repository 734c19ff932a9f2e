"""What a metric's name says about its unit, so that a reading can be turned into seconds per step."""

import re

from raytuner.config.schema import Job
from raytuner.config.settings import cluster_shape


def metric_at_one_second(job: Job, batch: int) -> float | None:
    """The metric if a step of `batch` sequences took one second, or None if the name does not tell."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", job.metric_cfg.name or "").lower()
    if (job.framework, name) == ("torchtitan", "tps"):
        name = "tokens/s/device"
    words = set(re.findall(r"[a-z]+", name))
    if not job.metric_cfg.maximize:
        if words & {"token", "tokens", "sample", "samples", "epoch", "loss"}:
            return None
        if words & {"ms", "milliseconds"}:
            return 1000.0
        return 1.0 if words & {"s", "sec", "secs", "seconds", "time", "runtime"} else None
    nodes, gpus_per_node = cluster_shape(job)
    share = 1 / (nodes * gpus_per_node) if words & {"gpu", "device", "card", "chip", "rank"} else 1.0
    if not words & {"s", "sec", "second"}:
        return None
    if words & {"token", "tokens", "tok", "toks"}:
        return job.model_cfg.tokens_per_sample and batch * job.model_cfg.tokens_per_sample * share
    if words & {"sample", "samples", "sequences", "seq"}:
        return batch * share
    return 1.0 if words & {"it", "step", "steps", "iter", "iterations"} else None
