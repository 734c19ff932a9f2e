"""Tune schedulers that end trials early."""

from typing import Any

from ray.tune.schedulers import FIFOScheduler, TrialScheduler


class OutOfMemoryScheduler(FIFOScheduler):
    """Stops a trial as soon as any rank logs that it ran out of memory, even while the others hang."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self._stop(trial) if result.get("status") == "oom" else str(TrialScheduler.CONTINUE)

    def debug_string(self) -> str:
        return f"Using {type(self).__name__}."

    @staticmethod
    def _stop(trial: Any) -> str:
        # Without this, the trainer would hold its GPUs until Tune gives the actor its next trial.
        actor = getattr(getattr(trial, "temporary_state", None), "ray_actor", None)
        if hasattr(actor, "halt"):
            actor.halt.remote()  # type: ignore[union-attr]
        return str(TrialScheduler.STOP)
