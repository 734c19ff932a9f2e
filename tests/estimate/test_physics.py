"""The estimates against published formulas."""

from dataclasses import replace

import pytest

from raytuner import Candidate, Search
from raytuner.build import JobParts
from raytuner.estimate.hardware import hardware_of
from raytuner.estimate.physics import Physics
from raytuner.job.splitting import cluster_of
from raytuner.model.description import Layers
from raytuner.space.columns import Columns
from tests.support import make_job

S, H, A, L, V = 2048, 12288, 96, 96, 51200
GPT3 = {"seq_length": S, "hidden_size": H, "num_attention_heads": A, "num_layers": L, "vocab_size": V}
GPT3 |= {"global_batch_size": 64, "flash_attention": False, "tie_word_embeddings": True, "fp32_gradients": False}
MIB = 2**20


def estimate(model=GPT3, job=None, **layout):
    keys = {"gpu_name": "A100", "nodes": 8, "micro_batch_size": 1, "use_recompute": False, "vpp_degree": 1}
    return Search(make_job(model, **keys | (job or {}))).estimate(layout)


def activations(**layout):
    return estimate(mp_degree=8, pp_degree=8, **layout).memory_parts_mib["activations"] * MIB / (S * H * L)


@pytest.mark.parametrize(
    ("layout", "per_token_and_width"),
    [
        ({}, 10 + 24 / 8 + 5 * A * S / H / 8),
        ({"sequence_parallel": True}, 34 / 8 + 5 * A * S / H / 8),
        ({"use_recompute": True, "recompute_granularity": "core_attn"}, 10 + 24 / 8),
        ({"use_recompute": True, "recompute_granularity": "core_attn", "sequence_parallel": True}, 34 / 8),
        ({"use_recompute": True, "recompute_granularity": "full"}, 2),
    ],
)
def test_activations_match_korthikanti_table_2(layout, per_token_and_width):
    assert activations(**layout) == pytest.approx(per_token_and_width)


@pytest.mark.parametrize("vpp", [2, 3])
def test_interleaving_matches_korthikanti(vpp):
    assert activations(vpp_degree=vpp) / activations() == pytest.approx(1 + 7 / (8 * vpp))


@pytest.mark.parametrize(("stage", "per_parameter"), [(0, 16), (1, 4 + 12 / 64), (2, 2 + 14 / 64), (3, 16 / 64)])
def test_state_matches_the_zero_paper(stage, per_parameter):
    parts = estimate(sharding_degree=64, sharding_stage=stage).memory_parts_mib
    state_bytes = (parts["weights"] + parts["gradients"] + parts["optimizer"]) * MIB
    assert state_bytes == pytest.approx(per_parameter * (12 * L * H**2 + V * H), rel=1e-3)


@pytest.mark.parametrize(
    ("model", "billions"),
    [({"vocab_size": 128256}, 8.03), ({"vocab_size": 32000, "num_experts": 8}, 46.7)],
    ids=["Llama 3 8B", "Mixtral 8x7B"],
)
def test_parameter_counts(model, billions):
    shape = {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    weights_mib = estimate(shape | {"intermediate_size": 14336} | model, dp_degree=16).memory_parts_mib["weights"]
    assert weights_mib * MIB / 2e9 == pytest.approx(billions, rel=2e-3)


def test_experts_and_context_are_spread_over_their_ranks():
    model = {"num_experts": 8, "global_batch_size": 64}
    plain, experts = (estimate(model, dp_degree=64, ep_degree=ep) for ep in (1, 8))
    context = estimate(model, dp_degree=16, cp_degree=4)
    assert experts.memory_parts_mib["weights"] < plain.memory_parts_mib["weights"] / 3
    assert context.memory_parts_mib["activations"] == pytest.approx(plain.memory_parts_mib["activations"] / 4)
    kinds = ("tensor_parallel", "expert_parallel", "context_parallel")
    sending = [[kind for kind in kinds if each.step_time_parts_s[kind]] for each in (plain, experts, context)]
    assert sending == [[], ["expert_parallel"], ["context_parallel"]]


def test_each_rung_of_the_refined_ladder_trades_memory_for_time():
    keys = {"job": {"refined_recompute": ["flash_attn", "mlp_row_ln"]}, "mp_degree": 8, "pp_degree": 8}
    rungs = [
        estimate(**keys, use_recompute=True, flash_attn=a, mlp_row_ln=b) for a, b in ((0, 0), (6, 0), (12, 0), (12, 12))
    ]
    rungs.append(estimate(**keys))
    for lower, upper in zip(rungs, rungs[1:], strict=False):  # noqa: RUF007
        assert lower.memory_mib < upper.memory_mib and lower.step_time_s > upper.step_time_s


@pytest.mark.parametrize("vpp", [1, 3])
def test_the_bubble_matches_narayanan(vpp):
    parts = estimate(GPT3 | {"vocab_size": 8}, mp_degree=8, pp_degree=8, vpp_degree=vpp).step_time_parts_s
    busy_s = sum(parts[name] for name in ("compute", "small_shapes", "tensor_parallel", "pipeline"))
    assert parts["bubble"] / busy_s == pytest.approx(7 / (vpp * 64), rel=0.05)


def test_traffic_across_nodes_costs_more_and_the_job_can_say_how_much():
    def tensor_s(mp, **job):
        return estimate(job=job, mp_degree=mp, dp_degree=64 // mp).step_time_parts_s["tensor_parallel"] / mp

    assert tensor_s(16) > 2 * tensor_s(8)
    assert tensor_s(16, inter_node_gb_s=1) > 5 * tensor_s(16) and tensor_s(8, inter_node_gb_s=1) == pytest.approx(
        tensor_s(8)
    )


@pytest.mark.parametrize(
    ("name", "tflops", "gib"),
    [
        ("NVIDIA A100-SXM4-40GB", 312, 40),
        ("NVIDIA H100 PCIe", 756, 80),
        ("NVIDIA H200", 989, 141),
        ("NVIDIA L40S", 362, 48),
        ("NVIDIA GH200 480GB", 989, 96),
        ("NVIDIA GB200", 2500, 185),
        ("NVIDIA A10G", 70, 24),
        ("NVIDIA H20-3e", 148, 141),
        ("NVIDIA L20", 119.5, 48),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 500, 96),
        ("NVIDIA RTX 6000 Ada Generation", 364, 48),
        ("AMD Instinct MI325X", 1307, 256),
    ],
)
def test_gpus_are_known_by_their_drivers_names(name, tflops, gib):
    hardware = hardware_of(cluster_of(make_job(gpu_name=name)))
    assert (hardware.flop_s, hardware.memory_mib) == (tflops * 1e12, gib * 1024)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokens_per_s_per_gpu", 2048),
        ("CurrSamplesPerSec", 16),
        ("it/s", 1),
        ("elapsed time per iteration (ms)", 1000),
        ("ips", None),
    ],
)
def test_units_are_read_from_the_metrics_name(name, value):
    job = make_job(metric_cfg={"name": name})
    assert (
        JobParts(job).metric.at_one_second(Candidate(dp_degree=8, global_batch_size=16), JobParts(job).space.model)
        == value
    )


