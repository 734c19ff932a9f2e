"""A layout that trains on another global batch cannot win."""

import pytest

from raytuner import Search
from raytuner.api import engine_of
from raytuner.build import JobParts
from raytuner.logs.observation import Observation
from raytuner.report.winner import caveats
from raytuner.results.measurement import Outcome
from tests.support import make_job, stored_queue

KEYS = {"search_algo": "grid", "remeasure": 0, "mp_degree": 8, "use_recompute": False, "micro_batch_size": [1, 2, 4]}
KEYS["metric_cfg"] = {"name": "tokens/s"}


def play(folder, samples_by_micro_batch, values_per_step=None, **keys):
    """The job's global batch is 16, and the largest micro batch is the fastest."""
    queue, _ = stored_queue(make_job(**KEYS | keys), folder)
    while orders := queue.next_attempt():
        micro = orders.trial.layout.micro_batch_size
        seen = {"samples_per_step": samples_by_micro_batch[micro], "values_per_step": values_per_step}
        queue.complete(orders, Outcome("ok", 100.0 * micro, observed=seen))
    return queue.engine.history


@pytest.mark.parametrize(
    ("samples", "keys", "winner"),
    [
        ({1: 8, 2: 16, 4: 32}, {}, 2),
        ({1: 8, 2: 16, 4: 32}, {"current_layout": {"mp_degree": 8, "micro_batch_size": 1}}, 1),
        ({1: 16, 2: 16, 4: None}, {}, 4),
        ({1: 16, 2: 8, 4: 4}, {"values_per_step": 4096}, 4),
    ],
    ids=["the job's", "the current layout's", "not counted", "a data set of whole batches"],
)
def test_the_right_count_decides_also_after_a_resume(tmp_path, samples, keys, winner):
    assert [play(tmp_path, samples, **keys).best().layout.micro_batch_size for _ in range(2)] == [winner] * 2


def test_replicas_that_each_load_the_whole_batch_are_not_disqualified(tmp_path):
    queue, _ = stored_queue(make_job(**KEYS), tmp_path)
    for seen in ({"samples_per_step": 16}, {"samples_per_step": 32, "distinct_samples_per_step": 16}):
        queue.complete(queue.next_attempt(), Outcome("ok", 1.0, observed=seen))
    assert len(queue.engine.history.ranking()) == 2


def test_a_mismatch_that_all_layouts_share_only_warns(tmp_path):
    history = play(tmp_path, dict.fromkeys((1, 2, 4), 5))
    warnings = caveats(history, history.best(), JobParts(make_job()).limits, False)
    assert len(history.ranking()) == 3 and any("reads 5 samples in each step" in each for each in warnings)


def test_another_search_does_not_take_such_results(tmp_path):
    play(tmp_path, {1: 8, 2: 16, 4: 32})
    taken = engine_of(Search(make_job(**KEYS, earlier_results=str(tmp_path)))).history.from_elsewhere
    assert [each.layout.micro_batch_size for each in taken] == [2]


@pytest.mark.parametrize(("readers", "replicas", "samples"), [(4, 4, 48), (4, 2, 24), (1, 4, 12)])
def test_samples_are_summed_over_the_replicas_that_read(readers, replicas, samples):
    observation, step = Observation(replicas), dict.fromkeys(("loss", "grad_norm", "data_wait_s", "peak_bytes"), 0)
    for rank in range(4):
        counts = {"time_s": 1, "micro_batches": 3, "samples": 12 * (rank < readers), "values": 0}
        observation.add(f"{rank}-1", [step | counts | {"step": number} for number in range(1, 6)])
    assert observation.summary(1)["samples_per_step"] == samples
