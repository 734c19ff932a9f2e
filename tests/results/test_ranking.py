import pytest

from raytuner.results.conversion import Conversion
from raytuner.results.journal import Journal, describe_run
from raytuner.results.outcome import Outcome, TrialResult
from raytuner.results.ranking import contenders
from tests.support import make_job


def winner(**keys):
    journal = Journal()
    journal.begin_run(describe_run(make_job(**keys), {}, 3))
    for job_id, (metric, memory_mib) in enumerate([(3.0, 30_000), (2.0, 20_000), (1.0, 10_000)], start=1):
        journal.add(TrialResult(job_id, "", {}, 1, 1, 1, Outcome("ok", metric, peak_memory_mib=memory_mib)))
    return contenders(journal.record)[0].metric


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
    assert winner(**keys) == metric


@pytest.mark.parametrize(("tokens", "unified", "unified_bw"), [(None, 100.0, 71.94), (2048, 204_800.0, 147_338.13)])
def test_conversion(tokens, unified, unified_bw):
    layout = {"mp_degree": 2, "pp_degree": 1, "estimated_dp_degree": 1}
    replica = TrialResult(1, "", layout, 1, 1, 2, Outcome("ok", 200.0, step_time_s=2.0), "replica")
    assert Conversion("M", [100.0], 13 * 6, tokens).columns(replica, overlap_gain=1.1) == {
        "unified_M": unified,
        "bw_100_M": 143.88489,
        "unified_bw_100_M": unified_bw,
        "unified_split_bw_100_M": unified,
        "overlap_bw_100_M": 158.27338,
    }
