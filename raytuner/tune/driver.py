"""Runs a queue's trials through a Tuner, quietly."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ray import tune

from raytuner.node.orders import OrderWriter
from raytuner.search.trial_queue import TrialQueue
from raytuner.store.folder import OutputFolder
from raytuner.tune.connection import environment
from raytuner.tune.layout_trial import TrialSetup, placed_trainable
from raytuner.tune.live_results import LiveResults
from raytuner.tune.parameter_space import live_param_space
from raytuner.tune.schedulers import EarlyStopScheduler, OutOfMemoryScheduler
from raytuner.tune.searcher import QueueSearcher
from raytuner.tune.site import Site
from raytuner.tune.watchdog import Watchdog

_TUNE_SETTINGS = {
    # The default loggers import torch, and the journal is our record.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


@contextlib.contextmanager
def _quiet_ray() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings(), environment(_TUNE_SETTINGS):
        warnings.simplefilter("ignore")
        try:
            for logger in loggers:
                logger.setLevel(logging.CRITICAL)
            yield
        finally:
            for logger, level in zip(loggers, levels):
                logger.setLevel(level)


def run_trials(
    queue: TrialQueue, site: Site, writer: OrderWriter, folder: OutputFolder, callbacks: Sequence[Any]
) -> None:
    early_stops: dict[str, str] = {}
    searcher, scheduler = QueueSearcher(queue, early_stops), OutOfMemoryScheduler()
    if site.limits.stops_trials_early:
        scheduler = EarlyStopScheduler(queue.engine, early_stops)
    setup = TrialSetup(writer, queue.engine.space.settings, site.limits, folder.trials)
    watchdog = Watchdog(queue, site)
    queue.has_room = site.has_room
    # Tune's own files matter only to the user's callbacks, which write their logs among them.
    kept = (
        contextlib.nullcontext(str(folder.root)) if callbacks else tempfile.TemporaryDirectory(prefix="raytuner-tune-")
    )
    with _quiet_ray(), kept as storage, watchdog.deferring_signals():
        tune.Tuner(
            placed_trainable(setup, site.placement),
            param_space=live_param_space(queue.engine.space),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=site.concurrency,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["trial"]["name"],
                trial_dirname_creator=lambda trial: (
                    f"{trial.config['trial']['name'].partition('_')[0]}_{trial.trial_id}"
                ),
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=storage,
                verbose=0,
                callbacks=[watchdog, LiveResults(queue), *callbacks],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
