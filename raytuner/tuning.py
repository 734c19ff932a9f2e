"""The whole way from a job to its best layout."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import cluster_shape, strategy_name
from raytuner.errors import InputError
from raytuner.launch.command import CommandBuilder
from raytuner.launch.gpus import find_gpus, visible_devices, with_local_gpus
from raytuner.launch.launcher import check_launchable, check_program_exists
from raytuner.launch.visibility import warn_of_unseen_axes
from raytuner.report import labels
from raytuner.report.terminal import Terminal, short_path
from raytuner.results.best import export_command, rank_mesh
from raytuner.results.files import replace_file
from raytuner.results.fingerprint import cluster_fingerprint, job_fingerprint
from raytuner.results.folder import OutputFolder
from raytuner.results.history import history_row, write_csv
from raytuner.results.journal import Journal
from raytuner.results.outcome import TrialResult
from raytuner.results.ranking import contenders, rank_layouts
from raytuner.search.search import Search
from raytuner.session import Listener, Session, Trial
from raytuner.tune.cluster import connection, local_ray

logger = logging.getLogger("raytuner")


class _Reporter(Listener):
    def __init__(self, terminal: Terminal, journal: Journal, folder: OutputFolder, metric: str) -> None:
        self._terminal, self._journal, self._folder, self._metric = terminal, journal, folder, metric

    def started(self, trial: Trial) -> None:
        self._terminal.started(trial)

    def finished(self, result: TrialResult) -> None:
        self._terminal.finished(result)
        self.write_history()

    def write_history(self) -> None:
        write_csv(self._folder.history, [history_row(s, self._metric) for s in rank_layouts(self._journal.record)])


def tune_job(
    job: Job,
    out: str | os.PathLike[str] | None = None,
    *,
    cpu: bool = False,
    address: str | None = None,
    callbacks: Sequence[Any] = (),
) -> dict[str, Any] | None:
    """Does what `raytuner run` does. Returns the content of best.json, or None if no layout ran."""
    check_launchable(job)
    if not cpu and not address:
        if not find_gpus(visible_devices()):
            raise InputError("no NVIDIA GPU was found here; pass --address for a cluster, or --cpu to try things out")
        job = with_local_gpus(job)
    nodes, gpus_per_node = cluster_shape(job)
    builder = CommandBuilder(job, for_launch=True)
    if not address:
        check_program_exists(builder)
    search = Search(job)
    for warning in builder.warnings:
        logger.warning("%s", warning)
    warn_of_unseen_axes(builder, search.candidates)
    folder = OutputFolder.at(Path(out or Path("raytuner-results", job.source.stem if job.source else "job")))
    cluster = {
        "nodes": nodes,
        "gpus_per_node": gpus_per_node,
        "gpu_name": job.gpu_name,
        "gpu_memory_gib": job.gpu_memory_gib,
    }
    metric = job.metric_cfg.name or ""
    with folder.locked(), Terminal(metric, folder.trials) as terminal:
        journal = folder.open_journal(job_fingerprint(builder) | cluster_fingerprint(cluster))
        reporter = _Reporter(terminal, journal, folder, metric)
        session = Session(search, journal, reporter)
        session.resume(cluster)
        terminal.say(f"{labels.count(len(search.candidates), 'valid layout')}; strategy {strategy_name(job)}")
        if resumed := len(journal.record.current_trials()):
            terminal.say(f"Resuming after {labels.count(resumed, 'finished trial')}")
        if session.has_work():
            with contextlib.ExitStack() as stack:
                stack.enter_context(
                    connection(address) if address else local_ray(nodes * gpus_per_node if cpu else None)
                )
                from raytuner.tune.driver import run_trials

                run_trials(session, folder.trials, cpu, callbacks)
        reporter.write_history()
        terminal.show_ranking(journal.record)
        terminal.say(f"The search ended: {session.stop_reason}")
        best = None
        folder.best.unlink(missing_ok=True)
        if leaders := contenders(journal.record):
            candidate = search._locate(leaders[0].trial.candidate)[0]
            best = {"candidate": candidate.as_dict(), "metric": leaders[0].metric, "metric_name": metric}
            best |= export_command(builder, candidate, folder.best_files)
            best |= {"cluster": cluster, "mesh": rank_mesh(candidate)}
            replace_file(folder.best, json.dumps(best, indent=2) + "\n")
            terminal.show_best(best)
        journal.end_run(session.stop_reason or "", session.gave_up, best)
        terminal.say(f"Results are in {short_path(folder.root)}")
        return best
