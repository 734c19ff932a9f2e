"""The layout that the user trains with today, which the search tries first."""

from dataclasses import replace

from raytuner.config.schema import Job
from raytuner.config.settings import cluster_shape, job_label
from raytuner.errors import InputError, did_you_mean
from raytuner.space.candidate import NEUTRAL_VALUES, Candidate
from raytuner.space.rows import MUST_ADD_UP, axis_names, candidate_from_values
from raytuner.space.rules import broken_rules, job_rules


def current_candidate(job: Job, example: Candidate) -> Candidate:
    """Axes that it leaves out are 1, off or their first value; dp takes up the other GPUs."""
    where, names = f"{job_label(job)}: current_layout", axis_names(job)
    if unknown := [name for name in job.current_layout if name not in names]:
        raise InputError(f"{where}: {unknown[0]!r} is not an axis{did_you_mean(unknown[0], names)}")
    first_values = {name: axis.value[0] for name, axis in job.custom_search_dim.items()}
    try:
        candidate = candidate_from_values(job, first_values | job.current_layout)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    if "dp_degree" not in job.current_layout:
        nodes, gpus_per_node = cluster_shape(job)
        candidate = replace(candidate, dp_degree=max(nodes * gpus_per_node // candidate.num_gpus, 1))
    # It must have the same columns as the other candidates.
    for name, neutral in NEUTRAL_VALUES.items():
        value = getattr(candidate, name) or neutral
        if getattr(example, name) is None and value != neutral:
            raise InputError(f"{where}: it uses {name}, so list that among the job's axes too")
        candidate = replace(candidate, **{name: None if getattr(example, name) is None else value})  # type: ignore[arg-type]
    if example.recompute_granularity and not (candidate.use_recompute and candidate.recompute_granularity):
        candidate = replace(candidate, recompute_granularity="full")
    if wrong := [rule for rule in broken_rules(job_rules(job), candidate) if rule.name in MUST_ADD_UP]:
        raise InputError(f"{where} breaks the rule {wrong[0].name}: {wrong[0].reason}")
    return candidate
