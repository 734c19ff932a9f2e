"""The commands of many layouts, as each framework's own parser and checks see them."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

import raytuner
from raytuner.api import parts_of
from raytuner.cli import main
from raytuner.command.rendered import Purpose
from raytuner.frameworks import find_framework
from raytuner.model.description import chunk_layers
from raytuner.space.variants import VariantRules
from tests.support import ROOT, launchable_builder

PARSERS = Path(__file__).parent / "parsers"


def parsed(framework, folder, command, model, count=40, environment="parsers", is_rehearsal=False, **keys):
    """For a sample of the job's layouts: the layout, whether the command is the final one, and the parser's view."""
    axes = find_framework(framework).axes | ({} if "num_experts" in model else {"ep_degree": None})
    job = {"framework": framework, "command": command, "cwd": str(folder), "model_cfg": model, "gpus_per_node": 8}
    job = raytuner.load_job(job | axes | keys)
    candidates, draw = (search := raytuner.Search(job)).candidates, random.Random(0)
    sample, space = draw.sample(candidates, min(count, len(candidates))), parts_of(search).space
    settings, rules = space.axes.speed_settings, VariantRules(space)
    sample = [rules.under(c, [(each.name, draw.choice(each.options).value) for each in settings]) for c in sample]
    offered = {(each.name, option.value) for each in settings for option in each.options[1:]}
    assert offered == {change for c in sample for change in c.changed_settings}
    builder, cases = launchable_builder(job), []
    for index, candidate in enumerate(sample):
        (trial := folder / str(index)).mkdir()
        purpose = Purpose.REHEARSAL if is_rehearsal else Purpose.TRAINING if index % 2 else Purpose.TRIAL
        rendered = builder.render(candidate, purpose).resolve(trial_dir=trial)
        for name, text in rendered.files.items():
            (trial / name).write_text(text)
        cases.append({"argv": rendered.argv, "env": rendered.env, "gpus": candidate.num_gpus})
    python = ROOT / f".venv-{environment}/bin/python"
    words = [python, PARSERS / f"read_{framework}.py"]
    result = subprocess.run(words, input=json.dumps(cases), capture_output=True, text=True, cwd=folder, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    views = json.loads(result.stdout.splitlines()[-1])
    assert len(views) == len(sample) > 1
    return [(c, index % 2 == 1, view) for index, (c, view) in enumerate(zip(sample, views))]


def stage_of(c):
    return c.sharding_stage if c.sharding_degree > 1 else 0


@pytest.mark.parametrize(
    "extra", [{"num_layers": 8}, {"num_layers": 8, "num_experts": 4}, {"num_layers": 11}, {"num_layers": 14}]
)
def test_megatron(tmp_path, extra):
    command = (
        f"python pretrain_gpt.py --num-layers {extra['num_layers']} --hidden-size 512 --num-attention-heads 8 "
        "--group-query-attention --num-query-groups 2 --seq-length 256 --max-position-embeddings 256 --bf16 "
        "--lr 3e-4 --train-iters 1000 --mock-data --tokenizer-type NullTokenizer --vocab-size 1001 "
        "--disable-bias-linear --save out --save-interval 100 --load out --eval-interval 50 "
        "--tensor-model-parallel-size=2 --num-layers-per-virtual-pipeline-stage 2 --sequence-parallel "
        "--recompute-activations --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
    )
    model = {"num_attention_heads": 8, "num_key_value_heads": 2, "seq_length": 256, "global_batch_size": 32} | extra
    for c, is_final, args in parsed("megatron", tmp_path, command, model, count=60, uneven_pipeline=True):
        sizes = [args[f"{name}_parallel_size"] for name in ("tensor_model", "context", "expert_model", "data")]
        assert sizes == [c.mp_degree, c.cp_degree, c.ep_degree or 1, c.dp_degree * c.sharding_degree]
        assert (args["micro_batch_size"], args["global_batch_size"]) == (c.micro_batch_size, 32)
        assert (args["sequence_parallel"], args["num_experts"]) == (c.sequence_parallel, extra.get("num_experts"))
        assert [len(chunks) for chunks in args["stages"]] == [c.vpp_degree] * c.pp_degree
        layers = [count for chunks in zip(*args["stages"]) for count in chunks]
        assert layers == chunk_layers(extra["num_layers"], c.pp_degree * c.vpp_degree)
        is_only_context = c.cp_degree > 1 and c.dp_degree == 1
        assert args["use_distributed_optimizer"] == (stage_of(c) > 0 or is_only_context or c.offload != "none")
        assert (args["use_megatron_fsdp"], args["optimizer_cpu_offload"]) == (stage_of(c) > 1, c.offload != "none")
        expert_ranks = args["expert_tensor_parallel_size"] * (c.ep_degree or 1) * c.pp_degree
        assert c.num_gpus % (expert_ranks * args["num_distributed_optimizer_instances"]) == 0
        if args["recompute_method"] == "block":
            assert args["recompute_num_layers"] == c.recompute_layers < max(map(max, args["stages"]))
        assert args["num_distributed_optimizer_instances"] == (c.dp_degree if stage_of(c) else 1)
        granularity = {"full": "full", "core_attn": "selective"}[c.recompute_granularity] if c.use_recompute else None
        assert args["recompute_granularity"] == granularity
        run = (args["save"], args["load"], args["exit_interval"])
        assert run == (("out", "out", None) if is_final else (None, None, 20))


@pytest.mark.parametrize(
    ("recipe", "model"),
    [
        ("models.llama3 --config llama3_8b", {"num_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}),
        ("tests.models.qwen3 --config qwen3_30b_a3b", {"num_layers": 48, "num_key_value_heads": 4, "num_experts": 128}),
    ],
)
def test_torchtitan(tmp_path, recipe, model):
    command = f"python -m torchtitan.train --module torchtitan_recipes.{recipe} --output-dir real"
    keys = {"gpus_per_node": 12, "uneven_pipeline": True}
    for c, is_final, config in parsed("torchtitan", tmp_path, command, model | {"global_batch_size": 48}, 12, **keys):
        names = ("data_parallel_replicate", "data_parallel_shard", "tensor_parallel", "context_parallel")
        assert [config[f"{n}_degree"] for n in names] == [c.dp_degree, c.sharding_degree, c.mp_degree, c.cp_degree]
        assert config["expert_parallel_degree"] == (c.ep_degree or 1)
        assert config["enable_sequence_parallel"] == c.sequence_parallel
        assert len(config["stages"]) == c.pp_degree * c.vpp_degree
        assert max(config["stages"]) - min(config["stages"]) <= 2 and sum(config["stages"]) == model["num_layers"]
        assert config["enable_cpu_offload"] == (c.offload == "all")
        assert config["num_tokens_per_microbatch_per_dp_rank"] == c.micro_batch_size * config["max_context_length"]
        assert config["num_tokens_per_train_step"] == 48 * config["max_context_length"]
        remat = {"full": "FullActivationRematConfig", "core_attn": "DefaultActivationRematConfig"}
        assert config["remat"] == (remat[c.recompute_granularity] if c.use_recompute else "NoneType")
        assert config["attention"].startswith(("Ulysses", "AllGather")) == (c.cp_degree > 1)
        assert (config["steps"] != 20, config["log_freq"] > 1, config["dump_folder"] == "real") == (is_final,) * 3


def test_megatron_splits_a_hybrid_model_by_its_pattern(tmp_path):
    command = (
        "python pretrain_hybrid.py --hybrid-layer-pattern M-M*-M-M*-M --hidden-size 512 --num-attention-heads 8 "
        "--seq-length 256 --max-position-embeddings 256 --bf16 --lr 3e-4 --train-iters 1000 --mock-data "
        "--tokenizer-type NullTokenizer --vocab-size 1001"
    )
    model = {"num_layers": 11, "num_attention_heads": 8, "seq_length": 256, "global_batch_size": 32}
    for c, _, args in parsed("megatron", tmp_path, command, model, uneven_pipeline=True):
        assert (args["virtual_pipeline_model_parallel_size"] or 1, args["num_layers"]) == (c.vpp_degree, 11)
        assert args["hybrid_layer_pattern"].count("|") + 1 == c.pp_degree * c.vpp_degree


def test_torchtitan_interleaves_a_depth_that_does_not_divide(tmp_path):
    command = "python -m torchtitan.train --module torchtitan_recipes.models.llama3 --config llama3_70b"
    model = {"num_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "global_batch_size": 48}
    keys = {"gpus_per_node": 12, "pp_degree": [2, 3], "vpp_degree": [3, 7, 9, 27, 41], "uneven_pipeline": True}
    for c, _, config in parsed("torchtitan", tmp_path, command, model, 8, **keys):
        assert len(config["stages"]) == c.pp_degree * c.vpp_degree and sum(config["stages"]) == 80


def test_megatron_and_torchtitan_take_their_settings_for_a_rehearsal(tmp_path):
    model = {"num_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "global_batch_size": 32}
    views = {}
    for name in ("megatron", "torchtitan"):
        (folder := tmp_path / name).mkdir()
        views[name] = parsed(name, folder, find_framework(name).example_command, model, 4, is_rehearsal=True)
    assert all(
        args["fake_process_group"] and not args["check_for_nan_in_loss_and_grad"] for *_, args in views["megatron"]
    )
    assert {config["backend"] for *_, config in views["torchtitan"]} == {"fake"}


def test_torchtitan_keeps_the_users_schedule_in_the_layouts_that_it_can_run(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torchtitan_recipes.models.llama3 import llama3_8b\n"
        "def zero_bubble():\n"
        "    config = llama3_8b()\n"
        "    config.parallelism.pipeline_parallel_schedule = 'InterleavedZeroBubble'\n"
        "    config.training.disable_cuda_graphs = True\n"
        "    return config\n"
    )
    command, model = "python -m torchtitan.train --module mine --config zero_bubble", {"num_layers": 32}
    keys = {"pp_degree": 2, "vpp_degree": [1, 2], "cp_degree": 1, "env": {"PYTHONPATH": str(tmp_path)}}
    views = parsed("torchtitan", tmp_path, command, model | {"global_batch_size": 32}, 8, **keys)
    schedules = {(c.vpp_degree, config["pipeline_parallel_schedule"]) for c, _, config in views}
    assert schedules == {(1, "1F1B"), (2, "InterleavedZeroBubble")}


def test_init_reads_a_torchtitan_recipe(tmp_path, monkeypatch):
    (tmp_path / "titan_recipes.py").write_text(
        "from torch.distributed import pipelining\n"
        "pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = object\n"
        "from torchtitan_recipes.models.llama3 import llama3_70b\n"
        "from torchtitan_recipes.tests.models.qwen3 import qwen3_30b_a3b\n"
    )
    monkeypatch.chdir(tmp_path)
    python, jobs = os.environ["RAYTUNER_PARSERS_PYTHON"], {}
    for recipe in ("llama3_70b", "qwen3_30b_a3b"):
        command = [python, "-m", "torchtitan.train", "--module", "titan_recipes", "--config", recipe]
        assert main(["init", "--nodes", "2", "--gpus-per-node", "8", "--out", f"{recipe}.yaml", "--", *command]) == 0
        jobs[recipe] = raytuner.load_job(f"{recipe}.yaml")
    dense, experts = (job.model_cfg for job in jobs.values())
    assert (dense.num_layers, dense.num_key_value_heads, dense.intermediate_size) == (80, 8, 28672)
    assert (dense.global_batch_size, jobs["llama3_70b"].current_layout["mp_degree"]) == (16, 8)
    assert (experts.num_experts, experts.num_experts_per_tok, experts.intermediate_size) == (128, 8, 768)


@pytest.mark.parametrize("in_file", [False, True])
def test_paddlenlp(tmp_path, in_file):
    own = {"output_dir": "real", "max_steps": 999, "sharding": "stage2", "tensor_parallel_degree": 2, "device": "cpu"}
    own |= {"do_eval": True, "sequence_parallel": 1, "recompute_granularity": "core_attn"}
    (tmp_path / "args.json").write_text(json.dumps(own))
    arguments = "args.json" if in_file else " ".join(f"--{key} {value}" for key, value in own.items())
    command = f"python -m paddle.distributed.launch --gpus 0,1 run_pretrain.py {arguments}"
    model = {"num_layers": 8, "num_experts": 4, "global_batch_size": 32}
    for c, is_final, args in parsed("paddlenlp", tmp_path, command, model, count=120):
        names = ("data", "sharding", "tensor", "pipeline", "context", "expert")
        degrees = [c.dp_degree, c.sharding_degree, c.mp_degree, c.pp_degree, c.cp_degree, c.ep_degree]
        assert [max(args[f"{name}_parallel_degree"], 1) for name in names] == degrees
        assert args["sharding"] == [f"stage{stage_of(c)}"] * (stage_of(c) > 0)
        assert (args["virtual_pp_degree"], args["sequence_parallel"]) == (c.vpp_degree, c.sequence_parallel)
        assert args["recompute"] == c.use_recompute
        assert not c.use_recompute or args["recompute_granularity"] == c.recompute_granularity
        assert args["per_device_train_batch_size"] == c.micro_batch_size
        assert args["gradient_accumulation_steps"] == c.gradient_accumulation_steps
        assert (args["max_steps"] == 999, args["output_dir"] == "real", args["do_eval"]) == (is_final,) * 3


@pytest.mark.parametrize("environment", ["transformers-4.51", "transformers-4.57", "llamafactory", "frameworks"])
@pytest.mark.parametrize("arguments", ["--output_dir real --fsdp 'full_shard auto_wrap' --save_steps 5", "args.yaml"])
def test_huggingface_with_fsdp(tmp_path, arguments, environment):
    """The third environment has transformers 5.6."""
    (tmp_path / "args.yaml").write_text("output_dir: real\nlearning_rate: 1.0e-5\nfsdp_config: {min_num_params: 0}\n")
    model, command = (
        {"num_layers": 2, "global_batch_size": 16},
        f"{ROOT}/.venv-{environment}/bin/python t.py {arguments}",
    )
    for c, is_final, args in parsed("huggingface", tmp_path, command, model, environment=environment):
        assert args["stage"] == stage_of(c) and args["offloads"] == (c.offload == "all")
        assert args["wraps"] == (stage_of(c) > 0) and args["recomputes"] == c.use_recompute
        assert not (args["fsdp_recomputes"] and environment.startswith("transformers-4"))
        assert args["per_device_train_batch_size"] == c.micro_batch_size
        assert (args["output_dir"] == "real", "steps" in args["save_strategy"].lower()) == (is_final,) * 2


@pytest.mark.parametrize(
    "strategy",
    ["deepspeed_stage_2_offload", "fsdp", "{class_path: FSDPStrategy, init_args: {state_dict_type: sharded}}"],
)
def test_lightnings_strategies(tmp_path, strategy):
    (tmp_path / "strategy.yaml").write_text(f"trainer:\n  strategy: {strategy}\n")
    command = f"python main.py fit -c {ROOT}/examples/lightning/config.yaml -c strategy.yaml"
    for c, _, given in parsed(
        "lightning", tmp_path, command, {"num_layers": 2, "global_batch_size": 8}, environment="frameworks"
    ):
        arguments = {} if given == "ddp" else given["init_args"]
        if "deepspeed" in strategy:
            offloads = (arguments["offload_optimizer"], arguments["offload_parameters"])
            assert (arguments["stage"], offloads) == (stage_of(c), (c.offload != "none", c.offload == "all"))
        else:
            assert arguments.get("sharding_strategy") == {0: None, 2: "SHARD_GRAD_OP", 3: "FULL_SHARD"}[stage_of(c)]
            assert bool(arguments.get("cpu_offload")) == (c.offload == "all")
            assert not stage_of(c) or (arguments["state_dict_type"] == "sharded") == ("sharded" in strategy)


def test_every_setting_of_megatron(tmp_path):
    command = (
        "bash missing.sh --num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 256 --bf16 --lr 3e-4 "
        "--max-position-embeddings 256 --train-iters 1000 --mock-data --tokenizer-type NullTokenizer --vocab-size 1001 "
        "--disable-bias-linear --swiglu --moe-shared-expert-intermediate-size 512"
    )
    model = {"num_layers": 8, "num_attention_heads": 8, "seq_length": 256, "global_batch_size": 32, "num_experts": 4}
    keys = {"settings": "auto", "allow_numerics": ["fp8", "bf16_gradients"], "offload": None, "sharding_stage": 1}
    for c, _, args in parsed(
        "megatron", tmp_path, command, model | {"shared_expert_intermediate_size": 512}, 150, **keys
    ):
        values = c.settings
        assert args["overlap_param_gather"] == (values["data_parallel_overlap"] == "all")
        assert args["tp_comm_overlap"] == values["tensor_parallel_overlap"] and bool(args["fp8"]) == values["fp8"]
        assert args["overlap_moe_expert_parallel_comm"] == (values["expert_overlap"] == "all")
        assert (args["cuda_graph_impl"] != "none") == values["cuda_graphs"]
        assert values["dispatcher"] in (args["moe_token_dispatcher_type"], args["moe_flex_dispatcher_backend"])


def test_every_setting_of_torchtitan(tmp_path):
    command = "python -m torchtitan.train --module torchtitan_recipes.models.llama3 --config llama3_8b"
    keys = {"settings": "auto", "pp_degree": [1, 2], "vpp_degree": [1, 2], "cp_degree": 1, "micro_batch_size": 1}
    for c, _, config in parsed(
        "torchtitan", tmp_path, command, {"num_layers": 32, "global_batch_size": 32}, 40, **keys
    ):
        changed = dict(c.changed_settings)
        assert config["fsdp_defer_gradient_reduction"] == ("defer_gradient_reduction" in changed)
        assert ("ZeroBubble" in config["pipeline_parallel_schedule"]) == ("pipeline_schedule" in changed)
        assert config["disable_cuda_graphs"] or "cuda_graphs" not in changed
        assert config["has_async_linear"] == ("async_tensor_parallel" in changed)


@pytest.mark.parametrize("environment", ["transformers-4.51", "frameworks"])
def test_every_setting_of_the_trainer(tmp_path, environment):
    command = f"{ROOT}/.venv-{environment}/bin/python t.py --output_dir real --optim adamw_torch"
    both = dict.fromkeys(("compile", "liger"), (False, True))
    keys = {"settings": both | {"loader_workers": "auto", "fused_optimizer": "auto"}, "sharding_degree": 1}
    for c, _, args in parsed(
        "huggingface", tmp_path, command, {"num_layers": 2, "global_batch_size": 64}, 8, environment, **keys
    ):
        names = ("torch_compile", "use_liger_kernel", "dataloader_num_workers")
        assert [args[name] for name in names] == [c.settings[name] for name in ("compile", "liger", "loader_workers")]
        assert ("fused" in args["optim"].lower()) == c.settings["fused_optimizer"] and not args["tf32"]
