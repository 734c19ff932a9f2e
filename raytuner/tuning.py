"""The whole way from a job to its best layout."""

import contextlib
import json
import logging
import os
import shutil
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raytuner.config.ready_made import ready_made_jobs
from raytuner.config.schema import Job
from raytuner.config.settings import output_path, strategy_name
from raytuner.errors import InputError, RunError
from raytuner.launch.command import CommandBuilder
from raytuner.launch.launcher import Launcher, check_launchable, check_program_exists
from raytuner.launch.visibility import warn_of_unseen_axes
from raytuner.progress import Progress
from raytuner.report import labels
from raytuner.report.margins import margins
from raytuner.report.page import write_report
from raytuner.report.terminal import Terminal, short_path
from raytuner.results.best import export_command, measurements, rank_mesh
from raytuner.results.files import replace_file, write_failure
from raytuner.results.fingerprint import cluster_fingerprint, digest, job_fingerprint
from raytuner.results.folder import OutputFolder
from raytuner.results.history import write_histories
from raytuner.results.journal import Record
from raytuner.results.paddle_history import read_history
from raytuner.results.plan import load_plan, save_plan, space_fingerprint
from raytuner.results.ranking import contenders
from raytuner.search.search import Search
from raytuner.session import Session
from raytuner.space.candidate import Candidate
from raytuner.space.probes import with_batch
from raytuner.space.replicas import scaled_up
from raytuner.tune.cluster import user_environment
from raytuner.tune.site import Site, is_ray_running

logger = logging.getLogger("raytuner")

_MEASURED_KEYS = ("metric", "measurements", "peak_memory_mib", "over_memory_limit", "estimate")

Winner = tuple[Candidate, dict[str, Any]]
"""A candidate, and its entry for best.json."""


@dataclass
class Options:
    out: Path | None = None
    cpu: bool = False
    address: str | None = None
    devices: list[str] | None = None
    like_paddle: bool = False
    retry_failed: bool = False
    callbacks: Sequence[Any] = ()

    @property
    def cluster_address(self) -> str | None:
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address == "local" else address or None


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
    check_launchable(job)
    builder = CommandBuilder(job, for_launch=True)
    if not (options.cluster_address or is_ray_running()):
        check_program_exists(builder)
    folder = _output_folder(job, options)
    with Site(job, options.cpu, options.cluster_address, options.devices) as site:
        site.survey()
        tuning = _Tuning(site, folder, options)
        with folder.locked(), tuning.terminal:
            return tuning.run()


def _output_folder(job: Job, options: Options) -> OutputFolder:
    name = Path("raytuner-results", job.source.stem if job.source else "job")
    # `ray job submit` unpacks the working directory there, and removes it some time after the job.
    is_temporary = "working_dir_files" in Path.cwd().parts
    if options.like_paddle and job.source:
        # A ready-made job lies in the package, which is no place for results.
        job_file = Path(job.source.name) if job.source in ready_made_jobs().values() else job.source
        folder = OutputFolder.beside(job_file, options.out or (Path.home() / name if is_temporary else None))
    else:
        folder = OutputFolder.at(options.out or (Path.home() / name if is_temporary else name))
    if is_temporary and folder.root.is_relative_to(Path.cwd()):
        logger.warning(
            "%s lies in the job's temporary working directory; pass an absolute --out to keep it", folder.root
        )
    elif is_temporary:
        logger.warning(
            "the job's working directory is temporary; results go to %s on %s", folder.root, socket.gethostname()
        )
    return folder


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
        is_probed = self._job.model_cfg.global_batch_size is None
        search = Search(with_batch(self._job, plan["global_batch_size"])) if is_probed else self._search
        if (candidate := Session(search).find(plan["candidate"], plan["global_batch_size"])) is None:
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
        history, history_digest = self._history_to_take_over(record)
        session.resume(self._cluster, history_digest, self._options.retry_failed)
        noun = "batch-size probe" if self._search._is_probing else "valid layout"
        terminal.say(f"{labels.count(len(self._search.candidates), noun)}; strategy {strategy_name(self._job)}")
        if resumed := len(record.current_trials()):
            terminal.say(f"Resuming after {labels.count(resumed, 'finished trial')}")
        if history:
            self._take_over(history, session)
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
            candidate = session.find(leaders[0].trial.candidate, leaders[0].trial.global_batch_size)
            assert candidate is not None
            measured = measurements(record, leaders[0]) | {"measurements": leaders[0].measurements}
            winner = self._winner(candidate, measured)
        journal.end_run(session.stop_reason or "", session.gave_up, winner[1] if winner else None)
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

    def _history_to_take_over(self, record: Record) -> tuple[Path | None, str | None]:
        name, path = self._job.resume_csv_file_path, self._folder.paddle_history
        if name:
            path = output_path(self._job, name)
            if not path.exists():
                logger.warning("resume_csv_file_path: %s does not exist, so nothing is taken from it", path)
        # Once there is a journal, the history is only a view of it.
        if path is None or not path.is_file() or (record.trials and path in self._folder.histories):
            return None, None
        history_digest = digest(path.read_bytes())
        if self._folder.was_imported_earlier(history_digest):
            logger.warning("%s belongs to the results that were set apart, and is not used", path)
            return None, None
        return path, history_digest

    def _take_over(self, history: Path, session: Session) -> None:
        results = list(read_history(history, self._search.job))
        if self._options.like_paddle or history in self._folder.histories:
            copy = history.with_stem(f"{history.stem}_copy")
            try:
                shutil.copyfile(history, copy)
            except OSError as error:
                raise write_failure(copy, error) from None
        if count := session.take_over(results):
            self.terminal.say(
                f"Took {labels.count(count, 'result')} over from {short_path(history)}. It does not record the "
                f"model or the command; if they have changed since, remove it and {short_path(self._folder.root)}"
            )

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
