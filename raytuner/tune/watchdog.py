"""Ends Tune's loop when it must not go on: a signal, a result that cannot be saved, or GPUs that never come."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune

from raytuner.core.errors import RunError
from raytuner.search.trial_queue import TrialQueue
from raytuner.tune.site import Site

_QUIET_WAIT_S = 3
_LOST_NODE_GRACE_S = 20
_LONGEST_WORKER_START_S = 300


class Interrupted(Exception):
    """An ordinary exception, as Tune cleans up only after those."""


class Watchdog(tune.Callback):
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

        numbers = (
            [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
            if threading.current_thread() is threading.main_thread()
            else []
        )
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

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its settings for Tuner.restore, which the journal replaces.
        return {}
