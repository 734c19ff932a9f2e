"""Runs a queue's trials through a Tuner, quietly."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ray import tune

from raytuner.node.orders import OrderWriter
from raytuner.results.measurement import StopReason
from raytuner.search.orders import TrialProgress
from raytuner.search.trial_queue import TrialQueue
from raytuner.store.folder import OutputFolder
from raytuner.tune.connection import environment
from raytuner.tune.layout_trial import TrialSetup, outcome_of, placed_trainable
from raytuner.tune.schedulers import EarlyStopScheduler, OutOfMemoryScheduler
from raytuner.tune.searcher import QueueSearcher, live_param_space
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
    early_stops: dict[str, StopReason] = {}
    searcher, scheduler = QueueSearcher(queue, early_stops), OutOfMemoryScheduler()
    if site.limits.stops_trials_early:
        scheduler = EarlyStopScheduler(queue.engine, site.limits, early_stops)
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


class LiveResults(tune.Callback):
    def __init__(self, queue: TrialQueue) -> None:
        self._queue = queue

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        name, readings = trial.config["trial"]["name"], result.get("recent_readings") or [None]
        for attempt in self._queue.running.values():
            if attempt.trial.name == name and "silent_s" in result:
                progress = TrialProgress(outcome_of(result), readings[-1], result["silent_s"], result["last_line"])
                self._queue.listener.advanced(attempt.trial, progress)

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its settings for Tuner.restore, which the journal replaces.
        return {}
