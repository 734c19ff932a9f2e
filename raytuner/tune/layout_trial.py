"""The Trainable: one layout's trial, reported to Tune a few times a second."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytuner.build import JobParts
from raytuner.core.candidate import Candidate, safe_name
from raytuner.core.errors import InputError
from raytuner.job.schema import Job
from raytuner.job.settings import Limits, SpaceSettings
from raytuner.job.splitting import require_job, without_sampler
from raytuner.node.orders import OrderWriter
from raytuner.node.trial_state import TrialState
from raytuner.preflight import check_launchable
from raytuner.results.measurement import Outcome, StopReason
from raytuner.search.early_stop import USUAL_STEPS, has_run_long_enough
from raytuner.search.orders import TrialOrders
from raytuner.space.rules import broken_rules
from raytuner.store.folder import TrialFiles
from raytuner.tune.gang import Gang, outcome_of_error
from raytuner.tune.private_ray import user_environment
from raytuner.tune.site import Placement

_OF_SHORT_STEPS = "metric_of_short_steps"
_REPORT_INTERVAL_S = 0.25
_WRITE_LIMIT_S = 120
_EXIT_LIMIT_S = 60
"""Of silence, for a trainer that has done all its steps. The trial needs nothing that it may be saving meanwhile."""


def outcome_of(result: Mapping[str, Any]) -> Outcome:
    """The verdict in one of the Trainable's results."""
    values = {field.name: result[field.name] for field in fields(Outcome) if field.name in result}
    values["metric"] = result.get(_OF_SHORT_STEPS, values.get("metric"))
    values["observed"] = json.loads(values.get("observed") or "null")
    return Outcome(**values) if values["status"] == "ok" else replace(Outcome(**values), metric=None)


@dataclass(frozen=True)
class TrialSetup:
    """What all the trials of one job share."""

    writer: OrderWriter
    space: SpaceSettings
    limits: Limits
    trials_dir: Path
    parts: JobParts | None = None
    """To check the layouts of a searcher other than ours, which may suggest any mix of values."""


class LayoutTrial(tune.Trainable):
    """Every result holds the verdict as it would be if the trial ended then, so a scheduler may stop it at any."""

    def setup(self, config: dict[str, Any], shared: TrialSetup, files: Any) -> None:
        """`files` is the TrialFiles actor on the driver's node."""
        self._setup, self._files = shared, files
        self._gang: Gang | None = None
        self._is_running = False
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.halt()
        self._orders = TrialOrders.from_config(new_config, self._setup.space, self._setup.limits)
        self._folder = self._setup.trials_dir / safe_name(self._orders.trial.name or self.trial_id)
        self._reported_oom = False
        self._last_write: Any = None
        return True

    def step(self) -> dict[str, Any]:
        try:
            outcome, is_over = self._advance()
        except RayError as error:
            if self._gang:
                self._gang.disband()
            self._gang, self._is_running = None, False
            outcome, is_over = outcome_of_error(error), True
        state = self._gang.state if self._gang and self._is_running else None
        recent = state.recent_readings if state else ()
        metric = float("nan") if outcome.metric is None else outcome.metric
        live: dict[str, Any] = {"silent_s": state.silent_s, "last_line": state.last_line} if state else {}
        # Tune flattens a nested dict before it hands the result to the searcher.
        live |= {"observed": json.dumps(outcome.observed), "recent_readings": recent}
        if self._orders.trial.short_step:
            # No callback, and no `get_best_result`, may take it for the speed of the real training.
            live[_OF_SHORT_STEPS], metric = metric, float("nan")
        return asdict(outcome) | live | {"metric": metric, "done": is_over}

    def halt(self) -> None:
        """Kills the trainer. Our schedulers call this, as Tune does not tell a reused actor that it was stopped."""
        if self._is_running and self._gang:
            self._is_running = False
            with contextlib.suppress(RayError):
                self._save_output(self._gang.stop())
                ray.get(self._last_write, timeout=_WRITE_LIMIT_S)

    def cleanup(self) -> None:
        self.halt()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """A trial has no state worth keeping, but Tune asks for it at the end."""

    def _advance(self) -> tuple[Outcome, bool]:
        setup = self._setup
        if not self._is_running:
            rules = setup.parts.rules.all if setup.parts and not self._orders.is_from_the_queue else ()
            if broken := broken_rules(rules, self._orders.trial.layout):
                return Outcome("error", cause=f"not launched; rule {broken[0].name}: {broken[0].reason}"), True
            self._start()
        gang = self._gang
        assert gang is not None
        limit_s = self._orders.time_limit_s
        self._save_output(gang.poll(min(_REPORT_INTERVAL_S, max(limit_s - gang.state.elapsed_s, 0))))
        stopped = None
        # Reaching this point after an out-of-memory report means that no scheduler acted on it.
        if not (gang.state.has_exited or gang.state.has_failed_rank or self._reported_oom):
            outcome = gang.state.outcome()
            if not (stopped := self._reason_to_end(gang.state, outcome, limit_s)):
                self._reported_oom = outcome.status == "oom"
                return outcome, False
        self._save_output(gang.stop())
        self._is_running = False
        ray.get(self._last_write, timeout=_WRITE_LIMIT_S)
        return gang.state.outcome(stopped), True

    def _reason_to_end(self, state: TrialState, so_far: Outcome, limit_s: float) -> StopReason | None:
        """The limits that hold under any scheduler."""
        stall_s, long_run_steps = self._setup.limits.stall_s, self._orders.long_run_steps
        if state.silent_s > min(stall_s, _EXIT_LIMIT_S) and state.has_finished_training:
            return StopReason.HUNG_AT_EXIT
        if state.silent_s > (stall_s if so_far.readings else self._orders.start_stall_s):
            return StopReason.STALL
        if state.elapsed_s >= limit_s:
            return StopReason.TIME_LIMIT
        if state.is_hopeless:
            return StopReason.NOT_FINITE
        if state.is_unobservable:
            return StopReason.UNOBSERVED
        if state.has_made_its_steps and self._setup.limits.stops_trials_early and _can_be_judged(so_far):
            return StopReason.ENOUGH
        return StopReason.ENOUGH if long_run_steps and has_run_long_enough(so_far, long_run_steps) else None

    def _start(self) -> None:
        layout = self._orders.trial.launched_layout
        orders = self._setup.writer.orders(layout, self._folder, steps=self._orders.long_run_steps)
        orders = replace(orders, log_format=replace(orders.log_format, time_unit=self._orders.time_unit))
        files, folder = self._files, str(self._folder)
        self._gang = self._gang or Gang(ray.util.get_current_placement_group())
        ray.get(files.begin.remote(folder, orders.command.files), timeout=_WRITE_LIMIT_S)
        meeting = self._gang.start(orders)
        self._is_running = True
        late = {"master_addr": meeting.hosts[0], "master_port": meeting.master_port, "node_rank": 0}
        self._last_write = files.note_command.remote(folder, orders.command.resolve(trial_dir=folder, **late).argv)

    def _save_output(self, output: dict[int, bytes]) -> None:
        self._last_write = self._files.append.remote(str(self._folder), output)


