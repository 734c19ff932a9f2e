"""The time of a settled step, from logs whose true speed is known."""

import math
import random
import statistics

import pytest

from raytuner.logs.averaging import Averaging
from raytuner.logs.follower import LogFollower
from raytuner.logs.formats import LogFormat
from raytuner.logs.verdict import has_finished_training, judge


def findings(lines, form, ranks=1):
    follower = LogFollower(form, ranks=ranks)
    follower.feed("".join(f"{line}\n" for line in lines).encode())
    return follower.findings()


def outcome(lines, metric="tps", ranks=1, **averaging):
    form = LogFormat(metric, given_averaging=Averaging(metric == "tps", **averaging))
    return judge({0: findings(lines, form, ranks)}, {0: 0}, form)


def rates(times_s, every=1):
    """A log of 1,000 tokens per step."""
    return [f"step {every * number} | tps: {1000 / time_s:.3f}" for number, time_s in enumerate(times_s, start=1)]


def noisy(times_s, noise=0.01, seed=0):
    draw = random.Random(seed)
    return [time_s * draw.gauss(1, noise) for time_s in times_s]


def test_time_is_averaged_and_not_the_rate():
    times_s = [1.0] * 9 + [0.8, 1.2] * 10
    assert outcome(rates(times_s)).metric == pytest.approx(1000, rel=1e-5)
    assert outcome([f"step_time: {time_s}" for time_s in times_s], "step_time").metric == 1


@pytest.mark.parametrize(("steps", "every", "settled"), [(5, 1, 0), (12, 1, 3), (50, 1, 41), (4, 100, 2), (30, 10, 21)])
def test_every_reading_after_the_warm_up_counts(steps, every, settled):
    result = outcome(rates(noisy([1.0] * steps), every))
    assert (result.settled_readings, result.steps) == (settled, steps * every)


def test_the_warm_up_can_be_set():
    log = rates([5.0] * 2 + [1.0] * 4)
    assert (outcome(log, warmup_steps=2).metric, outcome(log, warmup_steps=2).settled_readings) == (1000, 4)


def test_the_error_matches_the_scatter_between_runs():
    results = [outcome(rates(noisy([1.0] * 40, 0.05, seed))) for seed in range(60)]
    scatter = statistics.stdev(result.metric for result in results) / 1000
    assert statistics.fmean(result.noise for result in results) == pytest.approx(scatter, rel=0.25)
    assert not any(result.is_moving for result in results)


@pytest.mark.parametrize(("period", "pause_s"), [(10, 5.0), (4, 1.0), (7, 20.0), (16, 3.0)])
@pytest.mark.parametrize("steps", [50, 57, 63])
def test_a_pause_that_recurs_counts_with_its_true_share(period, pause_s, steps):
    times_s = noisy([1 + pause_s * (step % period == 0) for step in range(1, steps)])
    assert outcome(rates(times_s)).metric == pytest.approx(1000 / (1 + pause_s / period), rel=0.02)


@pytest.mark.parametrize("at_step", [10, 17, 30])
def test_a_single_checkpoint_does_not_count(at_step):
    times_s = noisy([1 + 30 * (step == at_step) for step in range(1, 31)])
    assert outcome(rates(times_s)).metric == pytest.approx(1000, rel=0.01)


def test_after_a_long_compilation_only_the_new_level_counts():
    early, late = (outcome(rates(noisy([1.6] * 30 + [1.0] * steps))) for steps in (6, 40))
    assert (early.metric, late.metric) == pytest.approx((1000, 1000), rel=0.01)
    assert (early.is_moving, late.is_moving) == (True, False)


def test_a_figure_that_fades_is_still_moving():
    result = outcome(rates(noisy([1 + 0.002 * step for step in range(60)], 0.003)))
    assert result.is_moving
    assert result.trend > 0.03


@pytest.mark.parametrize(("first_s", "step_s", "every"), [(200, 19.0, 1), (70, 22.0, 1), (300, 2.0, 10)])
def test_an_average_since_the_start_is_turned_into_steps(first_s, step_s, every):
    times_s = [first_s, *noisy([step_s] * (20 * every - 1))]
    log = [f"step {n} step_time: {sum(times_s[:n]) / n:.4f}" for n in range(every, len(times_s) + 1, every)]
    assert outcome(log, "step_time").metric == pytest.approx(step_s, rel=0.01)
    assert outcome(log, "step_time", is_running_average=False).metric > 1.1 * step_s


@pytest.mark.parametrize("steps_to_halve", [1.5, 3, 6])
def test_a_warm_up_that_fades_out_is_no_running_average(steps_to_halve):
    times_s = noisy([1 + 3 * 0.5 ** (step / steps_to_halve) for step in range(70)], 0.002)
    assert outcome(rates(times_s)).metric == pytest.approx(1000, rel=0.02)


def test_a_step_counts_once_however_many_ranks_print_it():
    log = [f"[rank{rank}] {line}" for line in rates([5.0] * 9 + [1.0] * 3) for rank in range(8)]
    assert (outcome(log).readings, outcome(log).metric) == (12, 1000)


def test_without_step_numbers_the_ranks_labels_tell_the_copies_apart():
    result = outcome([f"[rank{rank}]: tps: {rate}" for rate in [200] * 9 + [1000] * 3 for rank in (1, 0, 2)])
    assert (result.readings, result.metric) == (12, 1000)


