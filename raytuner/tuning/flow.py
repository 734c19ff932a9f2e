"""The whole way from a job to its best layout."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import output_path, require_job, strategy_name
from raytuner.errors import InputError, RunError
from raytuner.launch.command import CommandBuilder
from raytuner.launch.launcher import Launcher, check_launchable, check_program_exists
from raytuner.launch.visibility import warn_of_unseen_axes
from raytuner.report import labels
from raytuner.report.margins import margins
from raytuner.report.page import write_report
from raytuner.report.terminal import Terminal, short_path
from raytuner.results.best import export_command, measurements, rank_mesh
from raytuner.results.files import replace_file
from raytuner.results.fingerprint import cluster_fingerprint, job_fingerprint
from raytuner.results.folder import OutputFolder
from raytuner.results.history import write_histories
from raytuner.results.plan import load_plan, save_plan, space_fingerprint
from raytuner.results.ranking import contenders
from raytuner.search.search import Search
from raytuner.search.state import SearchState
from raytuner.space.candidate import Candidate
from raytuner.space.probes import with_batch
from raytuner.space.replicas import scaled_up
from raytuner.tune.cluster import user_environment
from raytuner.tune.site import Site, is_ray_running
from raytuner.tuning.options import Options, output_folder
from raytuner.tuning.progress import Progress
from raytuner.tuning.session import Session
from raytuner.tuning.takeover import history_to_take_over

logger = logging.getLogger("raytuner")

_MEASURED_KEYS = ("metric", "measurements", "peak_memory_mib", "over_memory_limit", "estimate")

Winner = tuple[Candidate, dict[str, Any]]
"""A candidate, and its entry for best.json."""


def tune_job(
    job: Job,
    out: str | os.PathLike[str] | None = None,
    *,
    cpu: bool = False,
    address: str | None = None,
    callbacks: Sequence[Any] = (),
) -> dict[str, Any] | None:
    """Does what `raytuner run` does. Returns the content of best.json, or None if no layout ran.

    `callbacks` are Ray Tune callbacks, such as its TensorBoard, MLflow and W&B loggers.
    """
    return run_tuning(job, Options(Path(out) if out else None, cpu, address, callbacks=callbacks))


def run_tuning(job: Job, options: Options) -> dict[str, Any] | None:
    check_launchable(require_job(job))
    builder = CommandBuilder(job, for_launch=True)
    if not (options.cluster_address or is_ray_running()):
        check_program_exists(builder)
    folder = output_folder(job, options)
    if strategy_name(job) == "rule_based" and folder.journal.exists():
        # An estimate must not replace a measured winner.
        folder = OutputFolder.at(folder.root / "estimate")
    with Site(job, options.cpu, options.cluster_address, options.devices) as site:
        site.survey()
        tuning = _Tuning(site, folder, options)
        with folder.locked(), tuning.terminal:
            return tuning.run()


class _Tuning:
    def __init__(self, site: Site, folder: OutputFolder, options: Options) -> None:
        self._job, self._site, self._folder, self._options = site.job, site, folder, options
        self._search = Search(self._job)
        self._builder = CommandBuilder(self._job, for_launch=True)
        for warning in self._builder.warnings:
            logger.warning("%s", warning)
        warn_of_unseen_axes(self._builder, self._search.candidates)
        self._cluster = site.describe()
        self._fingerprint = job_fingerprint(self._builder) | cluster_fingerprint(self._cluster)
        self._margins: list[tuple[str, str, str]] = []
        self.terminal = Terminal(self._job.metric_cfg.name or "", folder.trials, folder.paddle_log)

    def run(self) -> dict[str, Any] | None:
        job = self._job
        plan_fingerprint = self._fingerprint | space_fingerprint(job)
        winner = self._reuse_plan(plan_fingerprint) if job.tuner_load_path else None
        if winner is None and job.tuner_run_mode == "run_only":
            raise InputError("tuner_run_mode is run_only, but there is no plan to run; use tuner_and_run to search")
        winner = winner or (self._estimate_best() if strategy_name(job) == "rule_based" else self._find_best())
        if winner is None:
            self.terminal.say(f"No layout ran. The logs are in {short_path(self._folder.trials)}", "red")
            return None
        candidate, best = winner
        replace_file(self._folder.best, json.dumps(best, indent=2) + "\n")
        self.terminal.show_best(best, self._margins)
        self.terminal.say(f"Results are in {short_path(self._folder.root)}")
        if job.tuner_save_path:
            save_plan(output_path(job, job.tuner_save_path), best, plan_fingerprint)
        if self._goes_on_to_train() and candidate.role == "layout":
            self._train(candidate)
        return best

    def _reuse_plan(self, fingerprint: dict[str, str]) -> Winner | None:
        path = output_path(self._job, self._job.tuner_load_path or "")
        if (plan := load_plan(path, fingerprint, self._cluster)) is None:
            return None
        if plan["metric"] is None and strategy_name(self._job) != "rule_based":
            logger.warning("the saved plan %s is not used: it is only an unmeasured estimate", path)
            return None
        state = self._search._state
        if state.is_probing:
            state = SearchState(with_batch(self._job, plan["global_batch_size"]))
        if (candidate := state.find(plan["candidate"], plan["global_batch_size"])) is None:
            logger.warning("the saved plan %s is not used: its layout is not valid for this job", path)
            return None
        self.terminal.say(f"Reusing the saved plan {short_path(path)}; no trial is needed")
        measured: dict[str, Any] = {key: plan[key] for key in _MEASURED_KEYS if key in plan}
        return self._winner(candidate, measured)

    def _estimate_best(self) -> Winner:
        candidate = self._search.best
        assert candidate is not None
        estimate = self._search.estimate(candidate)
        return self._winner(candidate, {"metric": None, "estimate": asdict(estimate)})

    def _find_best(self) -> Winner | None:
        self._site.check_capacity(max(self._search.candidates, key=lambda c: (c.nodes, c.num_gpus)))
        folder, terminal = self._folder, self.terminal
        journal = folder.open_journal(self._fingerprint)
        record = journal.record
        session = Session(self._search, journal, Progress(terminal, record, folder, self._builder))
        history = history_to_take_over(self._job, folder, record)
        session.resume(self._cluster, history.digest if history else None, self._options.retry_failed)
        noun = "batch-size probe" if session.state.is_probing else "valid layout"
        terminal.say(f"{labels.count(len(self._search.candidates), noun)}; strategy {strategy_name(self._job)}")
        if resumed := len(record.current_trials()):
            crashed = sum(trial.outcome.status not in ("ok", "oom") for trial in record.current_trials())
            hint = f"; --retry-failed would run the {crashed} that failed again" if crashed else ""
            terminal.say(f"Resuming after {labels.count(resumed, 'finished trial')}{hint}")
        if history:
            history.hand_to(session, folder)
        if session.has_work():
            folder.best.unlink(missing_ok=True)
            self._site.connect()
            from raytuner.tune.driver import run_trials

            try:
                run_trials(session, self._site, folder, self._options.callbacks)
            except (KeyboardInterrupt, RunError):
                with contextlib.suppress(RunError):
                    write_report(record, folder.report)
                raise
        write_histories(record, folder)
        terminal.show_ranking(record)
        terminal.say(f"The search ended: {session.stop_reason}")
        winner = None
        if leaders := contenders(record):
            candidate = session.state.find(leaders[0].trial.candidate, leaders[0].trial.global_batch_size)
            assert candidate is not None
            measured = measurements(record, leaders[0]) | {"measurements": leaders[0].measurements}
            winner = self._winner(candidate, measured)
        journal.end_run(session.stop_reason or "", winner[1] if winner else None)
        write_report(record, folder.report)
        self._margins = margins(record)
        return winner

    def _winner(self, candidate: Candidate, measured: dict[str, Any]) -> Winner:
        # A replica stands for a layout of the large cluster, and that is the one to train with.
        to_train = scaled_up(self._job, candidate) if candidate.role == "replica" else candidate
        return candidate, {
            "candidate": candidate.as_dict(),
            "global_batch_size": candidate.global_batch_size,
            "metric_name": self._job.metric_cfg.name,
            "measured": measured["metric"] is not None,
            **measured,
            **export_command(self._builder, to_train, self._folder.best_files, self._options.like_paddle),
            "cluster": self._cluster,
            "mesh": rank_mesh(to_train),
        }

    def _goes_on_to_train(self) -> bool:
        if os.environ.get("PADDLE_AUTO_PARALLEL_STAGE", "run") != "run":
            return False
        if self._job.tuner_run_mode:
            return self._job.tuner_run_mode != "tuner_only"
        return self._options.like_paddle if self._job.run_best is None else self._job.run_best

    def _train(self, candidate: Candidate) -> None:
        log_dir = Path(self._job.best_cfg_dir).absolute() if self._job.best_cfg_dir else self._folder.final_logs
        self.terminal.say(f"Training with it; the logs are in {short_path(log_dir)}")
        self._site.connect()
        self.terminal.end_live_display()
        from raytuner.tune.final_run import train

        train(self._site, Launcher(self._job, self._site.cpu, user_environment()), candidate, log_dir)
