"""What `init` learns from a command alone."""

import json
import shlex

import pytest

import raytuner
from raytuner.cli import main
from raytuner.model.config_keys import model_shape

BATCH = "per_device_train_batch_size: 2\ngradient_accumulation_steps: 4\n"
FILES = {
    "sft.yaml": f"model_name_or_path: llama\n{BATCH}max_length: 512\nuse_peft: true\nlora_r: 32\nload_in_4bit: true\n",
    "factory.yaml": f"model_name_or_path: llama\nstage: sft\ntemplate: llama3\n{BATCH}deepspeed: ds.json\n",
    "nested.yaml": "model: {model_name_or_path: llama}\ntraining: {per_device_train_batch_size: '3', fp16: true}\n",
    "ds.json": json.dumps(
        {
            "train_micro_batch_size_per_gpu": 4.0,
            "gradient_accumulation_steps": 2,
            "fp16": {"enabled": True},
            "zero_optimization": {"stage": 2.0, "offload_optimizer": {"device": "cpu"}},
        }
    ),
    "zero3.yaml": "distributed_type: DEEPSPEED\nnum_processes: 16\nnum_machines: 2\nmixed_precision: fp16\n"
    "deepspeed_config: {zero_stage: 3, offload_optimizer_device: cpu, offload_param_device: cpu}\n",
    "lit.yaml": "trainer: {devices: 4, accumulate_grad_batches: 2, precision: bf16, strategy: deepspeed_stage_3}\n"
    "data: {class_path: Data, init_args: {val_batch_size: 99, batch_size: 5, seq_len: 128}}\n",
    "autotp.json": '{"tensor_parallel": {"autotp_size": 2}}',
    "hosts": "a slots=2\n# b slots=2\nc slots=2\n",
    "paddle.json": '{"tensor_parallel_degree": 2, "sharding": "stage1", "per_device_train_batch_size": 2}',
    "own_parser.py": "import argparse\nparser.add_argument('--per_device_train_batch_size')\n",
}
MEGATRON = "pretrain_gpt.py --num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 256 --fp16"


@pytest.fixture(autouse=True)
def files(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("command", "framework", "gpus", "model_cfg", "layout"),
    [
        (
            "trl sft --config sft.yaml --num_processes 2 --use_liger_kernel --optim paged_adamw_8bit",
            "huggingface",
            (1, 2),
            {"global_batch_size": 16, "seq_length": 512, "lora_rank": 32, "weight_bits": 4, "fused_loss": True}
            | {"optimizer": "adam_8bit", "num_layers": 32},
            {"micro_batch_size": 2, "use_recompute": True},
        ),
        (
            "trl sft --config sft.yaml --accelerate_config zero2 --num_processes 4 --use_peft false",
            "huggingface",
            (1, 4),
            {"global_batch_size": 32, "lora_rank": None},
            {"micro_batch_size": 2, "use_recompute": True, "sharding_degree": 4, "sharding_stage": 2},
        ),
        (
            "CUDA_VISIBLE_DEVICES=0,1,2,3 llamafactory-cli train factory.yaml "
            "gradient_accumulation_steps=1 cutoff_len=64",
            "huggingface",
            (1, 4),
            {"global_batch_size": 8, "seq_length": 64, "lora_rank": 8, "precision": "fp16"},
            {
                "micro_batch_size": 2,
                "use_recompute": True,
                "sharding_degree": 4,
                "sharding_stage": 2,
                "offload": "optimizer",
            },
        ),
        (
            "env NPROC_PER_NODE=4 swift sft --model llama --tuner_type full --deepspeed zero3 --torch_dtype bfloat16",
            "huggingface",
            (1, 4),
            {"global_batch_size": 16, "lora_rank": None},
            {"micro_batch_size": 1, "use_recompute": True, "sharding_degree": 4, "sharding_stage": 3},
        ),
        (
            "uv run accelerate launch --config_file zero3.yaml train.py --config nested.yaml",
            "huggingface",
            (2, 8),
            {"global_batch_size": 48, "precision": "fp16", "hidden_size": 4096},
            {"micro_batch_size": 3, "sharding_degree": 16, "sharding_stage": 3, "offload": "all"},
        ),
        (
            "deepspeed --include localhost:0,1 train.py --deepspeed_config ds.json --max_seq_len 128",
            "deepspeed",
            (1, 2),
            {"global_batch_size": 16, "precision": "fp16", "seq_length": 128},
            {"micro_batch_size": 4, "sharding_degree": 2, "sharding_stage": 2, "offload": "optimizer"},
        ),
        (
            "python main.py fit -c lit.yaml --trainer.num_nodes=2",
            "lightning",
            (2, 4),
            {"global_batch_size": 80, "precision": "bf16", "seq_length": 128},
            {"micro_batch_size": 5, "sharding_degree": 8, "sharding_stage": 3},
        ),
        (
            f"srun -N2 --gres=gpu:h100:4 python {MEGATRON} --tensor-model-parallel-size 2 "
            "--micro-batch-size 2 --recompute-activations",
            "megatron",
            (2, 4),
            {"global_batch_size": 8, "num_layers": 8, "gated_mlp": False},
            {"mp_degree": 2, "micro_batch_size": 2, "use_recompute": True, "recompute_granularity": "core_attn"},
        ),
        (
            "python -m paddle.distributed.launch --gpus 0,1,2,3 run.py paddle.json --num_layers 4",
            "paddlenlp",
            (1, 4),
            {"global_batch_size": 4},
            {"mp_degree": 2, "micro_batch_size": 2, "sharding_degree": 2, "sharding_stage": 1},
        ),
        (
            "torchrun --nproc-per-node=2 own_parser.py --per_device_train_batch_size 3",
            None,
            (1, 2),
            {"global_batch_size": 6},
            {"micro_batch_size": 3},
        ),
    ],
)
def test_the_training_is_read_from_wherever_the_trainer_would(init, command, framework, gpus, model_cfg, layout):
    job = init("--", *shlex.split(command))
    assert (job.framework, (job.nodes, job.gpus_per_node), job.current_layout) == (framework, gpus, layout)
    assert {key: getattr(job.model_cfg, key) for key in model_cfg} == model_cfg
    assert "but the command" not in init.plan_warnings


