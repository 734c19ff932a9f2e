import pytest

from raytuner import Candidate
from raytuner.build import JobParts, search_engine
from raytuner.core.cluster import Cluster
from raytuner.results.history import History, Objective
from raytuner.results.measurement import Kind, Outcome, Trial, measure
from raytuner.results.metric import Metric
from tests.support import make_job

RATE = Metric("speed", maximize=True, unit="samples/s")


def measured(mbs, outcome, kind=Kind.SEARCH):
    return measure(Trial(Candidate(micro_batch_size=mbs), None, Cluster(1, 1), kind), outcome, RATE)


@pytest.mark.parametrize(
    ("keys", "metric"),
    [
        ({}, 3),
        ({"max_mem_usage": 20_000}, 2),
        ({"max_mem_usage": 40_000, "buffer": 15_000}, 2),
        ({"max_mem_usage": 40_000, "buffer": 20_000}, 1),
        ({"max_mem_usage": 5_000}, 1),
        ({"metric_cfg": {"name": "x", "OptimizationDirection": "minimize"}}, 1),
    ],
)
def test_the_winner_keeps_within_the_memory_limit(keys, metric):
    history = search_engine(JobParts(make_job(**keys))).history
    for mbs in (3, 2, 1):
        history.add(measured(mbs, Outcome("ok", float(mbs), peak_memory_mib=10_000 * mbs)))
    assert history.contenders()[0].metric == metric


def test_the_kind_of_a_trial_decides_whether_it_is_charged_and_whether_it_may_win():
    history, charged, ranked = History(Objective(RATE), task_limit=100), set(), set()
    for mbs, kind in enumerate(Kind, start=1):
        trials_left = history.trials_left
        history.add(measured(mbs, Outcome("ok", float(mbs)), kind))
        charged |= {kind} if history.trials_left < trials_left else set()
        ranked |= {kind} if history.best().metric == mbs else set()
    assert set(Kind) - charged == {Kind.PROBE, Kind.EARLIER, Kind.REHEARSAL}
    assert ranked == {Kind.SEARCH, Kind.REPEAT, Kind.RECHECK, Kind.CONFIRM, Kind.REPLICA}


def test_a_fault_in_a_repeat_does_not_cost_a_layout_its_place():
    results = [measured(1, Outcome("ok", 5.0)), measured(1, Outcome("error", fault=True), Kind.REPEAT)]
    assert History(Objective(RATE), results).best().metrics == [5.0]


@pytest.mark.parametrize(
    ("unit", "value", "seconds"),
    [
        ("tokens/s", 8192, 2),
        ("tokens/s/gpu", 1024, 4),
        ("samples/s", 32, 0.5),
        ("steps/s", 0.25, 4),
        ("ms", 1500, 1.5),
        (None, 7, None),
    ],
)
def test_a_measurement_is_converted_with_its_own_batch_and_gpus(unit, value, seconds):
    model = JobParts(make_job()).space.model
    trial = Trial(Candidate(dp_degree=4, global_batch_size=16), model, Cluster(1, 4), Kind.EARLIER)
    measurement = measure(trial, Outcome("ok", value, noise=0.01), Metric("x", unit != "ms", unit))
    assert measurement.seconds_per_step == seconds
