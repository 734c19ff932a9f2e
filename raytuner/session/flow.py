"""The whole way from a job to its best layout."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from raytuner.build import JobParts, search_engine
from raytuner.command.builder import warn_of_unseen_axes
from raytuner.command.difference import command_changes
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError, RunError, counted, logger, short_path
from raytuner.core.secrets import hide_secrets, secrets_in
from raytuner.job.schema import Job
from raytuner.job.settings import JobFile
from raytuner.job.splitting import cluster_request
from raytuner.node.orders import OrderWriter
from raytuner.paddle.dp_estimation import scaled_up, target_nodes
from raytuner.paddle.history_import import history_to_take_over
from raytuner.paddle.output_files import PaddleFiles
from raytuner.preflight import (
    check_isolation,
    check_launchable,
    check_program_exists,
    missing_container,
    warn_of_command,
    warn_of_contradictions,
)
from raytuner.report.costs import cost_sentences, payback_of_search
from raytuner.report.formatting import isolation_note
from raytuner.report.insights import explanation
from raytuner.report.page import write_report
from raytuner.report.plan_view import search_cost, search_cost_sentence
from raytuner.report.terminal import Terminal
from raytuner.report.winner import CURRENT_LAYOUT, Margin, caveats, margins
from raytuner.search.setting_runs import SettingRuns
from raytuner.search.trial_queue import TrialQueue
from raytuner.session.best_command import export_command
from raytuner.session.fingerprint import job_fingerprint, space_fingerprint
from raytuner.session.options import Options, output_files
from raytuner.session.progress import Progress
from raytuner.session.resume import cluster_entry, reason_it_ended, resume, take_over
from raytuner.store.best import (
    MEASURED_KEYS,
    load_plan,
    measured_entries,
    rank_mesh,
    save_plan,
    without_secrets,
    write_sbatch,
)
from raytuner.store.entries import Fingerprint, RunEntry, cluster_fingerprint
from raytuner.store.files import replace_file
from raytuner.store.journal import Journal
from raytuner.tune.private_ray import user_environment
from raytuner.tune.site import Site, is_ray_running


class Winner(NamedTuple):
    layout: Candidate
    entry: dict[str, Any]
    """The content of best.json."""
    margins: Sequence[Margin] = ()
    costs: Sequence[str] = ()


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
    options = Options(Path(out) if out else None, cpu, address, callbacks=callbacks)
    return None if options.is_left_to_another_task() else run_session(job, options)


def run_session(job: Job, options: Options) -> dict[str, Any] | None:
    # A bad command is to be refused before Ray is started or joined, which takes seconds.
    check_launchable(parts := JobParts(job, is_launched=True))
    if not (options.cluster_address or is_ray_running()):
        if problem := missing_container(job):
            logger.warning("%s", problem)
        check_program_exists(parts.builder)
    files = output_files(job, options)
    files.folder.require_no_foreign_files(_tables_written_unasked(job, files))
    with options.site(cluster_request(job), parts.limits) as site:
        # An adapter may read the cluster's keys from the job, and so may a placeholder.
        check_launchable(parts := parts.changed(**asdict(site.survey())))
        session = _Session(parts, site, files, options)
        with files.folder.locked(), session.terminal:
            return session.run()


def _tables_written_unasked(job: Job, files: PaddleFiles) -> list[Path]:
    """The drop-in is meant to write where Paddle does, and a history that is taken over is copied first."""
    taken_over = job.resume_csv_file_path and JobFile(job.source).output_path(job.resume_csv_file_path)
    return [path for path in PaddleFiles.within(files.folder).tables if path != taken_over]


class _Session:
    def __init__(self, parts: JobParts, site: Site, files: PaddleFiles, options: Options) -> None:
        job, builder = self._job, self._builder = parts.job, parts.builder
        self._parts, self._site, self._options = parts, site, options
        self._files, self._folder = files, files.folder
        self._earlier_results: list[str] = []
        self._engine = search_engine(parts, self._earlier_results.append, self._folder.root)
        warn_of_command(builder, site.cpu, is_local=not site.is_cluster)
        warn_of_contradictions(parts)
        warn_of_unseen_axes(builder, self._engine.space.candidates)
        self._warn_of_doubtful_unit()
        self._secrets = secrets_in(job.command or (), {**os.environ, **job.env})
        self._cluster = cluster_entry(job)
        self._fingerprint = job_fingerprint(job, builder) | cluster_fingerprint(self._cluster)
        self.terminal = Terminal(parts.metric.name, self._folder.trials, files.log, self._secrets)

    def run(self) -> dict[str, Any] | None:
        job = self._job
        for summary in self._earlier_results:
            self.terminal.say(summary)
        plan_fingerprint = self._fingerprint | space_fingerprint(job)
        winner = self._reuse_plan(job.tuner_load_path, plan_fingerprint) if job.tuner_load_path else None
        if winner is None and job.tuner_run_mode == "run_only":
            raise InputError("tuner_run_mode is run_only, but there is no plan to run; use tuner_and_run to search")
        winner = winner or (self._estimate_best() if self._engine.settings.name == "rule_based" else self._find_best())
        if winner is None:
            what = "ran with your own batch" if self._engine.history.ranking() else "ran"
            self.terminal.say(f"No layout {what}. The logs are in {short_path(self._folder.trials)}", "red")
            return None
        replace_file(self._folder.best, json.dumps(winner.entry, indent=2) + "\n")
        self.terminal.show_best(winner.layout, winner.entry, winner.margins)
        if winner.entry["nodes"] > 1 or job.srun_options:
            script = write_sbatch(self._folder.best_files, winner.entry, job.srun_options or ())
            self.terminal.say(f"Under Slurm, add your time limit and partition to {short_path(script)}, and submit it")
        self.terminal.say(f"Results are in {short_path(self._folder.root)}")
        self.terminal.show_answer(winner.entry, winner.margins, winner.costs)
        if job.tuner_save_path:
            save_plan(self._parts.file.output_path(job.tuner_save_path), winner.entry, plan_fingerprint)
        if self._goes_on_to_train() and winner.layout.role == "layout":
            self._train(winner.layout)
        return winner.entry

    def _warn_of_doubtful_unit(self) -> None:
        metric, candidates = self._engine.history.objective.metric, self._engine.space.candidates
        if metric.is_per_in_doubt and len({c.gradient_accumulation_steps for c in candidates}) > 1:
            logger.warning(
                "%r may count optimizer steps or micro-batches, and the layouts differ in their accumulation. "
                "The trials will be used to tell which; to be sure, set metric_cfg.per to step or micro_batch",
                metric.name,
            )

    def _reuse_plan(self, name: str, fingerprint: Fingerprint) -> Winner | None:
        path, engine = self._parts.file.output_path(name), self._engine
        if (plan := load_plan(path, fingerprint, self._cluster)) is None:
            return None
        if plan["metric"] is None and engine.settings.name != "rule_based":
            logger.warning("the saved plan %s is not used: it is only an unmeasured estimate", path)
            return None
        if engine.is_probing:
            engine = search_engine(
                self._parts.changed({"global_batch_size": plan["global_batch_size"]}), say=lambda summary: None
            )
        if (layout := engine.find(plan["candidate"], plan["global_batch_size"])) is None:
            logger.warning("the saved plan %s is not used: its layout is not valid for this job", path)
            return None
        self.terminal.say(f"Reusing the saved plan {short_path(path)}; no trial is needed")
        return self._winner(layout, {key: plan[key] for key in MEASURED_KEYS if key in plan})

    def _estimate_best(self) -> Winner:
        layout = self._engine.ranked_by_estimate()[0]
        return self._winner(layout, {"metric": None, "estimate": asdict(self._engine.estimate(layout))})

    def _find_best(self) -> Winner | None:
        history = self._engine.history
        self._site.check_capacity(max(self._engine.space.candidates, key=lambda c: (c.nodes, c.num_gpus)))
        journal = self._folder.open_journal(self._fingerprint, self._files.tables)
        queue, run = self._resume(journal)
        if queue.has_work():
            check_isolation(self._parts, self._site.hosts_without_fence)
            if self._job.isolation is None:
                self.terminal.say("Trials can change your files; add `isolation: auto` to the job to prevent that")
            if not (history.measurements or self._engine.is_probing) and self._engine.settings.name == "optuna":
                cost = search_cost(self._engine, self._parts.limits, self._parts.batch_reaches_trainer)
                self.terminal.say(search_cost_sentence(cost, on_cpu=self._site.cpu))
            self._folder.best.unlink(missing_ok=True)
            try:
                self._run_trials(queue)
            except (KeyboardInterrupt, RunError, InputError):
                with contextlib.suppress(RunError):
                    write_report(history, run, {}, self._folder.report)
                raise
        assert queue.ending
        self.terminal.end_live_display()
        self._files.write_tables(history, run)
        self.terminal.show_ranking(history)
        self.terminal.say(f"The search ended: {queue.ending.message}")
        if note := isolation_note(history):
            self.terminal.say(hide_secrets(note, self._secrets))
        if history.from_elsewhere and self._engine.estimator().speeds.earlier_results_mislead:
            self.terminal.say(
                "The earlier results foretold the trials here poorly, so the search relied on them less.", "yellow"
            )
        winner = None
        if leaders := history.contenders():
            warnings = caveats(history, leaders[0], self._parts.limits, self._engine.settings.name == "optuna")
            sure = {"confidence": planner.confidence()} if (planner := queue.planner) else {}
            entries = measured_entries(history, leaders[0]) | sure | {"gpu_hours": round(history.gpu_hours, 4)}
            if self._engine.space.settings.axes.speed_settings:
                entries["settings"] = SettingRuns(self._engine, self._parts.limits.trial_steps).findings(leaders[0])
            leads = margins(history, run)
            entries["gain"] = next((each.gain for each in leads if each.rival == CURRENT_LAYOUT), None)
            entries["payback_hours"] = payback_of_search(history)
            winner = self._winner(leaders[0].layout, entries | {"warnings": warnings})
            winner = winner._replace(margins=leads, costs=[*cost_sentences(history, run)])
        stored = without_secrets(winner.entry, self._secrets) if winner else None
        ending = journal.end_run(queue.ending, stored, explanation(self._engine))
        write_report(history, run, ending, self._folder.report)
        return winner

    def _resume(self, journal: Journal) -> tuple[TrialQueue, RunEntry]:
        job, engine, history = self._job, self._engine, self._engine.history
        step_time, framework = job.search_algo.conversion.step_time, self._parts.framework
        csv = history_to_take_over(job, self._files, has_results=bool(journal.found.trials))
        run = resume(job, engine, journal, self._options, csv.digest if csv else None, self._earlier_results)
        noun = "batch-size probe" if engine.is_probing else "valid layout"
        self.terminal.say(f"{counted(len(engine.space.candidates), noun)}; strategy {engine.settings.name}")
        if history.measurements:
            crashed = sum(each.status not in ("ok", "oom") for each in history.measurements)
            hint = f"; --retry-failed would run the {crashed} that failed again" if crashed else ""
            self.terminal.say(f"Resuming after {counted(len(history.measurements), 'finished trial')}{hint}")
        progress = Progress(self.terminal, self._files, self._builder, engine, run)
        queue = TrialQueue(engine, self._parts.limits, journal.add, progress, self._parts.batch_reaches_trainer)
        queue.ending = reason_it_ended(journal.found, run, job, bool(engine.availability.available.any()))
        queue.runs_first_trial_alone = bool(framework and framework.prepares_data_once)
        if csv and (count := take_over(queue, csv.results(engine.space.settings, run.metric, step_time))):
            progress.note(
                f"Took {counted(count, 'result')} over from {short_path(csv.path)}. It does not record the "
                f"model or the command; if they have changed since, remove it and {short_path(self._folder.root)}"
            )
        return queue, run

    def _run_trials(self, queue: TrialQueue) -> None:
        self._site.connect()
        # Tune is slow to import, so it is loaded only now, while Ray's workers start.
        from raytuner.tune.driver import run_trials

        with self._site.watched():
            run_trials(queue, self._site, self._order_writer(), self._folder, self._options.callbacks)

    def _order_writer(self) -> OrderWriter:
        return self._parts.order_writer(self._site.cpu, user_environment())

    def _winner(self, layout: Candidate, measured: dict[str, Any]) -> Winner:
        to_train, framework = layout, self._parts.framework
        is_paddle = self._options.like_paddle or bool(framework and framework.uses_paddle_launcher)
        if layout.role == "replica":
            # A replica stands for a layout of the large cluster, and that is the one to train with.
            to_train = scaled_up(layout, target_nodes(self._engine.space.settings, self._job))
        entry = {
            "candidate": layout.as_dict(),
            "global_batch_size": layout.global_batch_size,
            "metric_name": self._parts.metric.name,
            "measured": measured["metric"] is not None,
            **measured,
            **export_command(self._builder, to_train, self._folder.best_files, is_paddle),
            "changes": command_changes(
                self._builder, to_train, self._engine.phase.current_layout, self._folder.best_files
            ),
            "cluster": self._cluster,
            "mesh": rank_mesh(to_train),
        }
        if cautions := [caution for editor in self._builder.editors for caution in editor.cautions(to_train)]:
            entry["warnings"] = [*dict.fromkeys([*entry.get("warnings", ()), *cautions])]
        return Winner(layout, entry)

    def _goes_on_to_train(self) -> bool:
        if os.environ.get("PADDLE_AUTO_PARALLEL_STAGE", "run") != "run":
            return False
        if self._job.tuner_run_mode:
            return self._job.tuner_run_mode != "tuner_only"
        return self._options.like_paddle if self._job.run_best is None else self._job.run_best

    def _train(self, layout: Candidate) -> None:
        log_dir = Path(self._job.best_cfg_dir).absolute() if self._job.best_cfg_dir else self._folder.final_logs
        self.terminal.say(f"Training with it; the logs are in {short_path(log_dir)}")
        self._site.connect()
        self.terminal.end_live_display()
        from raytuner.tune.direct_runs import train

        train(self._site, self._order_writer(), layout, log_dir)
