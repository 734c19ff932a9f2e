import pytest

from raytuner import InputError, Search
from raytuner.build import JobParts, search_engine
from tests.support import make_job


def layouts(model=None, **keys):
    return Search(make_job(model, **keys)).candidates


def test_the_tally_accounts_for_every_combination():
    job = make_job(
        refined_recompute=["a", "b"], sequence_parallel="auto", cp_degree="auto", constraints=["mbs < 8"], nodes=2
    )
    space = search_engine(JobParts(job)).space
    assert space.tally.total - sum(space.tally.removed.values()) == len(space.candidates) > 0
    assert {"gpu_count", "mp_cap", "pp_cap", "layers", "refined_order", "constraint mbs < 8"} <= set(
        space.tally.removed
    )


def test_kv_heads_limit_mp():
    assert {c.mp_degree for c in layouts({"num_key_value_heads": 2})} == {1, 2}


def test_listed_values_override_the_caps():
    assert max(c.mp_degree for c in layouts(nodes=2)) == 8
    assert max(c.pp_degree for c in layouts(nodes=2)) == 2
    assert {c.mp_degree for c in layouts(nodes=2, mp_degree=[16])} == {16}
    assert {c.pp_degree for c in layouts(nodes=2, pp_degree=[4, 8])} == {4, 8}


def test_a_listed_value_is_never_dropped_silently(caplog):
    layouts(mp_degree=[2, 3], micro_batch_size=[1, 5])
    assert "mp_degree 3 is in no candidate: rule attention_heads" in caplog.text
    assert "micro_batch_size 5 is in no candidate: rule batch" in caplog.text


def test_a_stage_without_sharding_is_reported(caplog):
    layouts(sharding_degree=1, sharding_stage=[2, 3])
    assert "sharding_stage has no effect" in caplog.text


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"mp_degree": 3}, "attention_heads"),
        ({"micro_batch_size": 32}, "batch"),
        ({"pp_degree": 4, "vpp_degree": 4}, "layers"),
        ({"constraints": "mp > 99"}, "constraint mp > 99"),
        (dict.fromkeys(("dp_degree", "mp_degree", "pp_degree", "sharding_degree")), "gpu_count"),
    ],
)
def test_an_empty_space_names_the_rule(keys, rule):
    with pytest.raises(InputError, match=f"The rule {rule} removed the last"):
        layouts(**keys)


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"use_recompute": False}, {(False, "full")}),
        ({"recompute_granularity": "core_attn"}, {(False, "full"), (True, "core_attn")}),
        ({"recompute_granularity": None}, {(False, None), (True, None)}),
        ({"use_recompute": None}, {(None, "full")}),
    ],
)
def test_recompute_is_never_lost_or_repeated(keys, settings):
    candidates = layouts(**keys)
    assert {(c.use_recompute, c.recompute_granularity) for c in candidates} == settings
    assert len(set(candidates)) == len(candidates)


def test_optional_axes_show_only_when_used():
    assert "cp_degree" not in layouts()[0].as_dict()
    candidates = layouts({"num_experts": 4}, cp_degree="auto", ep_degree="auto", sequence_parallel="auto")
    assert {c.num_gpus for c in candidates} == {8}
    assert {c.as_dict()["cp_degree"] for c in candidates} == {1, 2, 4, 8}
    assert {c.ep_degree for c in candidates} == {1, 2, 4}
    assert all(c.dp_degree * c.sharding_degree * c.cp_degree % c.ep_degree == 0 for c in candidates)
    assert {(c.mp_degree > 1, c.sequence_parallel) for c in candidates} == {(True, True), (True, False), (False, False)}


def test_every_pattern_counts_with_its_whole_number():
    candidates = layouts(invalid_strategy=["mbs16", "granularity*", "stage1"])
    assert {c.micro_batch_size for c in candidates} == {1, 2, 4, 8}
    assert not any(c.use_recompute or c.sharding_stage == 1 for c in candidates)
    assert any(c.sharding_degree == 1 for c in candidates)


def test_constraints_see_custom_axes_and_the_model():
    rule = "kernel != 'flash' or mbs * seq_length <= 2048"
    candidates = layouts(custom_search_dim={"kernel": ["flash", "plain"]}, constraints=[rule])
    assert {c.micro_batch_size for c in candidates if c.as_dict()["kernel"] == "flash"} == {1, 2}
    assert 16 in {c.micro_batch_size for c in candidates}


@pytest.mark.parametrize(
    ("constraint", "pairs"),
    [
        ("mp * (cp or 1) <= 2", {(1, 1), (1, 2), (2, 1)}),
        ("(mp > 1 and cp) == 4", {(2, 4)}),
        ("(recompute and 1 or 8) == mp and cp == 1", {(8, 1)}),
        ("cp == 8 or 8 // (8 - cp) > 8", {(1, 8)}),
    ],
)
def test_and_and_or_give_their_operands_as_in_python(constraint, pairs):
    candidates = layouts(cp_degree="auto", use_recompute=False, constraints=[constraint])
    assert {(c.mp_degree, c.cp_degree) for c in candidates} == pairs
