"""Runs a queue's trials through a Tuner, quietly, and ends Tune's loop when it must not go on."""

import contextlib
import logging
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray import tune

from raytuner.core.errors import RunError
from raytuner.node.orders import OrderWriter
from raytuner.search.orders import TrialProgress
from raytuner.search.trial_queue import TrialQueue
from raytuner.store.folder import OutputFolder
from raytuner.tune.connection import environment
from raytuner.tune.layout_trial import TrialSetup, outcome_of, placed_trainable
from raytuner.tune.schedulers import EarlyStopScheduler, OutOfMemoryScheduler, Unpickled
from raytuner.tune.searcher import QueueSearcher, live_param_space
from raytuner.tune.site import Site

_TUNE_SETTINGS = {
    # The default loggers import torch, and the journal is our record.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_QUIET_WAIT_S = 3
_LOST_NODE_GRACE_S = 20
_LONGEST_WORKER_START_S = 300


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
    searcher, scheduler = QueueSearcher(queue), OutOfMemoryScheduler()
    if site.limits.stops_trials_early:
        scheduler = EarlyStopScheduler(queue)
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
    if queue.failure:
        raise queue.failure


class LiveResults(Unpickled, tune.Callback):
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


class Interrupted(Exception):
    """An ordinary exception, as Tune cleans up only after those."""


class Watchdog(Unpickled, tune.Callback):
    """Acts on a signal, a result that cannot be saved, or GPUs that never come."""

    def __init__(self, queue: TrialQueue, site: Site) -> None:
        self._queue = queue
        self._site = site
        self._is_interrupted = False
        self._idle_since = self._checked_at = time.monotonic()
        self._has_told = False

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """The first signal waits for the end of Tune's step, so that it cannot cut a result in half."""

        def note(number: int, frame: Any) -> None:
            if self._is_interrupted:
                raise KeyboardInterrupt
            self._is_interrupted = self._queue.is_interrupted = True

        is_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] if is_main else []
        ours = [number for number in numbers if signal.getsignal(number) is signal.default_int_handler]
        for number in ours:
            signal.signal(number, note)
        try:
            yield
        except Interrupted:
            pass
        finally:
            for number in ours:
                signal.signal(number, signal.default_int_handler)
        if self._is_interrupted:
            raise KeyboardInterrupt

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if self._is_interrupted:
            raise Interrupted
        if self._queue.failure:
            raise self._queue.failure
        now = time.monotonic()
        if not self._queue.running or any(trial.status == "RUNNING" for trial in reversed(trials)):
            self._idle_since, self._has_told = now, False
        elif now - self._idle_since > _QUIET_WAIT_S and now - self._checked_at > 1:
            self._checked_at = now
            self._check_wait(now - self._idle_since)

    def _check_wait(self, waited_s: float) -> None:
        site, candidate = self._site, next(iter(self._queue.running.values())).trial.layout
        limit_s = site.limits.gpu_wait_s
        kept = "Finished trials are kept, and the same command resumes"
        if not any(
            group["state"] in ("PENDING", "RESCHEDULING") for group in ray.util.placement_group_table().values()
        ):
            if waited_s > limit_s + _LONGEST_WORKER_START_S:
                raise RunError(f"Ray did not start a worker in {waited_s:.0f} s. {kept}")
            return
        if waited_s > min(_LOST_NODE_GRACE_S, limit_s) and (shortage := site.shortage(candidate)):
            raise RunError(f"{shortage} now. {kept}")
        if not self._has_told:
            self._has_told = True
            self._queue.listener.note(f"Waiting for GPUs, for up to {limit_s:g} s: {site.waiting_note(candidate)}")
        if waited_s > limit_s:
            raise RunError(f"no GPUs within max_wait_time = {limit_s:g} s: {site.waiting_note(candidate)}. {kept}")
