"""Hands a search the results that its journal holds, and those of a history CSV such as Paddle's."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from raytuner.core.candidate import Candidate
from raytuner.job.schema import Job
from raytuner.job.splitting import cluster_request
from raytuner.paddle.dp_estimation import conversion_of
from raytuner.results.measurement import Ending, EndReason, Outcome, measure
from raytuner.search.engine import SearchEngine
from raytuner.search.trial_queue import TrialQueue
from raytuner.session.fingerprint import space_fingerprint
from raytuner.session.options import Options
from raytuner.store.entries import RunEntry, TrialEntry, digest
from raytuner.store.journal import Journal, JournalContent


def cluster_entry(job: Job) -> dict[str, object]:
    """The cluster, as the journal and best.json describe it."""
    return asdict(replace(cluster_request(job), nodes=job.nodes or 1))


def resume(
    job: Job, engine: SearchEngine, journal: Journal, options: Options, imported: str | None, earlier: list[str]
) -> RunEntry:
    """Replays the journal into the engine, and opens a new run in it."""
    stored, objective = journal.found, engine.history.objective
    outside_space, forgotten = [], []
    for entry in stored.trials:
        layout = None
        if entry.job_id in stored.forgotten:
            pass
        elif _deserves_another_try(entry, stored.trials, options.retry_failed):
            forgotten.append(entry.job_id)
        elif (layout := engine.find(_searched_values(entry, stored.run, engine), entry.global_batch_size)) is None:
            outside_space.append(entry.job_id)
        settings = engine.space.settings
        measurement = measure(entry.trial(settings.model, settings.cluster, layout), entry.outcome, objective.metric)
        if layout:
            engine.record(measurement)
        else:
            engine.history.set_aside.append(measurement)
    step_time, candidates, current = job.search_algo.conversion.step_time, engine.space.candidates, engine.current_index
    run = RunEntry(
        metric=objective.metric.name,
        maximize=objective.metric.maximize,
        cluster=cluster_entry(job),
        strategy=engine.settings.name,
        candidates=len(candidates),
        memory_limit_mib=objective.memory_limit_mib,
        conversion=conversion_of(job),
        step_time_label=step_time if step_time != objective.metric.name else None,
        current_layout=None if current is None else candidates[current].as_dict(),
        imported=imported,
        outside_space=outside_space,
        forgotten=forgotten,
        metric_unit=objective.metric.unit,
        metric_per=objective.metric.per,
        is_per_in_doubt=objective.metric.is_per_in_doubt,
        model_cfg=job.model_cfg.model_dump(exclude_defaults=True),
        space=digest(space_fingerprint(job)),
        training_tokens=options.cost_basis.tokens,
        gpu_hour_price=options.cost_basis.price,
        earlier_results=[*earlier],
        settings=dict(engine.space.settings.axes.reference_settings),
        allow_numerics=[*job.allow_numerics],
    )
    journal.begin_run(run)
    return run


def _searched_values(entry: TrialEntry, before: RunEntry | None, engine: SearchEngine) -> dict[str, Any]:
    """A result stays when the job stops searching a setting, if that was at its reference."""
    gone = {
        name: value
        for name, value in (before.settings if before else {}).items()
        if name not in engine.space.settings.axes.names
    }
    return {name: value for name, value in entry.candidate.items() if name not in gone or gone[name] != value}


def reason_it_ended(stored: JournalContent, run: RunEntry, job: Job, has_untried: bool) -> Ending | None:
    """A search that ended by itself stays ended while its job is the same, even if a release estimates anew."""
    before, reason = stored.run, stored.ending.get("end_reason")
    has_converged = reason == EndReason.CONVERGED and job.search_algo.stop_when_converged
    if before is None or not (has_converged or (reason == EndReason.EXHAUSTED and not has_untried)) or run.forgotten:
        return None
    names = ["strategy", "candidates", "memory_limit_mib", "current_layout", "outside_space"]
    names += ["metric_per", "earlier_results", "settings"]
    is_same = before.space in (None, run.space) and all(getattr(before, name) == getattr(run, name) for name in names)
    return Ending(EndReason(str(reason)), stored.ending["reason"]) if is_same else None


def take_over(queue: TrialQueue, results: Iterable[tuple[Candidate, Outcome]]) -> int:
    """Adds results from elsewhere, for the layouts of this space that have none. Returns how many."""
    known = {measurement.layout for measurement in queue.engine.history.measurements}
    count_before = len(known)
    for layout, outcome in results:
        candidate = queue.engine.find(layout.as_dict(), layout.global_batch_size)
        if candidate is not None and candidate not in known:
            known.add(candidate)
            queue.take_over(candidate, outcome)
    return len(known) - count_before


def _deserves_another_try(entry: TrialEntry, entries: Sequence[TrialEntry], retry_failed: bool) -> bool:
    """Where nothing has ever run, the cause was most likely not the layout, and may have been mended by now."""
    outcome, is_probe = entry.outcome, entry.role == "probe"
    if outcome.status == "ok" or outcome.fault:
        return outcome.fault
    if any(other.repeat_of == entry.job_id and other.outcome.status == "ok" for other in entries):
        # It has had its second try, and that went well.
        return False
    has_success = any(other.outcome.status == "ok" and (other.role == "probe") == is_probe for other in entries)
    if is_probe:
        # A failed probe fixed the batch size, on which all later results rest.
        return not has_success
    return retry_failed or not (has_success or (outcome.status == "oom" and outcome.exhausted != "killed"))
