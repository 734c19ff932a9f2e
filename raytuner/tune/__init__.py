"""All that imports Ray. The names exported here let you run a job in a `Tuner` of your own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytuner.tune.layout_trial import trainable
    from raytuner.tune.private_ray import local_ray
    from raytuner.tune.schedulers import OutOfMemoryScheduler, ShortTrialScheduler
    from raytuner.tune.searcher import LayoutSearcher, param_space

__all__ = ["LayoutSearcher", "OutOfMemoryScheduler", "ShortTrialScheduler", "local_ray", "param_space", "trainable"]

# Imported on first use, so that the Ray head can start while Tune is still loading.
_HOMES = {
    "LayoutSearcher": "searcher",
    "OutOfMemoryScheduler": "schedulers",
    "ShortTrialScheduler": "schedulers",
    "local_ray": "private_ray",
    "param_space": "searcher",
    "trainable": "layout_trial",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytuner.tune' has no attribute {name!r}")
    return getattr(import_module(f"raytuner.tune.{_HOMES[name]}"), name)
