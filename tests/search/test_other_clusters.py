"""A result is read in the context in which it was measured."""

import pytest

from raytuner import Candidate, InputError, Search
from tests.support import make_job

MODEL = {"num_layers": 24, "hidden_size": 2048, "seq_length": 2048, "global_batch_size": 256}
SLOWER_THAN_NOMINAL = 1.3


def search_on(nodes, metric="tokens/s", batch=256, **keys):
    direction = "Minimize" if "time" in metric else "Maximize"
    keys |= {"nodes": nodes, "gpu_name": "A100", "metric_cfg": {"name": metric, "OptimizationDirection": direction}}
    return Search(make_job(MODEL | {"global_batch_size": batch}, **keys))


def five_results(search, metric):
    """From a cluster that is evenly slower than its nominal figures."""
    layouts = [c for c in search.candidates if c.pp_degree == 1 and c.micro_batch_size in (2, 4) and c.mp_degree <= 2]
    for c in layouts[:: len(layouts) // 5][:5]:
        seconds, tokens = SLOWER_THAN_NOMINAL * search.estimate(c).step_time_s, c.global_batch_size * 2048
        yield c, {"step_time_s": seconds, "tokens/s/gpu": tokens / seconds / c.num_gpus}.get(metric, tokens / seconds)


@pytest.mark.parametrize("metric", ["tokens/s", "tokens/s/gpu", "step_time_s"])
@pytest.mark.parametrize("batch", [256, 64])
@pytest.mark.parametrize("as_dict", [False, True])
def test_results_from_one_node_calibrate_a_search_on_four(metric, batch, as_dict):
    large = search_on(4, metric)
    layout = {"dp_degree": 32, "micro_batch_size": 4}
    nominal_s = large.estimate(layout).step_time_s
    for c, value in five_results(search_on(1, metric, batch), metric):
        large.tell(c.as_dict() | {"global_batch_size": batch} if as_dict else c, "ok", value)
    assert large.estimate(layout).step_time_s == pytest.approx(SLOWER_THAN_NOMINAL * nominal_s, rel=0.1)


def test_a_figure_of_unknown_unit_carries_no_speed_to_another_cluster_but_its_memory_counts():
    large, layout = search_on(4, "ips"), {"dp_degree": 32, "micro_batch_size": 4}
    before, small = large.estimate(layout), search_on(1, "ips")
    for c, value in five_results(small, "ips"):
        large.tell(c, "ok", value, 1.2 * small.estimate(c).memory_mib)
    after = large.estimate(layout)
    assert (after.step_time_s, after.metric) == (before.step_time_s, None)
    assert after.memory_mib == pytest.approx(1.2 * before.memory_mib, rel=0.08)


@pytest.mark.parametrize(
    "elsewhere",
    [{"dp_degree": 8}, {"num_gpus": 8}, {"dp_degree": 32, "global_batch_size": 64}, {"dp_degree": 32, "nodes": 8}],
    ids=["fewer GPUs", "only their number", "another batch", "smaller nodes"],
)
def test_such_a_result_uses_no_trial_and_never_wins(elsewhere):
    search = search_on(4, task_limit=2)
    search.tell(elsewhere, "ok", 1e9)
    assert search.best is None and not search.study.trials
    assert len([*iter(search.ask, None)]) == 2


def test_a_gpu_count_that_contradicts_the_degrees_gets_a_warning(caplog):
    search_on(4).tell({"dp_degree": 32, "num_gpus": 8}, "ok", 1.0)
    assert "num_gpus 8 is ignored, as the layout's degrees multiply to 32" in caplog.text


@pytest.mark.parametrize(
    ("layout", "is_warned_of"),
    [({"mp_degree": 2}, True), (Candidate(dp_degree=4), True), ({"nodes": 1, "global_batch_size": 64}, False)],
)
def test_a_context_that_had_to_be_guessed_gets_a_warning(caplog, layout, is_warned_of):
    search_on(4).tell(layout, "ok", 1.0)
    assert ("is taken for a result from another cluster" in caplog.text) == is_warned_of


def test_such_a_result_is_not_taken_for_a_batch_size_probe():
    search = search_on(4, batch="auto")
    search.tell({"dp_degree": 8, "global_batch_size": 64}, "oom")
    assert search.ask() == search.candidates[0]


def test_a_layout_from_a_job_with_other_custom_values_is_refused():
    with pytest.raises(InputError, match="kernel: 'c' is not among the values"):
        search_on(4, custom_search_dim={"kernel": ["a", "b"]}).tell(Candidate(custom=(("kernel", "c"),)), "ok", 1.0)