def _can_be_judged(so_far: Outcome) -> bool:
    """The observer holds the trainer if the metric is its own. A log may need more steps to give enough values."""
    return so_far.measured_by == "observer" or (has_run_long_enough(so_far, USUAL_STEPS) and not so_far.is_moving)


def trainable(job: Job, trials_dir: str | os.PathLike[str], cpu: bool = False) -> Any:
    """A Trainable that runs the job's command for the layout in its config. Call it once Ray is up.

    Its results hold `metric` (NaN if there is none), `status`, `cause` and `peak_memory_mib`.
    Logs go to `trials_dir` on this machine. With `cpu`, Ray's GPUs are taken to be logical.
    """
    if not ray.is_initialized():
        raise InputError("start Ray first, with raytuner.tune.local_ray() or ray.init(address=...)")
    parts = JobParts(without_sampler(require_job(job)), is_launched=True).with_gpus_detected()
    check_launchable(parts)
    writer = parts.order_writer(cpu, user_environment())
    setup = TrialSetup(writer, parts.space, parts.limits, Path(trials_dir).absolute(), parts)
    return placed_trainable(setup, Placement())


def placed_trainable(setup: TrialSetup, placement: Placement) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    files = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=here)(TrialFiles).remote()

    def resources(config: dict[str, Any]) -> Any:
        orders = TrialOrders.from_config(config, setup.space, setup.limits)
        candidate = orders.trial.layout
        if not orders.is_from_the_queue:
            candidate = Candidate(dp_degree=setup.space.cluster.gpus, nodes=setup.space.cluster.nodes)
        bundles = placement.bundles(candidate)
        # After a fault the trial should be placed afresh. Tune reuses an actor only for an equal request, so we ask
        # for one byte of memory for each fault so far.
        if orders.faults_so_far:
            bundles[0]["memory"] = orders.faults_so_far
        # An empty first bundle puts the Trainable on the first GPU node, instead of on a node of its own.
        return tune.PlacementGroupFactory([{}, *bundles], **placement.options(candidate))

    return tune.with_resources(tune.with_parameters(LayoutTrial, shared=setup, files=files), resources)
