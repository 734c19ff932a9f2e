"""The layouts that probe for a global batch size."""

from dataclasses import replace

from raytuner.config.schema import Job
from raytuner.config.settings import cluster_shape, job_label
from raytuner.errors import InputError
from raytuner.space.axes import divisors
from raytuner.space.candidate import Candidate
from raytuner.space.rules import WHOLE_CANDIDATE, framework_rules, job_rules

_MICRO_BATCHES = [2**power for power in range(10)]


def _paddle_split(gpus: int) -> tuple[int, int, int]:
    """Sharding, mp and pp, as even as they can be."""
    sharding = max(d for d in divisors(gpus) if d <= round(gpus ** (1 / 3)))
    rest = gpus // sharding
    mp = max(d for d in divisors(rest) if d <= round(rest**0.5))
    return sharding, mp, rest // mp


def probe_candidates(job: Job) -> list[Candidate]:
    """One layout with a growing micro batch, and just enough micro-batches to fill its pipeline."""
    nodes, gpus_per_node = cluster_shape(job)
    gpus = nodes * gpus_per_node
    splits = [(a, b, gpus // a // b) for a in divisors(gpus) for b in divisors(gpus // a)]
    # The model may not be divisible as Paddle would split it; then the next most even split serves.
    layouts = [(*split, 1) for split in (_paddle_split(gpus), *sorted(splits, key=max))]
    if job.framework:
        # It may lack stage 1, or sharding altogether.
        layouts += [(*split, stage) for stage in (2, 3) for split in sorted(splits, key=max)] + [(1, 1, 1, 1)]
    for sharding, mp, pp, stage in layouts:
        replicas = gpus // (mp * pp)
        first = Candidate(
            dp_degree=replicas // sharding,
            sharding_stage=stage,
            mp_degree=mp,
            sharding_degree=sharding,
            pp_degree=pp,
            use_recompute=False,
            recompute_granularity="full" if job.recompute_granularity else None,
            custom=tuple((name, axis.value[0]) for name, axis in job.custom_search_dim.items()),
            refined=tuple((op, 0) for op in job.refined_recompute),
            global_batch_size=pp * replicas,
            nodes=nodes,
            role="probe",
        )
        sized = with_batch(job, first.global_batch_size)
        rules = [rule for rule in job_rules(sized) if rule.level != WHOLE_CANDIDATE and rule.name != "pp_cap"]
        if all(rule.holds(first) for rule in (*rules, *framework_rules(sized))):
            return [replace(first, micro_batch_size=m, global_batch_size=pp * replicas * m) for m in _MICRO_BATCHES]
    raise InputError(f"{job_label(job)}: no layout can probe for a batch size; set model_cfg.global_batch_size")


def with_batch(job: Job, batch: int) -> Job:
    return job.model_copy(update={"model_cfg": job.model_cfg.model_copy(update={"global_batch_size": batch})})
