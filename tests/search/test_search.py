import pickle

import numpy as np
import pytest

from raytuner import InputError, Search
from tests.support import make_job

STRATEGIES = ["grid", "random", "optuna"]


def make_search(name="grid", algo=None, **keys):
    return Search(make_job(search_algo={"name": name, "stop_when_converged": False} | (algo or {}), **keys))


def drain(search, answer=lambda c: ("ok", 100.0 + c.micro_batch_size)):
    asked = []
    while (candidate := search.ask()) is not None:
        asked.append(candidate)
        search.tell(candidate, *answer(candidate))
    return asked


def survivors(search, **witness):
    search.tell(witness, "oom")
    return list(iter(search.ask, None))


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_candidate_comes_exactly_once(name):
    search = make_search(name, gpus_per_node=2, use_recompute=False)
    asked = drain(search)
    assert len(asked) == len(search.candidates) and set(asked) == set(search.candidates)
    assert search.stop_reason == "every layout has been tried or ruled out"
    assert search.best.micro_batch_size == 16


@pytest.mark.parametrize("name", STRATEGIES)
def test_task_limit_counts_pending_and_told_trials(name):
    search = make_search(name, task_limit=4)
    search.tell(search.candidates[5], "ok", 1.0)
    pending = list(iter(search.ask, None))
    assert len({*pending, search.candidates[5]}) == 4
    assert search.stop_reason is None


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_same_results_restore_the_same_state(name):
    asked = drain(make_search(name, task_limit=9))
    resumed = make_search(name, task_limit=9)
    for candidate in asked[:5]:
        resumed.tell(candidate.as_dict(), "ok", 100.0 + candidate.micro_batch_size)
    assert drain(resumed) == asked[5:]


def test_the_seed_changes_a_random_order():
    assert drain(make_search("random", task_limit=5)) != drain(make_search("random", {"seed": 1}, task_limit=5))


def test_out_of_memory_prunes_along_several_axes_at_once():
    search = make_search(mp_degree=1, pp_degree=1, dp_degree=1, gpus_per_node=4)
    witness = {"sharding_stage": 2, "micro_batch_size": 2, "use_recompute": True, "recompute_granularity": "full_attn"}
    pruned = set(search.candidates) - set(survivors(search, sharding_degree=4, **witness))
    assert len(pruned) == 12
    assert {(c.sharding_stage, c.micro_batch_size) for c in pruned} == {(1, 2), (1, 4), (2, 2), (2, 4)}
    assert not any(c.use_recompute and c.recompute_granularity == "full" for c in pruned)


@pytest.mark.parametrize(("vpp", "left"), [(1, set()), (2, {1})])
def test_interleaving_needs_more_memory_than_none(vpp, left):
    search = make_search(pp_degree=4, mp_degree=2, micro_batch_size=1, use_recompute=False)
    assert {c.vpp_degree for c in survivors(search, pp_degree=4, mp_degree=2, vpp_degree=vpp)} == left


def test_trading_mp_for_pp_needs_more_memory():
    search = make_search(dp_degree=1, sharding_degree=1, vpp_degree=1, micro_batch_size=1, use_recompute=False)
    assert [c.mp_degree for c in survivors(search, mp_degree=4, pp_degree=2)] == [8]


def test_exempting_more_from_recompute_needs_more_memory():
    keys = {"pp_degree": 2, "mp_degree": 4, "micro_batch_size": 1, "recompute_granularity": "full"}
    left = survivors(make_search(refined_recompute=["op"], **keys), **keys, use_recompute=True, op=2)
    assert [(c.use_recompute, c.as_dict()["op"]) for c in left] == [(True, 0), (True, 1)]


def test_a_larger_success_lifts_the_pruning():
    search = make_search(mp_degree=8, use_recompute=False)
    search.tell({"mp_degree": 8, "micro_batch_size": 2}, "oom")
    search.tell({"mp_degree": 8, "micro_batch_size": 8}, "ok", 1.0)
    assert [c.micro_batch_size for c in drain(search)] == [1, 4, 16]


def test_other_failures_prune_nothing():
    search = make_search(gpus_per_node=2)
    assert len(drain(search, lambda c: ("error",))) == len(search.candidates)


