"""A job's axes as a Tune search space."""

from dataclasses import replace
from typing import Any

from ray import tune

from raytuner.core.axis_table import AXES_IN_COLUMN_ORDER
from raytuner.job.schema import Job
from raytuner.space.axis_values import axis_values
from raytuner.space.space import Space
from raytuner.wiring.search_setup import search_engine, with_gpus_detected


def param_space(job: Job) -> dict[str, Any]:
    """For each axis, a `tune.choice` of the values that some valid candidate has.

    Not every mix of them is valid. `LayoutSearcher` draws only the valid ones; under another searcher
    the trainable turns an invalid mix down without launching it.
    """
    return _choices(search_engine(with_gpus_detected(job)).space.values_by_axis)


def live_param_space(space: Space) -> dict[str, Any]:
    """The same for a whole run, in which batch-size probes may be followed by a space that is not known yet."""
    settings, values = space.settings, dict(space.values_by_axis)
    if settings.global_batch_size is None:
        # Every batch that the probes can find divides the largest, so its micro batches cover them all.
        later = axis_values(replace(settings, global_batch_size=max(values["global_batch_size"])))
        later = {axis.name: later[axis.name] for axis in AXES_IN_COLUMN_ORDER if later[axis.name] != (None,)}
        later |= {name: axis.values for name, axis in settings.axes.custom.items()}
        later |= {op: tuple(range(settings.model.layer_count + 1)) for op in settings.axes.refined_ops}
        values |= {name: [*dict.fromkeys([*values.get(name, [None]), *more])] for name, more in later.items()}
    return _choices(values)


def _choices(values: dict[str, list[Any]]) -> dict[str, Any]:
    return {name: tune.choice(options) for name, options in values.items()}
