"""Whole runs without Ray or a clock, through the one trial loop: fed with made-up log lines, or with step times."""

import random
from collections import Counter
from dataclasses import replace

import raytuner
from raytuner.api import engine_of, parts_of, queue_of
from raytuner.logs.follower import LogFollower
from raytuner.logs.verdict import has_finished_training, judge
from tests.misbehaving_trainer import Crash, Hang


def simulate(job, lines_of, fewest_steps=0):
    """`lines_of(layout, launch)` gives a trial's log, for the real log reader. Returns the history.

    No trial is stopped early before `fewest_steps`, as in a live run whose steps are very quick.
    """
    search, launches = raytuner.Search(job), Counter()
    queue, form = queue_of(search), parts_of(search).log_format
    while orders := queue.next_attempt():
        launches[layout := orders.trial.layout] += 1
        lines = lines_of(orders.trial.launched_layout, launches[layout])
        queue.complete(orders, replace(_outcome(queue, orders, lines, form, fewest_steps), duration_s=5.0))
    return engine_of(search).history


def _outcome(queue, orders, lines, form, fewest_steps):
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
            if so_far.steps >= fewest_steps and (reason := queue.reason_to_stop(orders, so_far)):
                return verdict({}, reason)
    except Crash as crash:
        follower.feed(f"{crash}\n".encode())
        return verdict({0: 1})
    except Hang:
        return verdict({}, "hung_at_exit" if has_finished_training({0: follower.findings()}, {}, 0) else "stall")
    return verdict({0: 0})


def run_search(job, step_s, noise=0.01, seed=0, launch_s=90, peak_mib=lambda layout: None):
    """`step_s(layout, launch)` is a trial's settled step time, or its status. Returns the search and its trials."""
    search, draw, trials = raytuner.Search(job), random.Random(seed), []
    while trial := search.next_trial():
        trials.append(trial)
        seconds, spent_s = step_s(trial.layout, len(trials)), launch_s
        while not (isinstance(seconds, str) or trial.should_stop()):
            this_s = seconds * draw.lognormvariate(0, noise) * (2 if spent_s == launch_s else 1)
            spent_s += this_s
            trial.report(step_time_s=this_s)
        status = seconds if isinstance(seconds, str) else "ok"
        search.finish(trial, status, peak_mib(trial.layout) if status == "ok" else None, spent_s)
    return search, trials


def run_on_cluster(cluster, seed, has_trouble=False, **keys):
    """Returns the winner's share of the best speed, and the search. Steps vary by 3%, and none is shortened.

    With trouble, one of the first three launches that fit runs 20 to 50% slower, and one of the first six meets a
    passing fault: one of the hardware, or a crash that gives no reason.
    """
    draw, fitting = random.Random(f"trouble {seed}"), []
    straggler, faulty, slowdown = draw.randint(1, 3), draw.randint(1, 6), draw.uniform(1.2, 1.5)

    def step_s(layout, launch):
        if has_trouble and launch == faulty:
            return draw.choice(["fault", "error"])
        if failure := cluster.failure(layout):
            return "oom" if "out of memory" in failure else "error"
        fitting.append(layout)
        is_slowed = has_trouble and len(fitting) == straggler
        return cluster.seconds(layout) * (slowdown if is_slowed else 1)

    job = cluster.job(**{"task_limit": 100, "short_steps": False} | keys)
    search, _ = run_search(job, step_s, 0.03, seed, peak_mib=cluster.memory_mib)
    fastest_s = min(cluster.seconds(each) for each in search.candidates if not cluster.failure(each))
    return fastest_s / cluster.seconds(search.best), search
