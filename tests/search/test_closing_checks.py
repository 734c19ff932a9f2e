"""Whole runs on a stub trainer's lines, in which one bad trial would otherwise decide the winner."""

import math
import re

import pytest

import raytuner
from raytuner.core.cluster import LOGICAL_GPU_NAME
from raytuner.job.splitting import limits_of
from raytuner.report.winner import caveats
from raytuner.results.measurement import Kind
from tests.misbehaving_trainer import CASES, Crash, job_keys, log_lines
from tests.simulated_cluster import SimulatedCluster
from tests.simulated_runs import run_on_cluster, simulate


def run(case, lines_of=None, **keys):
    lines_of = lines_of or (lambda layout, launch: log_lines(case, layout.micro_batch_size, launch))
    return simulate(raytuner.load_job(job_keys(case) | keys), lines_of)


def warnings_of(history):
    return " ".join(caveats(history, history.best(), limits_of(raytuner.load_job(job_keys("clean"))), True))


@pytest.mark.parametrize("gpu_name", ["A100", LOGICAL_GPU_NAME], ids=["large first", "small first"])
@pytest.mark.parametrize("case", CASES)
def test_the_right_layout_wins_on_a_misbehaving_trainer(case, gpu_name):
    assert run(case, gpu_name=gpu_name).best().layout.micro_batch_size == CASES[case][0]


@pytest.mark.parametrize("fewest_steps", [21, 25, 38])
def test_a_rival_that_is_still_ramping_up_gets_a_longer_run(fewest_steps):
    def lines_of(layout, launch):
        return log_lines("batch ramp", layout.micro_batch_size, launch)

    history = simulate(raytuner.load_job(job_keys("batch ramp")), lines_of, fewest_steps=fewest_steps)
    assert history.best().layout.micro_batch_size == 4


def test_a_clean_run_pays_for_one_confirmation_and_warns_of_nothing():
    history = run("clean")
    assert [each.trial.kind for each in history.measurements] == [Kind.SEARCH] * 3 + [Kind.CONFIRM]
    assert history.best().longest_run_steps == 60
    assert warnings_of(history) == ""


@pytest.mark.parametrize("keys", [{"confirm_steps": 0}, {"search_algo": {"name": "grid"}}, {"task_limit": 3}])
def test_the_confirmation_can_be_done_without(keys):
    assert run("leak", **keys).best().layout.micro_batch_size == 4


def test_a_winner_that_could_not_be_confirmed_says_what_to_set():
    assert "raise task_limit" in warnings_of(run("clean", task_limit=3))
    assert "{trial_steps}" in warnings_of(run("hang at exit"))


@pytest.mark.parametrize(("trial_args", "confirmations"), [("--quiet", 0), ("--steps {trial_steps}", 1)])
def test_a_trainer_that_ends_by_itself_runs_again_only_if_it_can_be_told_to_run_longer(trial_args, confirmations):
    assert len(run("hang at exit", trial_args=trial_args).of_kind(Kind.CONFIRM)) == confirmations


def test_too_few_readings_are_said():
    history = run("clean", lambda layout, launch: [f"step 100 tokens/s: {1000 + layout.micro_batch_size}"])
    assert "too few logged values" in warnings_of(history)


def test_a_figure_that_never_settles_is_said():
    history = run("clean", lambda layout, launch: (f"step {n} tokens/s: {1000 + 5 * n}" for n in range(1, 200)))
    assert "still moving" in warnings_of(history)


def test_a_layout_that_always_crashes_gets_just_one_more_try():
    def lines_of(layout, launch):
        if layout.micro_batch_size == 4:
            raise Crash("Segmentation fault")
        yield from log_lines("clean", layout.micro_batch_size, launch)

    history = run("clean", lines_of)
    assert [each.status for each in history.measurements if each.layout.micro_batch_size == 4] == ["error"] * 2
    assert history.best().layout.micro_batch_size == 2


@pytest.mark.parametrize(
    ("per", "micro_batches_per_s", "winner"),
    [
        (None, {1: 10.0, 2: 5.5, 4: 3.25}, (4, 1.625)),
        (None, {1: 10.0, 2: 11.0, 4: 13.0}, (4, 13.0)),
        ("step", {1: 10.0, 2: 5.5, 4: 3.25}, (1, 10.0)),
        ("micro_batch", {1: 10.0, 2: 11.0, 4: 13.0}, (4, 6.5)),
    ],
    ids=["shown to count micro-batches", "shown to count steps", "said to count steps", "said to count micro-batches"],
)
def test_what_a_bar_counts(per, micro_batches_per_s, winner):
    def lines_of(layout, launch):
        rate = micro_batches_per_s[layout.micro_batch_size]
        return (f"Epoch 0: 1%|# | {n}/500 [00:{n // 9:02}<00:09, {rate}it/s]" for n in range(1, 500))

    metric = {"name": "it/s", "OptimizationDirection": "Maximize"} | ({"per": per} if per else {})
    best = run("micro-batch bar", lines_of, metric_cfg=metric).best()
    assert (best.layout.micro_batch_size, best.metric) == winner


@pytest.mark.parametrize("seed", [1, 2])
def test_a_straggler_and_a_passing_fault_do_not_change_the_winner(seed):
    share, _ = run_on_cluster(SimulatedCluster(seed), seed, has_trouble=True)
    assert share >= 0.98


def test_an_early_straggler_is_measured_again_before_it_misleads_the_search():
    _, history = run_on_cluster(SimulatedCluster(0), 0, has_trouble=True)
    kinds = [each.trial.kind for each in history.measurements]
    assert Kind.SEARCH in kinds[kinds.index(Kind.RECHECK) :]


def close_and_noisy(slow_launch):
    def lines_of(layout, launch):
        speed = (1000 + layout.micro_batch_size) * (0.6 if launch == slow_launch else 1)
        return (f"step {n} tokens/s: {speed * (1 + 0.1 * math.sin(7 * n)):.1f}" for n in range(1, 22))

    return lines_of


def test_a_repeat_that_is_left_out_as_a_straggler_is_said():
    history = run("clean", close_and_noisy(slow_launch=2), remeasure=1, confirm_steps=0)
    assert history.best().metric > 950
    assert re.search(r"repeated the winner at only 6\d% of its speed", warnings_of(history))
    assert "straggler" not in warnings_of(run("clean", close_and_noisy(slow_launch=None), remeasure=1, confirm_steps=0))


def test_the_last_trial_of_the_budget_confirms_the_winner():
    def fourth(limit):
        history = run("clean", close_and_noisy(None), task_limit=limit, trial_args="--steps {trial_steps}")
        return history.measurements[3].trial.kind

    assert (fourth(4), fourth(20)) == (Kind.CONFIRM, Kind.REPEAT)
