"""Enumeration against the rules written out once more, as plainly as can be."""

from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from raytuner import InputError, Search
from tests.support import make_job


def some_of(*values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=len(values), unique=True)


DEGREES = st.one_of(st.just("auto"), some_of(1, 2, 3, 4, 6, 8))
JOBS = st.fixed_dictionaries(
    {
        "nodes": st.sampled_from([1, 2]),
        "gpus_per_node": st.sampled_from([2, 3, 4]),
        "model": st.fixed_dictionaries(
            {
                "num_layers": st.sampled_from([4, 6, 8]),
                "global_batch_size": st.sampled_from([4, 6, 8]),
                "num_attention_heads": st.sampled_from([4, 6, 8]),
                "hidden_size": st.just(48),
                "vocab_size": st.just(48),
            }
        ),
        **dict.fromkeys(("dp_degree", "mp_degree", "pp_degree", "sharding_degree"), DEGREES),
        **dict.fromkeys(("vpp_degree", "micro_batch_size"), st.one_of(st.just("auto"), some_of(1, 2, 3))),
        "sharding_stage": some_of(1, 2, 3),
        "use_recompute": some_of(True, False),
        "recompute_granularity": some_of("full", "full_attn", "core_attn"),
        "refined_recompute": st.just(["a", "b"]),
        "schedule_mode": st.sampled_from(["memory", "performance"]),
    }
)


def brute_force(keys):
    def values(axis):
        return range(1, 9) if keys[axis] == "auto" else keys[axis]

    nodes, per_node, model = keys["nodes"], keys["gpus_per_node"], keys["model"]
    layers, batch = model["num_layers"], model["global_batch_size"]
    found = set()
    for mp, sh, pp, dp in product(*map(values, ("mp_degree", "sharding_degree", "pp_degree", "dp_degree"))):
        if mp * sh * pp * dp != nodes * per_node or model["num_attention_heads"] % mp:
            continue
        if (keys["mp_degree"] == "auto" and per_node % mp) or (keys["pp_degree"] == "auto" and 1 < nodes < pp - 1):
            continue
        inner = ("sharding_stage", "micro_batch_size", "vpp_degree", "use_recompute", "recompute_granularity")
        for stage, mbs, vpp, on, granularity in product(*map(values, inner)):
            acc, rest = divmod(batch, dp * sh * mbs)
            if rest or acc < pp or layers % (pp * vpp) or (vpp > 1 and (pp < 3 or acc % pp)):
                continue
            if pp > 1 and sh > 1 and stage != 1:
                continue
            most = layers // pp if pp > 1 and on and granularity == "full" else 0
            for a, b in product(range(most + 1), repeat=2):
                if b == 0 or a == most:
                    stage = stage if sh > 1 else min(keys["sharding_stage"])
                    found.add((mp, sh, pp, dp, stage, mbs, vpp, on, granularity if on else "full", a, b))
    return sorted(found)


@given(JOBS)
def test_enumeration_matches_brute_force(keys):
    try:
        candidates = Search(make_job(**keys)).candidates
    except InputError:
        candidates = []
    assert sorted(tuple(c.as_dict().values()) for c in candidates) == brute_force(keys)