@pytest.mark.parametrize("loss", ["train/CrossEntropyLoss=nan", "Train loss/train/total: nan", "train_loss_step=nan.0"])
def test_the_loss_is_known_under_its_usual_names(loss):
    assert outcome([loss, "tps: 1000"] * 12).status == "error"


def test_a_closing_summary_is_no_step():
    result = outcome([*rates([1.0] * 12), "Average over the whole run, with start-up: tps: 700"])
    assert (result.readings, result.metric) == (12, 1000)


@pytest.mark.parametrize(
    "skipped",
    [
        "step {} | tps: 1500 | number of skipped iterations:   1 |",
        "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536\nstep {} | tps: 1500",
        "step {} | loss: 2.5 | grad_norm: inf | tps: 1500",
    ],
)
def test_steps_that_the_optimizer_skipped_are_no_steps(skipped):
    real = [
        f"step {n} | loss: 2.4 | grad_norm: 1.1 | tps: 1000 | number of skipped iterations: 0" for n in range(18, 21)
    ]
    result = outcome([*(skipped.format(n) for n in range(1, 18)), *real])
    assert (result.status, result.readings, result.metric) == ("ok", 3, 1000)


@pytest.mark.parametrize(
    ("losses", "status"),
    [
        ([2.0] * 5 + [math.nan] * 9, "error"),
        ([2.0] * 5 + [math.nan] * 4 + [2.0] * 5, "ok"),
        ([2.0] * 13 + [math.inf], "ok"),
    ],
    ids=["stays", "recovers", "once"],
)
def test_a_loss_that_stays_nan_fails_the_trial(losses, status):
    assert outcome([f"step {n} loss {loss} tps: 1000" for n, loss in enumerate(losses)]).status == status


def test_a_validation_loss_that_is_not_known_yet_is_no_failure():
    assert outcome([f"step {n} loss 2.1 val_loss nan best loss inf tps: 1000" for n in range(14)]).metric == 1000


@pytest.mark.parametrize(("dropped_until", "status"), [(30, "oom"), (4, "ok")])
def test_batches_that_keep_being_dropped_are_a_lack_of_memory(dropped_until, status):
    notice = "WARNING: ran out of memory, skipping batch\n"
    log = [notice * (number < dropped_until) + line for number, line in enumerate(rates([1.0] * 30))]
    assert outcome(log).status == status


LOST_PEER = "Traceback (most recent call last):\nRuntimeError: Connection closed by peer [10.0.0.2]:4711"


@pytest.mark.parametrize(
    ("other_log", "other_code", "status", "is_fault"),
    [
        (LOST_PEER, 1, "error", True),
        ("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.", 1, "error", True),
        ("", -11, "error", False),
        ("Traceback (most recent call last):\nValueError: bad shape", 1, "error", False),
        ("torch.OutOfMemoryError: CUDA out of memory.", 1, "oom", False),
    ],
    ids=["network", "Xid", "segfault", "exception", "out of memory"],
)
def test_a_lost_peer_is_the_clusters_fault_unless_that_peer_says_why_it_left(other_log, other_code, status, is_fault):
    form = LogFormat("tps")
    result = judge({0: findings([LOST_PEER], form), 1: findings([other_log], form)}, {1: other_code, 0: 1}, form)
    assert (result.status, result.fault) == (status, is_fault)


@pytest.mark.parametrize(
    ("last_lines", "planned_steps", "has_finished"),
    [
        ([], 0, False),
        ([], 20, False),
        ([], 12, True),
        (["Training completed."], 0, True),
        (["step 13/13 | tps: 9"], 0, True),
    ],
)
def test_a_silent_trainer_has_finished_only_if_something_says_so(last_lines, planned_steps, has_finished):
    found = findings([*rates([1.0] * 12), *last_lines], LogFormat("tps"))
    assert has_finished_training({0: found}, {}, planned_steps) is has_finished


def test_a_bar_that_is_drawn_only_at_the_end_covers_all_its_steps():
    result = outcome(["Epoch 0/0  ━━━━━━━━━━━━ 40/40 0:00:02 • 0:00:00 17.85it/s"], "it/s")
    assert (result.metric, result.steps) == (17.85, 40)


@pytest.mark.parametrize(
    ("line", "has_finished"),
    [
        ("step {n} | tps: 9\ntrain_loss: 2.5", False),
        ("epoch 1/3 | step {n}/10 | tps: 9", False),
        ("epoch 3/3 | step {n}/10 | tps: 9", True),
    ],
)
def test_a_deadlock_does_not_pass_for_the_end(line, has_finished):
    found = findings([line.format(n=n) for n in range(1, 11)], LogFormat("tps"))
    assert has_finished_training({0: found}, {}, 0) is has_finished


@pytest.mark.parametrize("smoothing", [0.3, 0.1])
def test_a_pause_that_a_progress_bar_smooths_over_later_steps_counts_once(smoothing):
    smoothed_s = [0.15]
    for step in range(2, 31):
        smoothed_s.append(smoothing * (0.15 + 8 * (step == 14)) + (1 - smoothing) * smoothed_s[-1])
    assert outcome(rates(smoothed_s)).metric == pytest.approx(1000 / 0.15, rel=0.02)


@pytest.mark.parametrize("steps", [12, 13, 15, 23])
def test_a_training_that_generates_every_fourth_step_is_timed_over_whole_cycles(steps):
    times_s = ([9.0, 1.0, 1.0, 1.0] * 6)[:steps]
    assert outcome(rates(times_s), cycle_steps=4).metric == pytest.approx(1000 / 3, rel=1e-3)