@pytest.mark.parametrize(("prune_slower", "count"), [(False, 10), (True, 1)])
def test_slower_guesses_are_opt_in(prune_slower, count):
    keys = {"mp_degree": 8, "use_recompute": False, "custom_search_dim": {"k": {"value": ["a", "b"], "prune": True}}}
    assert len(drain(make_search("grid", {"prune_slower": prune_slower}, schedule_mode="performance", **keys))) == count


def test_candidates_with_one_command_are_handed_out_once():
    search = make_search(command="train {mp_degree}", schedule_mode="performance")
    asked = drain(search)
    assert sorted(c.mp_degree for c in asked) == [1, 2, 4, 8]
    assert all(c.mp_degree * c.dp_degree == 8 and not c.use_recompute for c in asked)


@pytest.mark.parametrize(("direction", "best"), [("Maximize", 4), ("Minimize", 2)])
def test_only_finite_successes_are_ranked(direction, best):
    search = make_search(mp_degree=8, use_recompute=False, metric_cfg={"name": "x", "OptimizationDirection": direction})
    answers = {1: ("ok", float("nan")), 2: ("ok", 2.0), 4: ("ok", 3.0), 8: ("ok", float("inf")), 16: ("error", 9.0)}
    drain(search, lambda c: answers[c.micro_batch_size])
    assert search.best.micro_batch_size == best


@pytest.mark.parametrize(
    ("layout", "status", "message"),
    [({}, "done", "status must be"), ({"mp_degre": 2}, "ok", "did you mean 'mp_degree'")],
)
def test_tell_rejects_nonsense(layout, status, message):
    with pytest.raises(InputError, match=message):
        make_search().tell(layout, status, 1.0)


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("searched_mp", [[1, 2], [1]])
def test_the_current_layout_comes_first_even_from_outside_the_space(name, searched_mp):
    search = make_search(
        name, mp_degree=searched_mp, current_layout={"mp_degree": 2, "micro_batch_size": 2}, task_limit=4
    )
    first, *others = drain(search)
    assert (first.mp_degree, first.dp_degree, first.micro_batch_size, first.use_recompute) == (2, 4, 2, False)
    assert len(others) == 3 and first not in others


def test_repeated_results_count_by_their_mean_and_a_failure_bars_a_layout():
    search = make_search(mp_degree=8, use_recompute=False)
    for mbs, status, metric in ((1, "ok", 100), (1, "ok", 50), (2, "ok", 90), (4, "ok", 200), (4, "oom", None)):
        search.tell(
            {"mp_degree": np.int64(8), "micro_batch_size": mbs, "recompute_granularity": np.nan}, status, metric
        )
    assert search.best.micro_batch_size == 2


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"search_algo": {"sampler": "tpe"}},
        {"need_baseline": True, "schedule_prior": ["mp2"], "command": "t {mp_degree} {micro_batch_size}"},
        {"model": {"global_batch_size": "auto"}, "search_algo": "random"},
        {"search_algo": {"name": "dp_estimation", "estimated_num_gpus": 16}},
    ],
    ids=["default", "tpe", "baseline", "probing", "replicas"],
)
def test_a_pickled_search_goes_on_as_the_original_does(keys):
    search = Search(make_job(task_limit=5, **keys))
    search.tell(search.ask(), "ok", 100.0)
    assert drain(pickle.loads(pickle.dumps(search))) == drain(search) != []


def test_custom_values_that_are_spelled_alike_are_all_tried():
    keys = {"mp_degree": 8, "micro_batch_size": 1, "use_recompute": False}
    values = ["1", 1, None, "null", "false", False]
    assert len(drain(make_search("optuna", custom_search_dim={"k": values}, **keys))) == len(values)


def test_where_all_layouts_are_over_the_memory_limit_the_smallest_is_the_best():
    search = Search(make_job(gpus_per_node=1, use_recompute=None, max_mem_usage=1000, search_algo="grid"))
    while (candidate := search.ask()) is not None:
        search.tell(candidate, metric=candidate.micro_batch_size, peak_memory_mib=1000 + candidate.micro_batch_size)
    assert search.best.micro_batch_size == 1