def test_it_says_where_it_found_each_thing_and_marks_its_guesses(init, folder):
    init("--", "torchrun", "--nproc_per_node", "2", "t.py", "--config", "nested.yaml")
    assert "from 3 (training.per_device_train_batch_size in nested.yaml) x 2 data-parallel ranks" in init.output.out
    guessed = [line.split()[0] for line in (folder / "job.yaml").read_text().splitlines() if "GUESS" in line]
    assert guessed == ["seq_length:"] and "guessed: seq_length." in init.output.out


def test_flags_win_and_another_cluster_keeps_the_batch(init):
    command = shlex.split("trl sft --config sft.yaml --num_processes 2")
    job = init("--gpus-per-node", "8", "--seq-length", "100", "--", *command)
    assert (job.gpus_per_node, job.model_cfg.global_batch_size, job.model_cfg.seq_length) == (8, 16, 100)
    assert "seq_length is 100, but the command has 512" in init.output.err


@pytest.mark.parametrize(
    ("command", "batch", "is_guess"),
    [
        ("CUDA_VISIBLE_DEVICES=0 python t.py sft.yaml", 8, False),
        ("python t.py sft.yaml", 64, True),
        ("deepspeed --hostfile hosts t.py sft.yaml", 32, False),
        ("deepspeed --include=a:0,1@b:2,3 t.py sft.yaml", 32, False),
        ("trl sft --config sft.yaml --accelerate_config single_gpu", 8, False),
        ("python main.py fit -c lit.yaml --trainer.devices=[3,5,6,7]", 40, False),
    ],
)
def test_the_batch_is_that_of_the_ranks_that_the_command_has_today(init, command, batch, is_guess):
    job = init("--gpus-per-node", "8", "--nodes", "1", "--", *command.split())
    assert (job.model_cfg.global_batch_size, "guessed: global_batch_size" in init.output.out) == (batch, is_guess)


