import random
import statistics

import pytest

from tests.misbehaving_trainer import job_keys
from tests.simulated_runs import simulate
from tests.support import make_job


def second_trial(speed_at, noise=0.003, seed=0):
    """The outcome of a trial that follows one of 1,000 tokens per second."""
    draw = random.Random(seed)

    def lines_of(layout, launch):
        for step in range(1, 1000):
            speed = 1000 if layout.micro_batch_size == 1 else speed_at(step)
            yield f"step {step} | tps: {speed * draw.gauss(1, noise):.2f}"

    keys = {key: job_keys("clean")[key] for key in ("gpus_per_node", "command")}
    job = make_job(**keys, micro_batch_size=[1, 2], use_recompute=[False], search_algo={"name": "grid"}, remeasure=0)
    return simulate(job, lines_of).measurements[1].outcome


@pytest.mark.parametrize(
    ("speed", "reason", "steps"), [(700, "slow", 12), (950, "slow", 12), (1000, "steady", 12), (1300, "steady", 12)]
)
def test_a_quiet_trial_ends_soon_after_its_warm_up(speed, reason, steps):
    outcome = second_trial(lambda step: speed)
    assert (outcome.stopped, outcome.steps) == (reason, steps)


def test_under_noise_a_trial_runs_only_as_long_as_its_place_is_unclear():
    def mean_steps(speed):
        return statistics.fmean(second_trial(lambda step: speed, 0.05, seed).steps for seed in range(8))

    assert mean_steps(600) < mean_steps(1300) < 25 < 45 < mean_steps(1000) <= 100


def test_a_trial_that_is_still_speeding_up_is_not_stopped_as_slow():
    outcome = second_trial(lambda step: min(400 + 30 * step, 1300))
    assert outcome.metric == pytest.approx(1300, rel=0.02)


def test_a_trial_that_never_settles_is_ended_all_the_same():
    outcome = second_trial(lambda step: 1000 * 1.02**step)
    assert (outcome.stopped, outcome.is_moving) == ("enough", True)
