"""Whole runs without Ray or a clock: the real log reader, early stopping and trial queue, fed with made-up lines."""

import random
from collections import Counter
from dataclasses import replace

from raytuner.build import JobParts, search_engine
from raytuner.job.splitting import limits_of
from raytuner.logs.follower import LogFollower
from raytuner.logs.verdict import has_finished_training, judge
from raytuner.results.measurement import measure
from raytuner.search.early_stop import has_run_long_enough, reason_to_stop
from raytuner.search.trial_queue import TrialQueue
from tests.misbehaving_trainer import Crash, Hang


def simulate(job, lines_of, peak_mib_of=None, fewest_steps=0):
    """`lines_of(layout, launch)` gives a trial's log, and `peak_mib_of(layout)` stands in for NVML.

    No trial is stopped early before `fewest_steps`, as in a live run with short steps. Returns the history.
    """
    queue, launches = TrialQueue(search_engine(JobParts(job)), limits_of(job)), Counter()
    while attempt := queue.next_attempt():
        launches[layout := attempt.trial.layout] += 1
        outcome = _outcome(
            attempt, lines_of(layout, launches[layout]), JobParts(job).log_format, queue.engine.history, fewest_steps
        )
        if peak_mib_of and outcome.status == "ok":
            outcome = replace(outcome, peak_memory_mib=peak_mib_of(layout), memory_source="nvml")
        queue.complete(attempt, outcome)
    return queue.engine.history


def _outcome(attempt, lines, form, history, fewest_steps):
    follower = LogFollower(form)

    def verdict(exit_codes, stopped=None):
        return judge({0: follower.findings()}, exit_codes, form, stopped)

    try:
        for line in lines:
            follower.feed(f"{line}\n".encode())
            if (so_far := verdict({})).status == "oom":
                return so_far
            if follower.findings().health.is_hopeless:
                return verdict({}, "not_finite")
            if attempt.long_run_steps:
                reason = "enough" if has_run_long_enough(so_far, attempt.long_run_steps) else None
            else:
                reason = reason_to_stop(
                    measure(attempt.trial, so_far, history.objective.metric), history.best(), history.objective
                )
            if reason and so_far.steps >= fewest_steps:
                return verdict({}, reason)
    except Crash as crash:
        follower.feed(f"{crash}\n".encode())
        return verdict({0: 1})
    except Hang:
        return verdict({}, "hung_at_exit" if has_finished_training({0: follower.findings()}, {}, 0) else "stall")
    return verdict({0: 0})


def run_on_cluster(cluster, seed, step_noise=0.03, run_noise=0.0, has_trouble=False, **keys):
    """Returns the winner's share of the best speed, and the history.

    With trouble, one of the first three launches that fit runs 20 to 50% slower, and one of the first six meets a
    passing fault: a hardware error, or a crash that gives no reason.
    """
    job, draw = cluster.job(**{"task_limit": 100} | keys), random.Random(f"trouble {seed}")
    straggler, faulty, slowdown = draw.randint(1, 3), draw.randint(1, 6), draw.uniform(1.2, 1.5)
    fault = draw.choice(["RuntimeError: CUDA error: uncorrectable ECC error encountered", "Segmentation fault"])
    counts, power = Counter(), -1 if job.metric_cfg.maximize else 1

    def lines_of(layout, launch):
        noise = random.Random(f"{seed} {layout} {launch}")
        counts["launches"] += 1
        if has_trouble and counts["launches"] == faulty:
            raise Crash(fault)
        if failure := cluster.failure(layout):
            raise Crash(failure)
        counts["fitting"] += 1
        seconds = cluster.seconds(layout) * noise.lognormvariate(0, run_noise)
        seconds *= slowdown if has_trouble and counts["fitting"] == straggler else 1
        for step in range(1, 1000):
            factor = noise.lognormvariate(0, step_noise) * (3 if step == 1 else 1)
            yield f"step {step} | {job.metric_cfg.name}: {(seconds * factor) ** power:.4f}"

    history = simulate(job, lines_of, cluster.memory_mib)
    fastest_s = min(cluster.seconds(c) for c in search_engine(JobParts(job)).space.candidates if not cluster.failure(c))
    return fastest_s / cluster.seconds(history.best().layout), history