def test_a_job_that_contradicts_its_command_is_warned_with_both_values(folder, capsys):
    job = {"framework": "huggingface", "command": "torchrun t.py sft.yaml", "gpus_per_node": 2, "dp_degree": "auto"}
    (folder / "job.json").write_text(json.dumps(job | {"model_cfg": {"num_layers": 40, "global_batch_size": 64}}))
    assert main(["plan", "job.json"]) == 0
    warnings = capsys.readouterr().err
    assert "global_batch_size is 64, but the command trains with 16" in warnings
    assert "num_layers is 40, but the command has 32" in warnings and "lora_rank is left out" in warnings


def test_a_fixed_accumulation_beside_a_varying_micro_batch_is_warned_of(init):
    job = init(
        "--gpus-per-node", "2", "--", "python", "t.py", "--b={micro_batch_size}", "--gradient_accumulation_steps=4"
    )
    assert job.framework is None and job.mp_degree is None and "would differ between trials" in init.output.err


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--lora_enable True --lora_r 128 --model_max_length 2048 --per_device_train_batch_size 1", {}),
        ("--use_peft --load_in_4bit --max_length 512 --per_device_train_batch_size 1", {"use_recompute": True}),
        (
            "--use_liger_kernel --max_length 32768 --per_device_train_batch_size 2 --fsdp full_shard",
            {"sharding_degree": 8, "sharding_stage": 3, "micro_batch_size": 2, "use_recompute": True},
        ),
    ],
    ids=["LoRA", "4 bits", "fused loss"],
)
def test_what_makes_a_training_fit_reaches_the_estimate(init, flags, layout):
    gpu = "H100" if "liger" in flags else "4090" if "4bit" in flags else "A100"
    job = init("--model", "llama", "--gpus-per-node", "8", "--gpu-name", gpu, "--", "torchrun", "t.py", *flags.split())
    without = job.model_cfg.model_copy(update={"lora_rank": None, "weight_bits": None, "fused_loss": False})
    wanted = {"sharding_degree": 1, "micro_batch_size": 1, "use_recompute": False, "offload": "none"} | layout
    chances = []
    for search in map(raytuner.Search, (job, job.model_copy(update={"model_cfg": without}))):
        (candidate,) = (c for c in search.candidates if wanted.items() <= c.as_dict().items())
        chances.append(search.estimate(candidate).chance_to_fit)
    assert chances[0] > 0.7 and chances[1] < 0.3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "end the line with the command"),
        ("bash train.sh", '"$@"'),
        ("sbatch train.sh", "--run-script"),
        ("--framework deepspeed -- deepspeed main.py --ds.zero_stage 3", "{sharding_stage}"),
        ("CUDA_VISIBLE_DEVICES=0,1 swift sft --model llama", "uses a device map"),
        ("USE_MCA=1 llamafactory-cli train factory.yaml", "uses USE_MCA"),
        ("llamafactory-cli train factory.yaml deepspeed=autotp.json", "uses tensor_parallel.autotp_size 2"),
        ("llamafactory-cli export factory.yaml", "does not train"),
    ],
)
def test_what_run_would_refuse_is_refused_with_the_way_out(command, message, folder, capsys):
    (folder / "train.sh").write_text("torchrun t.py --per_device_train_batch_size 1\n")
    assert main(["init", "--gpus-per-node", "2", *["--"] * (" -- " not in command), *command.split()]) == 2
    assert message in capsys.readouterr().err and not (folder / "job.yaml").exists()


def test_a_config_as_people_type_it(folder):
    clean = json.loads((folder / "llama/config.json").read_text())
    typed = clean | {
        "num_hidden_layers": 32.0,
        "hidden_size": "4096",
        "tie_word_embeddings": "FALSE",
        "hidden_act": "SiLU",
    }
    (folder / "typed.json").write_text(json.dumps({f" {key.upper()}": value for key, value in typed.items()}), "utf-16")
    assert model_shape("typed.json") == model_shape("llama")


def test_a_new_model_whose_sizes_are_config_overrides(init):
    command = "torchrun --nproc_per_node 2 run_clm.py --per_device_train_batch_size 2 --model_type gpt2"
    model = init("--", *command.split(), "--config_overrides", "n_layer=2,n_embd=128,n_head=4").model_cfg
    assert (model.num_layers, model.hidden_size, model.num_attention_heads) == (2, 128, 4)
