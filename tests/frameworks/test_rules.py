"""The layouts that each framework allows, and what is said of the others."""

import pytest

from raytuner import InputError, Search
from raytuner.build import JobParts
from tests.frameworks.support import job_for, values_of

DP_MP = {"dp_degree": "auto", "mp_degree": "auto"}
SHARDED = {"dp_degree": "auto", "sharding_degree": "auto"}


def test_megatron_pads_the_vocabulary_and_replicates_kv_heads():
    model = {"vocab_size": 50257, "num_key_value_heads": 2, "num_attention_heads": 24, "seq_length": 24}
    assert values_of(job_for("megatron", model=model, gpus_per_node=12, **DP_MP), "mp_degree") == {6, 12}
    assert values_of(job_for(None, model=model, **DP_MP), "mp_degree") == {1}


def test_megatron_interleaves_at_pp_2_only_with_overlapped_sends():
    keys = {"dp_degree": "auto", "pp_degree": 2, "vpp_degree": "auto"}
    assert values_of(job_for("megatron", **keys), "vpp_degree") == {1, 2, 4}
    assert values_of(job_for("megatron", "python p.py --no-overlap-p2p-communication", **keys), "vpp_degree") == {1}


def test_megatron_experts_need_sequence_parallelism():
    job = job_for("megatron", model={"num_experts": 4}, sequence_parallel="auto", **DP_MP)
    assert values_of(job, "mp_degree", "sequence_parallel") == {(1, False), (2, True), (4, True), (8, True)}


def test_torchtitan_shards_in_a_pipeline_and_spreads_experts_over_mp():
    assert values_of(job_for("torchtitan", pp_degree=2, sharding_degree=4), "sharding_stage") == {2, 3}
    job = job_for("torchtitan", model={"num_experts": 8}, mp_degree=4, sharding_degree=2, ep_degree="auto")
    assert values_of(job, "ep_degree") == {4, 8}
    tied = job_for("torchtitan", model={"tie_word_embeddings": True}, dp_degree="auto", pp_degree="auto")
    assert values_of(tied, "pp_degree") == {1}


def test_paddlenlp_splits_kv_heads_only_when_fused_and_experts_only_over_shards():
    model = {"num_key_value_heads": 2}
    assert values_of(job_for("paddlenlp", model=model, **DP_MP), "mp_degree") == {1, 2, 4, 8}
    assert values_of(job_for("paddlenlp", "python t.py --fuse_attention_qkv 1", model, **DP_MP), "mp_degree") == {1, 2}
    job = job_for("paddlenlp", model={"num_experts": 2}, ep_degree=2, **SHARDED)
    assert values_of(job, "sharding_degree") == {8}


def test_the_trainers_stages_follow_its_backend(folder):
    def layouts(command):
        return values_of(job_for("huggingface", command, **SHARDED), "sharding_degree", "sharding_stage")

    assert layouts("python t.py") == {(1, 1), (8, 2), (8, 3)}
    assert layouts("python t.py --deepspeed ds_config.json") == {(1, 1), (8, 1), (8, 2), (8, 3)}


@pytest.mark.parametrize(
    ("framework", "keys", "message"),
    [
        ("huggingface", {"pp_degree": [1, 2]}, "pp_degree 2 is in no candidate: rule no_pp_degree"),
        ("huggingface", {"mp_degree": "auto"}, "mp_degree is not searched: rule no_mp_degree"),
        ("huggingface", {"sharding_degree": "auto", "sharding_stage": 1}, "rule fsdp_stage"),
        ("huggingface", {"sharding_degree": "auto", "command": "python t.py --use_cpu"}, "rule fsdp_needs_gpu"),
        ("deepspeed", {"use_recompute": [False, True]}, "rule no_use_recompute"),
        ("deepspeed", {"sharding_degree": [1, 2]}, "sharding_degree 2 is in no candidate: rule zero_group"),
        ("torchtitan", {"sharding_degree": 8, "sharding_stage": [1, 2]}, "rule sharding_stage_values"),
        (
            "megatron",
            {"use_recompute": True, "recompute_granularity": ["full", "full_attn"]},
            "full_attn is in no candidate: rule recompute_granularity_values",
        ),
    ],
)
def test_a_value_that_the_framework_lacks_is_never_dropped_in_silence(framework, keys, message, caplog):
    Search(job_for(framework, dp_degree="auto", **keys))
    assert message in caplog.text


def test_a_job_with_only_such_values_is_refused():
    with pytest.raises(InputError, match=r"rule no_cp_degree .*huggingface has no setting for cp_degree"):
        Search(job_for("huggingface", dp_degree="auto", cp_degree=2))


def test_a_listed_row_that_the_framework_cannot_run_is_skipped(folder, caplog):
    (folder / "rows.csv").write_text("dp_degree,pp_degree\n8,1\n4,2\n")
    assert values_of(job_for("huggingface", configs_csv="rows.csv"), "pp_degree") == {1}
    assert "line 3: skipped, as it breaks the rule no_pp_degree" in caplog.text


def test_a_placeholder_gives_the_script_an_axis_that_its_framework_lacks():
    job = job_for("deepspeed", "python t.py --stages {pp_degree}", dp_degree="auto", pp_degree="auto")
    assert values_of(job, "pp_degree") == {1, 2, 4, 8}


@pytest.mark.parametrize(
    ("framework", "added"), [("paddlenlp", {(4, 1)}), ("megatron", {(4, 1), (2, 2), (2, 4), (4, 2)})]
)
def test_uneven_stages_are_an_opt_in(framework, added):
    keys = {"model": {"num_layers": 6}, "dp_degree": "auto", "pp_degree": "auto", "vpp_degree": "auto"}
    even = values_of(job_for(framework, **keys), "pp_degree", "vpp_degree")
    assert values_of(job_for(framework, uneven_pipeline=True, **keys), "pp_degree", "vpp_degree") - even == added


@pytest.mark.parametrize("framework", [None, "huggingface", "deepspeed"])
def test_uneven_stages_are_an_error_elsewhere(framework):
    with pytest.raises(InputError, match="uneven_pipeline"):
        job_for(framework, uneven_pipeline=True)


def test_the_users_keys_win_over_the_defaults():
    default = job_for("Megatron")
    assert (default.framework, default.use_sequence_parallel, default.metric_cfg.maximize) == ("megatron", True, False)
    own = job_for("megatron", use_sequence_parallel=False, metric_cfg={"name": "throughput per GPU"})
    assert (own.use_sequence_parallel, own.metric_cfg.maximize) == (False, True)


def test_megatron_cannot_probe_the_batch_by_step_time():
    with pytest.raises(InputError, match="cannot compare batch sizes"):
        _ = JobParts(job_for("megatron", model={"global_batch_size": "auto"})).builder