def test_a_model_of_unlike_layers_is_the_sum_of_its_blocks():
    settings = JobParts(make_job({"num_layers": 4, "vocab_size": 1})).space
    attention, dense = settings.model.layers[0].blocks
    experts = replace(dense, experts=8, active_experts=2)
    model = replace(settings.model, layers=(Layers(1, (attention, dense)), Layers(3, (attention, experts))))
    columns = Columns.of(settings.axes, [Candidate(dp_degree=8, ep_degree=4, global_batch_size=16)])
    weights_mib = Physics.of(model, hardware_of(settings.cluster), settings.axes, columns).memory.parts_mib[0, 0, 0]
    # Attention has 4 h² and an MLP 8 h². Expert parallelism leaves each GPU two experts, but all of the dense MLP.
    assert weights_mib * MIB / 2 == pytest.approx((4 * 4 + 8 + 3 * 2 * 8) * 1024**2, rel=1e-3)


@pytest.mark.parametrize("name", ["NVIDIA A800 80GB PCIe", "Tesla V100-PCIE-16GB", "NVIDIA H200 NVL", "A100-PCIE-40GB"])
def test_cards_in_pcie_slots_do_not_get_nvlinks_speed(name):
    assert hardware_of(cluster_of(make_job(gpu_name=name))).intra_node_bytes_s <= 64e9


def test_an_nvlink_domain_makes_traffic_between_its_nodes_as_fast_as_within_one():
    def expert_s(**job):
        layout = {"dp_degree": 64, "ep_degree": 64}
        return estimate({"num_experts": 64, "global_batch_size": 64}, job, **layout).step_time_parts_s[
            "expert_parallel"
        ]

    assert expert_s(nvlink_domain=72) == pytest.approx(expert_s(nodes=1, gpus_per_node=64))
    assert expert_s(nvlink_domain=72) < expert_s(nvlink_domain=36) < expert_s() > 5 * expert_s(nvlink_domain=72)


@pytest.mark.parametrize(("gpu", "lowest", "highest"), [("H100", 1.5, 2), ("A100", 1, 1)])
def test_fp8_speeds_up_the_matrices_of_a_gpu_that_has_it(gpu, lowest, highest):
    half, eight = (
        estimate(GPT3 | {"precision": precision}, {"gpu_name": gpu}, mp_degree=8, dp_degree=8)
        for precision in ("bf16", "fp8")
    )
    assert lowest <= round(half.step_time_parts_s["compute"] / eight.step_time_parts_s["compute"], 6) <= highest
    assert eight.memory_parts_mib["activations"] < half.memory_parts_mib["activations"]


def test_mfu_follows_narayanans_count_of_the_work():
    found = estimate(mp_degree=8, pp_degree=8)
    work_flop = 72 * 64 * S * L * H**2 * (1 + S / (6 * H) + V / (12 * L * H))
    assert found.mfu == pytest.approx(work_flop / (found.step_time_s * 64 * 312e12), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "is_rate"),
    [("tokens/s/gpu", True), ("tokens/sec/GPU", True), ("tokens per second per GPU", True), ("s/it", False)],
)
def test_a_rate_per_gpu_is_maximized(name, is_rate):
    assert JobParts(make_job(metric_cfg={"name": name})).metric.maximize == is_rate
