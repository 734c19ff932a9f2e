"""The default strategy, on a made-up cluster that its physics does not describe."""

import math
import random

import pytest

from raytuner import Search
from tests.support import make_job

MODEL = {"num_layers": 40, "hidden_size": 5120, "num_attention_heads": 40, "seq_length": 2048, "global_batch_size": 256}
CLUSTER = {"nodes": 4, "gpu_name": "A100", "sharding_stage": 1, "vpp_degree": 1, "recompute_granularity": "full"}
KERNELS = {"a": (1.0, 2.5), "b": (0.5, 1.0), "c": (0.9, 2.0)}


def guided(model=MODEL, **keys):
    return Search(make_job(model, **CLUSTER | {"custom_search_dim": {"kernel": [*KERNELS]}} | keys))


def truth(c):
    """Seconds per step and MiB. Pipelines are dear here, and one kernel halves the time and the activations."""
    time_factor, memory_factor = KERNELS[c.as_dict()["kernel"]]
    bubble = 1 + (c.pp_degree - 1) / c.gradient_accumulation_steps
    seconds = 9 * time_factor * bubble * c.mp_degree**0.12 * c.pp_degree**0.1 * (1 + 0.15 / c.micro_batch_size)
    state_mib = 12_900 / (c.mp_degree * c.pp_degree) * (4 + 12 / c.sharding_degree)
    activations_mib = 14_000 * c.micro_batch_size / c.mp_degree * (0.12 if c.use_recompute else memory_factor)
    return seconds * (1.3 if c.use_recompute else 1), 2000 + state_mib + activations_mib


def play(search, noise=0.0, crashes=lambda c: False, with_memory=True, metric=lambda seconds: 1e5 / seconds):
    chance, statuses = random.Random(1), []
    while (c := search.ask()) is not None:
        seconds, memory_mib = truth(c)
        statuses.append("error" if crashes(c) else "oom" if memory_mib > 80_000 else "ok")
        search.tell(
            c, statuses[-1], metric(seconds * chance.lognormvariate(0, noise)), memory_mib if with_memory else None
        )
    fastest_s = min(truth(c)[0] for c in search.candidates if truth(c)[1] <= 80_000 and not crashes(c))
    return fastest_s / truth(search.best)[0], statuses


@pytest.mark.parametrize(
    ("keys", "world"),
    [
        ({}, {}),
        ({}, {"with_memory": False}),
        ({}, {"noise": 0.01}),
        ({}, {"crashes": lambda c: c.pp_degree == 2 or c.micro_batch_size == 4}),
        ({"metric_cfg": {"name": "step_time_s", "OptimizationDirection": "Minimize"}}, {"metric": lambda s: s}),
        ({"metric_cfg": {"name": "score", "OptimizationDirection": "Maximize"}}, {"metric": lambda s: -s}),
        ({"gpu_name": "Unheard-of 9000"}, {}),
    ],
    ids=["plain", "no memory figures", "noise", "crashes", "minimize", "negative", "unknown GPU"],
)
def test_it_finds_the_best_and_ends_by_itself(keys, world):
    search = guided(**keys)
    share, statuses = play(search, **world)
    assert share > 0.96 and len(statuses) <= 30 < len(search.candidates) / 10
    assert "no untried layout is likely to be more than 2% better" in search.stop_reason


def test_without_a_model_shape_it_says_so_and_still_searches(caplog):
    share, statuses = play(guided(MODEL | {"hidden_size": None, "seq_length": None}))
    assert "model_cfg has no hidden_size or seq_length" in caplog.text
    assert share > 0.96 and len(statuses) <= 35


def test_results_calibrate_the_estimates():
    search = guided(metric_cfg={"name": "samples/s", "OptimizationDirection": "Maximize"}, task_limit=12)
    held_out = [c for c in search.candidates[::7] if truth(c)[1] < 80_000]

    def errors():
        pairs = [(search.estimate(c), truth(c)) for c in held_out]
        time = sum(abs(math.log(e.step_time_s / t[0])) for e, t in pairs) / len(pairs)
        memory = sum(abs(math.log(e.memory_mib / t[1])) for e, t in pairs) / len(pairs)
        return time, memory, pairs[0][0].step_time_uncertainty, pairs[0][0].memory_uncertainty

    before = errors()
    for c in random.Random(0).sample(held_out, 10):
        search.tell(c, "ok", 256 / truth(c)[0], truth(c)[1])
    assert all(after < 0.7 * earlier for after, earlier in zip(errors(), before))


def test_an_out_of_memory_alone_raises_the_estimate():
    search = guided()
    candidate = search.ask()
    before = search.estimate(candidate)
    search.tell(candidate, "oom")
    after = search.estimate(candidate)
    assert after.memory_mib > before.memory_mib and after.chance_to_fit < before.chance_to_fit


def test_only_weights_that_cannot_fit_rule_a_layout_out():
    keys = {
        "pp_degree": 1,
        "micro_batch_size": 1,
        "use_recompute": False,
        "custom_search_dim": {},
        "gpu_memory_gib": 10,
    }
    search = guided(**keys)
    assert set(iter(search.ask, None)) == {c for c in search.candidates if c.mp_degree >= 4}


def test_pending_trials_spread_the_search():
    search = guided()
    pending = [search.ask() for _ in range(3)]
    # The kernels tie at first, so the three best alone would be one layout three times.
    assert len({(c.mp_degree, c.pp_degree, c.micro_batch_size) for c in pending}) > 1


def test_rule_based_asks_for_nothing_and_names_a_layout_that_should_fit():
    search = guided(search_algo="rule_based")
    assert search.ask() is None and "unmeasured" in search.stop_reason
    assert search.estimate(search.best).chance_to_fit > 0.8


def test_a_huge_space_is_searched_through_a_pool():
    search = guided(vpp_degree="auto", refined_recompute=["flash_attn", "mlp_row_ln", "x"], enable_pp_prune=False)
    assert len(search.candidates) > 20_000
    assert play(search)[0] > 0.96
