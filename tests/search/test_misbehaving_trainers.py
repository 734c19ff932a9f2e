"""Whole runs on a stub trainer's lines, in which one bad trial would otherwise decide the winner."""

import math
import random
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


def test_a_clean_run_confirms_its_winner_and_warns_of_nothing():
    history = run("clean")
    assert len(history.of_kind(Kind.SEARCH)) == 3 and len(history.measurements) <= 6
    assert history.best().longest_run_steps == 60
    assert warnings_of(history) == ""


@pytest.mark.parametrize("keys", [{"confirm_steps": 0}, {"search_algo": {"name": "grid"}}, {"remeasure": 0}])
def test_the_confirmation_can_be_done_without(keys):
    assert run("leak", **keys).best().layout.micro_batch_size == 4


def test_a_winner_that_could_not_be_confirmed_says_what_to_set():
    assert "raise task_limit" in warnings_of(run("clean", task_limit=2))
    assert "{trial_steps}" in warnings_of(run("hang at exit"))


def test_a_trainer_that_ends_by_itself_is_confirmed_only_if_it_can_be_told_to_run_longer():
    def lines_of(layout, launch):
        return [f"step {step} tokens/s: {1000 + layout.micro_batch_size}" for step in range(1, 11)]

    histories = [run("clean", lines_of, trial_args=words) for words in ("--quiet", "--steps {trial_steps}")]
    assert [len(each.of_kind(Kind.CONFIRM)) for each in histories] == [0, 1]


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


def close_and_noisy(slow_launch):
    def lines_of(layout, launch):
        speed = (1000 + layout.micro_batch_size) * (0.6 if launch == slow_launch else 1)
        return (f"step {n} tokens/s: {speed * (1 + 0.1 * math.sin(7 * n)):.1f}" for n in range(1, 22))

    return lines_of


def test_under_a_grid_a_repeat_that_is_left_out_as_a_straggler_is_said():
    history = run("clean", close_and_noisy(slow_launch=2), remeasure=1, search_algo="grid")
    assert history.best().metric > 950
    assert re.search(r"repeated the winner at only 6\d% of its speed", warnings_of(history))


@pytest.mark.parametrize("case", ["recompiles", "slowly"])
def test_a_layout_that_takes_long_to_settle_wins_or_is_warned_of(case):
    def lines_of(layout, launch):
        mbs, noise = layout.micro_batch_size, random.Random(layout.micro_batch_size)
        for step in range(1, 61):
            seconds = {1: 0.060, 2: 0.054, 4: 0.050}[mbs] * noise.gauss(1, 0.003 if case == "recompiles" else 0.02)
            seconds += 0.5 * (mbs == 4 and case == "recompiles" and step in (1, 12, 15, 19))
            seconds *= 1 + 0.15 * math.exp(-step / 150) * (mbs == 4 and case == "slowly")
            yield f"step {step} | tokens/s: {512 / seconds:.0f}"

    history = simulate(raytuner.load_job(job_keys("clean")), lines_of, fewest_steps=20)
    assert history.best().layout.micro_batch_size == 4 or (case == "slowly" and "still moving" in warnings_of(history))


@pytest.mark.parametrize(
    ("keys", "has_fault", "winner"), [({"task_limit": 3}, False, 2), ({"max_retries": 1}, True, 1)]
)
def test_neither_the_budget_nor_a_fault_costs_the_confirmation(keys, has_fault, winner):
    def lines_of(layout, launch):
        if has_fault and layout.micro_batch_size == 2:
            raise Crash(
                "Traceback (most recent call last):\nRuntimeError: CUDA error: uncorrectable ECC error encountered"
            )
        yield from log_lines("leak", layout.micro_batch_size, launch)

    assert run("leak", lines_of, gpu_name="A100", **keys).contenders()[0].layout.micro_batch_size <= winner
