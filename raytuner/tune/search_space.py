"""A job's axes as a Tune search space."""

from typing import Any

from ray import tune

from raytuner.config.schema import Job
from raytuner.search.search import Search


def param_space(job: Job) -> dict[str, Any]:
    """For each axis, a `tune.choice` of the values that some valid candidate has.

    Not every mix of them is valid. `LayoutSearcher` draws only the valid ones; under another searcher
    the trainable turns an invalid mix down without launching it.
    """
    values: dict[str, dict[Any, None]] = {}
    for candidate in Search(job).candidates:
        for name, value in candidate.as_dict().items():
            values.setdefault(name, {})[value] = None
    return {name: tune.choice(list(options)) for name, options in values.items()}
