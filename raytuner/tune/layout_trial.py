"""The Trainable: one layout's trial, reported to Tune a few times a second."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytuner.build import check_launchable, command_builder, job_space, log_format, rule_book, with_gpus_detected
from raytuner.core.candidate import Candidate, safe_name
from raytuner.core.errors import InputError
from raytuner.job.schema import Job
from raytuner.job.settings import Limits, SpaceSettings
from raytuner.job.splitting import limits_of, without_sampler
from raytuner.node.orders import OrderWriter
from raytuner.results.measurement import Outcome
from raytuner.search.early_stop import has_run_long_enough
from raytuner.space.given_layouts import candidate_from_values
from raytuner.space.rules import RuleBook, broken_rules
from raytuner.store.folder import TrialFiles
from raytuner.tune.gang import Gang, outcome_of_error
from raytuner.tune.private_ray import user_environment
from raytuner.tune.site import Placement

_REPORT_INTERVAL_S = 0.25
_WRITE_LIMIT_S = 120
_EXIT_LIMIT_S = 60
"""Of silence, for a trainer that has done all its steps. The trial needs nothing that it may be saving meanwhile."""


def outcome_of(result: Mapping[str, Any]) -> Outcome:
    """The verdict in one of the Trainable's results."""
    values = {field.name: result[field.name] for field in fields(Outcome) if field.name in result}
    return Outcome(**values) if values["status"] == "ok" else replace(Outcome(**values), metric=None)


@dataclass(frozen=True)
class TrialSetup:
    """What all the trials of one job share."""

    writer: OrderWriter
    space: SpaceSettings
    limits: Limits
    trials_dir: Path
    rules: Callable[[], RuleBook] | None = None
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
        # LayoutSearcher adds "trial". Any other searcher gives the axes alone, perhaps an invalid mix.
        self._details = new_config.get("trial") or {}
        self._axes = {name: value for name, value in new_config.items() if name != "trial"}
        self._folder = self._setup.trials_dir / safe_name(self._details.get("name") or self.trial_id)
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
        recent = self._gang.recent_readings if self._gang and self._is_running else ()
        metric = float("nan") if outcome.metric is None else outcome.metric
        live = (
            {"silent_s": self._gang.silent_s, "last_line": self._gang.last_line}
            if self._gang and self._is_running
            else {}
        )
        return asdict(outcome) | live | {"metric": metric, "recent_readings": recent, "done": is_over}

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
            # The job does not know a batch size that was probed.
            batch = self._details.get("global_batch_size", setup.space.global_batch_size)
            candidate = candidate_from_values(setup.space, {"global_batch_size": batch} | self._axes)
            if not self._details and setup.rules and (broken := broken_rules(setup.rules().all, candidate)):
                return Outcome("error", cause=f"not launched; rule {broken[0].name}: {broken[0].reason}"), True
            self._start(candidate)
        gang = self._gang
        assert gang is not None
        limit_s = self._details.get("time_limit_s") or setup.limits.trial_s
        self._save_output(gang.poll(min(_REPORT_INTERVAL_S, max(limit_s - gang.elapsed_s, 0))))
        stopped = None
        # Reaching this point after an out-of-memory report means that no scheduler acted on it.
        if not (gang.has_exited or gang.has_failed_rank or self._reported_oom):
            outcome = gang.outcome()
            if not (stopped := self._reason_to_end(gang, outcome, limit_s)):
                self._reported_oom = outcome.status == "oom"
                return outcome, False
        self._save_output(gang.stop())
        self._is_running = False
        ray.get(self._last_write, timeout=_WRITE_LIMIT_S)
        return gang.outcome(stopped), True

    def _reason_to_end(self, gang: Gang, so_far: Outcome, limit_s: float) -> str | None:
        """The limits that hold under any scheduler."""
        stall_s, long_run_steps = self._setup.limits.stall_s, self._details.get("long_run_steps")
        if gang.silent_s > min(stall_s, _EXIT_LIMIT_S) and gang.has_finished_training:
            return "hung_at_exit"
        if gang.silent_s > (stall_s if so_far.readings else self._details.get("start_stall_s", stall_s)):
            return "stall"
        if gang.elapsed_s >= limit_s:
            return "time_limit"
        if gang.is_hopeless:
            return "not_finite"
        return "enough" if long_run_steps and has_run_long_enough(so_far, long_run_steps) else None

    def _start(self, candidate: Candidate) -> None:
        orders = self._setup.writer.orders(candidate, self._folder, steps=self._details.get("long_run_steps"))
        orders = replace(orders, log_format=replace(orders.log_format, time_unit=self._details.get("time_unit")))
        files, folder = self._files, str(self._folder)
        self._gang = self._gang or Gang(ray.util.get_current_placement_group())
        ray.get(files.begin.remote(folder, orders.command.files), timeout=_WRITE_LIMIT_S)
        meeting = self._gang.start(orders)
        self._is_running = True
        late = {"master_addr": meeting.hosts[0], "master_port": meeting.master_port, "node_rank": 0}
        self._last_write = files.note_command.remote(folder, orders.command.resolve(trial_dir=folder, **late).argv)

    def _save_output(self, output: dict[int, bytes]) -> None:
        self._last_write = self._files.append.remote(str(self._folder), output)


def trainable(job: Job, trials_dir: str | os.PathLike[str], cpu: bool = False) -> Any:
    """A Trainable that runs the job's command for the layout in its config. Call it once Ray is up.

    Its results hold `metric` (NaN if there is none), `status`, `cause` and `peak_memory_mib`.
    Logs go to `trials_dir` on this machine. With `cpu`, Ray's GPUs are taken to be logical.
    """
    if not ray.is_initialized():
        raise InputError("start Ray first, with raytuner.tune.local_ray() or ray.init(address=...)")
    job = without_sampler(with_gpus_detected(job))
    check_launchable(job)
    writer = OrderWriter(command_builder(job, for_launch=True), log_format(job), cpu, user_environment())
    space = job_space(job)
    setup = TrialSetup(writer, space, limits_of(job), Path(trials_dir).absolute(), partial(rule_book, job, space))
    return placed_trainable(setup, Placement())


def placed_trainable(setup: TrialSetup, placement: Placement) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    files = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=here)(TrialFiles).remote()

    def resources(config: dict[str, Any]) -> Any:
        candidate = candidate_from_values(setup.space, config)
        if "trial" not in config:
            candidate = Candidate(dp_degree=setup.space.cluster.gpus, nodes=setup.space.cluster.nodes)
        bundles = placement.bundles(candidate)
        # After a fault the trial should be placed afresh. Tune reuses an actor only for an equal request, so we ask
        # for one byte of memory for each fault so far.
        if faults := config.get("trial", {}).get("faults_so_far"):
            bundles[0]["memory"] = faults
        # An empty first bundle puts the Trainable on the first GPU node, instead of on a node of its own.
        return tune.PlacementGroupFactory([{}, *bundles], **placement.options(candidate))

    return tune.with_resources(tune.with_parameters(LayoutTrial, shared=setup, files=files), resources)
