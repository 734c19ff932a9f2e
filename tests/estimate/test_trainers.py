"""What the estimates know of each trainer, and of uneven pipelines."""

import pytest

from benchmarks.large_runs import RUNS, estimated_mfu
from raytuner import Search
from tests.frameworks.support import job_for

LLAMA = {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"intermediate_size": 14336, "vocab_size": 128256, "seq_length": 4096, "global_batch_size": 32}
PARAMETERS_MIB = 8.03e9 / 2**20
FSDP = {"sharding_degree": 8, "sharding_stage": 3}


def estimate(framework, layout, command="python train.py", model=None, **keys):
    keys = {"gpu_name": "H100", "dp_degree": "auto"} | keys
    return Search(job_for(framework, command, LLAMA | (model or {}), **keys)).estimate(layout)


def test_plain_pytorch_keeps_what_a_llama_layer_of_transformers_saves():
    # One layer's forward pass on 4,096 tokens saves 785 MiB, by torch's saved-tensor hooks.
    parts = estimate("huggingface", FSDP).memory_parts_mib
    assert parts["activations"] / 32 == pytest.approx(785, rel=0.01)


def test_fsdp_holds_sixteen_bytes_for_each_parameter_between_its_ranks():
    parts = estimate("torchtitan", FSDP, command=None).memory_parts_mib
    assert parts["weights"] + parts["gradients"] + parts["optimizer"] == pytest.approx(
        16 * PARAMETERS_MIB / 8, rel=0.01
    )


def test_the_trainer_holds_whole_gradients_while_it_accumulates_under_fsdp(tmp_path):
    def gradients(command):
        return estimate("huggingface", FSDP, command).memory_parts_mib["gradients"] / PARAMETERS_MIB

    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    assert gradients("python train.py") == pytest.approx(4, rel=0.01)
    assert gradients(f"python train.py --deepspeed {tmp_path}/ds.json") == pytest.approx(4 / 8, rel=0.01)
    assert (
        gradients("""python t.py --accelerator_config '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}'""")
        < 1
    )


def test_a_known_trainer_is_surer_of_its_memory():
    known, unknown = (estimate(name, {"mp_degree": 8}).memory_uncertainty for name in ("megatron", None))
    assert known < unknown


@pytest.mark.parametrize(
    ("flag", "part"), [("--tp-comm-overlap", "tensor_parallel"), ("--overlap-grad-reduce", "data_parallel")]
)
def test_megatron_hides_traffic_only_if_its_command_asks_for_that(flag, part):
    layout = {"mp_degree": 2, "sharding_degree": 4}
    plain, hidden = (estimate("megatron", layout, f"python p.py {each}").step_time_parts_s[part] for each in ("", flag))
    assert hidden < plain / 2


@pytest.mark.parametrize(("framework", "stage", "ranks"), [("megatron", 1, 8), ("megatron", 0, 1), ("paddlenlp", 1, 1)])
def test_the_optimizer_is_split_over_cp_with_no_other_sharding(framework, stage, ranks):
    parts = estimate(framework, {"cp_degree": 8}, sharding_stage=stage).memory_parts_mib
    assert parts["optimizer"] == pytest.approx(12 * PARAMETERS_MIB / ranks, rel=0.01)


def test_experts_that_span_the_tensor_ranks_are_whole_but_fewer():
    model = {"num_experts": 8, "num_layers": 2}
    sliced, whole = (
        estimate("megatron", {"mp_degree": 4, "sharding_degree": 2, "ep_degree": ep}, model=model) for ep in (2, 8)
    )
    assert whole.memory_parts_mib["weights"] == pytest.approx(sliced.memory_parts_mib["weights"])
    assert whole.step_time_parts_s["expert_parallel"] < sliced.step_time_parts_s["expert_parallel"]


def test_the_fullest_stage_is_the_one_that_really_has_the_experts():
    model = {"num_experts": 32, "num_layers": 4, "vocab_size": 8, "seq_length": 8}
    one_in_four = model | {"layer_pattern": ["2 x attention + mlp", "attention + experts", "attention + mlp"]}
    layout = {"pp_degree": 4, "dp_degree": 2}
    mixed, uniform = (estimate("megatron", layout, model=each).memory_mib for each in (one_in_four, model))
    assert mixed == pytest.approx(uniform, rel=0.01)


def test_each_recomputed_layer_trades_the_same_memory_for_the_same_time():
    layouts = [{"mp_degree": 8}, *({"mp_degree": 8, "use_recompute": True, "recompute_layers": n} for n in (8, 16, 32))]
    found = [estimate("megatron", layout, use_recompute="auto", recompute_layers="auto") for layout in layouts]
    for figures in (
        [e.memory_parts_mib["activations"] for e in found],
        [-e.step_time_parts_s["compute"] for e in found],
    ):
        none, quarter, half, whole = figures
        assert none > whole
        assert [quarter, half] == pytest.approx([(3 * none + whole) / 4, (none + whole) / 2])


EXPERTS = {"num_experts": 64, "num_experts_per_tok": 6, "intermediate_size": 1408}
SHARDED = {"sharding_degree": 8, "sharding_stage": 1}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.gpu}x{run.gpus}-cp{run.cp}")
def test_the_mfu_of_a_published_run_on_thousands_of_gpus(run):
    assert estimated_mfu(run) == pytest.approx(run.mfu, rel=0.25)


def test_recompute_that_only_the_command_has_counts_as_if_it_were_searched():
    command = "python p.py --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    searched = estimate("megatron", SHARDED | {"use_recompute": True}, "python p.py", use_recompute=True)
    left, without = (estimate("megatron", SHARDED, each) for each in (command, "python p.py"))
    assert (left.memory_mib, left.step_time_s) == (searched.memory_mib, searched.step_time_s)
    assert left.memory_parts_mib["activations"] < without.memory_parts_mib["activations"] / 10


def test_an_overlap_counts_only_in_the_layouts_that_keep_its_flag():
    def gain(**layout):
        layout |= {"ep_degree": 4, "dp_degree": 8 // layout["pp_degree"]}
        commands = ("python p.py", "python p.py --overlap-moe-expert-parallel-comm")
        plain, overlapped = (estimate("megatron", layout, each, EXPERTS).step_time_s for each in commands)
        return plain / overlapped

    assert gain(pp_degree=2) == 1 and gain(pp_degree=2, vpp_degree=2) > 1.01 and gain(pp_degree=1) > 1.01


def test_selective_recompute_frees_the_modules_that_the_command_names():
    def activations_mib(modules):
        layout = {"dp_degree": 8, "ep_degree": 8, "use_recompute": True, "recompute_granularity": "core_attn"}
        command = f"python p.py --recompute-granularity selective --recompute-modules {modules}"
        return estimate("megatron", layout, command, EXPERTS).memory_parts_mib["activations"]

    assert activations_mib("core_attn") > activations_mib("moe_act") > activations_mib("moe_act layernorm")


def test_megatron_keeps_the_attention_scores_on_a_gpu_without_flash_attention():
    volta, hopper = (estimate("megatron", SHARDED, gpu_name=name).memory_mib for name in ("V100-32GB", "H100"))
    stated = estimate("megatron", SHARDED, model={"flash_attention": False}).memory_mib
    # A layer keeps five bytes for each head and pair of tokens.
    assert volta == stated and volta - hopper == pytest.approx(32 * 5 * 32 * 4096**2 / 2**20, rel=0.05)
