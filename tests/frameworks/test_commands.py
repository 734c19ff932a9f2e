"""The flags, files and launchers of each framework."""

import json
import shlex

import pytest

from raytuner import Candidate, InputError
from raytuner.build import JobParts
from raytuner.session.best_command import export_command
from raytuner.session.fingerprint import job_fingerprint
from tests.frameworks.support import job_for, keys_of, line, render
from tests.support import launchable_builder

TITAN = "python -m torchtitan.train --module my.recipes --config big"


def exported(job, folder, **axes):
    parts, layout = JobParts(job), Candidate(global_batch_size=32, **axes)
    return export_command(parts.builder, layout, folder / "best", parts.framework.uses_paddle_launcher)


def test_megatron_replaces_each_spelling_and_drops_what_conflicts():
    job = job_for(
        "megatron",
        "python p.py --tensor-model-parallel-size=8 --lr 1e-4 --micro-batch-size 9 --micro-batch-size 7 "
        "--num-layers-per-virtual-pipeline-stage 2 --recompute-modules mlp moe --recompute-method block "
        "--overlap-param-gather --tp-comm-overlap --seed -1",
    )
    text = line(render(job, dp_degree=8, use_recompute=True, recompute_granularity="core_attn"))
    assert text.startswith(
        " python p.py --lr 1e-4 --recompute-modules mlp moe --seed -1 --tensor-model-parallel-size 1 "
    )
    assert text.count("--micro-batch-size") == 1 and " --recompute-granularity selective " in text
    assert not any(word in text for word in ("virtual", "method", "overlap", "--sequence-parallel"))


def test_recompute_that_the_job_does_not_search_stays_the_users():
    assert "--recompute-activations" in render(job_for("megatron", "python p.py --recompute-activations")).argv


def test_megatron_trials_save_and_load_nothing_but_the_best_command_does(folder):
    job = job_for("megatron", "python p.py --save out --load=out --log-interval 100 --step-batch-size-schedule 0:8")
    trial = line(render(job, mp_degree=8))
    assert " out " not in trial and "=out" not in trial and "schedule" not in trial
    assert " --exit-interval 20 --log-interval 1 " in trial and " --global-batch-size 32 " in trial
    best = exported(job, folder, mp_degree=8)["shell_command"]
    assert best.startswith(
        "CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nproc-per-node=8 --no-python python p.py --save out"
    )
    assert "--load=out --log-interval 100" in best and "--exit-interval" not in best and "--global-batch" not in best


def test_megatron_gets_experts_context_and_fsdp():
    job = job_for("megatron", model={"num_experts": 8}, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    command = render(job, sharding_degree=4, sharding_stage=3, cp_degree=2, ep_degree=4)
    assert " --context-parallel-size 2 --expert-model-parallel-size 4 --num-experts 8 " in line(command)
    assert "optim_grads_params" in command.argv and command.env["CUDA_DEVICE_MAX_CONNECTIONS"] == "8"


@pytest.mark.parametrize(("layers", "layout"), [(10, "Et*2|t*3|t*3|t*2L"), (11, "Et*3|t*3|t*3|t*2L")])
def test_megatron_spares_the_outer_stages_of_an_uneven_pipeline(layers, layout):
    job = job_for("megatron", model={"num_layers": layers}, uneven_pipeline=True)
    assert f" --pipeline-model-parallel-layout {layout} " in line(render(job, pp_degree=4))


def test_deepspeed_edits_a_copy_and_the_scripts_own_flags(folder):
    own = {"zero_optimization": {"stage": 3, "offload_param": {}, "overlap_comm": True}, "wandb": {"enabled": True}}
    (folder / "a.json").write_text(json.dumps(own))
    job = job_for("deepspeed", "python t.py --deepspeed --deepspeed_config=a.json --max-steps 900 --output_dir real")
    axes = {"sharding_degree": 8, "sharding_stage": 2, "micro_batch_size": 2, "ep_degree": 2}
    trial, final = render(job, **axes), render(job, True, **axes)
    assert line(trial) == " python t.py --deepspeed --deepspeed_config=/t/a.json --max-steps 22 --output_dir /t/output "
    layout = {
        "zero_optimization": {"stage": 2, "overlap_comm": True},
        "train_batch_size": 32,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "expert_parallel": {"enabled": True, "autoep_size": 2},
    }
    assert keys_of(trial, "a.json") == layout | {"steps_per_print": 1, "log_level": "info"}
    assert keys_of(final, "a.json") == layout | {"wandb": {"enabled": True}}


def test_deepspeed_without_a_file_gets_one():
    command = render(job_for("deepspeed"), dp_degree=8)
    assert command.argv[2:] == ["--deepspeed_config", "/t/ds_config.json"] and len(command.files) == 1


def test_run_cmd_has_the_last_word_in_the_same_file(folder):
    run_cmd = {"search_stage": {"steps": ["pretrain_argument.json", "max_steps", 50]}}
    job = job_for("paddlenlp", "python t.py pretrain_argument.json", run_cmd=run_cmd)
    keys = keys_of(render(job, mp_degree=8), "pretrain_argument.json")
    assert (keys["max_steps"], keys["tensor_parallel_degree"], keys["output_dir"]) == (50, 8, "/t/output")


def test_the_trainer_switches_between_ddp_and_fsdp():
    job = job_for("huggingface", "python t.py --fsdp 'full_shard offload' --per-device-train-batch-size=9 --do_eval")
    plain = line(render(job, dp_degree=8, use_recompute=True))
    assert "fsdp" not in plain and "=9" not in plain and "do_eval" not in plain
    assert " --gradient_accumulation_steps 4 --gradient_checkpointing true " in plain
    sharded = render(job, sharding_degree=8, sharding_stage=2, use_recompute=True)
    assert " --fsdp shard_grad_op offload --gradient_checkpointing true " in line(sharded)


def test_a_file_named_inside_the_arguments_file_is_copied_too(folder):
    (folder / "args.yaml").write_text("deepspeed: ds_config.json  # kept\nresume_from_checkpoint: real/last\n")
    job = job_for("huggingface", "python t.py args.yaml")
    text = render(job, sharding_degree=8, sharding_stage=3).files["args.yaml"]
    assert 'deepspeed: "/t/ds_config.json"' in text and "save_strategy: 'no'" in text and "resume" not in text
    exported(job, folder, sharding_degree=8, sharding_stage=3)
    text = (folder / "best/args.yaml").read_text()
    assert f"{folder}/best/ds_config.json" in text and "real/last" in text and "save_strategy" not in text
    assert json.loads((folder / "best/ds_config.json").read_text())["zero_optimization"] == {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
    }


def test_torchtitan_gets_a_recipe_on_the_python_path(folder):
    job = job_for("torchtitan", f"{TITAN} --resume-step 5", env={"PYTHONPATH": "/mine"})
    trial = render(job, pp_degree=2, vpp_degree=2, sharding_degree=4, sharding_stage=2)
    assert trial.argv[3:] == ["--module", "raytuner_recipe", "--config", "trial", "--output-dir", "/t/output"]
    source = trial.files["raytuner_recipe.py"]
    compile(source, "recipe", "exec")
    assert "'module': 'my.recipes'" in source and "'num_pp_microbatches': 8" in source
    best = exported(job, folder, dp_degree=8)["shell_command"]
    assert best.startswith(f"PYTHONPATH={folder}/best:/mine torchrun") and "--resume-step 5" in best


def test_paddlenlp_runs_per_rank_and_is_exported_with_its_launcher(folder):
    command = "python -u -m paddle.distributed.launch --gpus 0,1 run.py pretrain_argument.json --sharding stage3"
    job = job_for("paddlenlp", command)
    trial = render(job, sharding_degree=4, sharding_stage=2, cp_degree=2)
    assert trial.argv == ["python", "-u", "run.py", "/t/pretrain_argument.json"]
    keys = keys_of(trial, "pretrain_argument.json")
    assert (keys["sharding"], keys["context_parallel_degree"], keys["max_steps"]) == ("stage2", 2, 20)
    best = exported(job, folder, dp_degree=8)["shell_command"]
    assert best.startswith("python -m paddle.distributed.launch --nproc_per_node=8 run.py ")


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        (
            "torchrun --standalone --nproc-per-node 1 --rdzv_endpoint=a:1 --local-ranks-filter 0 -m",
            "torchrun --nproc_per_node=4 --nnodes=2 --node_rank={node_rank} --master_addr={master_addr} "
            "--master_port={master_port} -m",
        ),
        (
            "accelerate launch --multi_gpu --num_processes=3 --gpu_ids 0,1 --mixed_precision bf16",
            "accelerate launch --num_processes=8 --num_machines=2 --machine_rank={node_rank} --main_process_ip="
            "{master_addr} --main_process_port={master_port} --gpu_ids=all --multi_gpu --mixed_precision bf16",
        ),
        (
            "deepspeed --no_local_rank --num_gpus 1 -H hosts",
            "deepspeed --hostfile=/t/hostfile --node_rank={node_rank} --master_addr={master_addr} "
            "--master_port={master_port} --include=node0:{devices}@node1:{devices} --no_ssh --no_local_rank",
        ),
    ],
)
def test_a_launcher_gets_the_trials_shape_and_the_script_keeps_its_flags(launcher, expected):
    command = render(job_for("huggingface", f"{launcher} train --num_gpus 5 --nnodes 7"), dp_degree=8, nodes=2)
    assert line(command).startswith(f" {expected} train --num_gpus 5 --nnodes 7 --per_device")
    assert command.files.get("hostfile") == ("node0 slots=128\nnode1 slots=128\n" if "-H" in launcher else None)


def test_only_the_exported_deepspeed_launcher_is_told_the_gpu_count(folder):
    job = job_for("deepspeed", "deepspeed --num_gpus=1 t.py")
    assert "--num_gpus" not in line(render(job, dp_degree=8))
    assert shlex.split(exported(job, folder, dp_degree=8)["shell_command"])[1] == "--num_gpus=8"


@pytest.mark.parametrize(
    ("framework", "command", "message"),
    [
        ("torchtitan", "python -m torchtitan.train --job.config_file a.toml", "needs --module and --config"),
        ("megatron", ["bash", "-c", "python p.py"], "inside `bash -c`"),
        ("megatron", "deepspeed p.py --deepspeed --zero-stage 1", "belongs to Megatron-DeepSpeed"),
        ("deepspeed", "deepspeed main.py --zero_stage 3 --deepspeed", "builds DeepSpeed's settings itself"),
        ("deepspeed", "python t.py --deepspeed_config gone.json", "'gone.json' in the command does not exist"),
        ("huggingface", "swift sft --sequence_parallel_size 4", "uses sequence_parallel_size 4"),
        ("lightning", "python m.py fit --trainer.strategy ModelParallelStrategy", "does not tune"),
        ("huggingface", "python t.py --use_cpu --deepspeed ds_config.json", "ignores DeepSpeed"),
        ("huggingface", "python t.py --fsdp_config {x", "not valid JSON"),
    ],
)
def test_a_command_that_cannot_be_tuned_is_refused_at_once(framework, command, message, folder):
    with pytest.raises(InputError, match=message):
        launchable_builder(job_for(framework, command))


def test_a_plan_only_warns_of_a_missing_file():
    (warning,) = JobParts(job_for("deepspeed", "python t.py --deepspeed_config gone.json")).builder.warnings
    assert "gone.json" in warning


def test_results_do_not_outlive_the_framework_or_its_files(folder):
    def fingerprint(framework, **keys):
        keys["metric_cfg"] = {"name": "x", "OptimizationDirection": "Maximize"}
        job = job_for(framework, "python t.py --ds_config ds_config.json", **keys)
        return str(job_fingerprint(job, JobParts(job).builder))

    seen = [*map(fingerprint, (None, "megatron", "deepspeed")), fingerprint("megatron", uneven_pipeline=True)]
    (folder / "ds_config.json").write_text("{}")
    assert len({*seen, fingerprint("deepspeed")}) == 5


def test_under_fp16_trials_start_at_a_loss_scale_that_trains(tmp_path):
    megatron = job_for("megatron", "python pretrain_gpt.py --fp16 --initial-loss-scale 4294967296")
    assert " --initial-loss-scale 1024 " in line(render(megatron))
    assert " --initial-loss-scale 4294967296 " in line(render(megatron, is_final=True))
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": true, "initial_scale_power": 32}}')
    deepspeed = job_for("deepspeed", f"python train.py --deepspeed_config {tmp_path / 'ds.json'}")
    powers = [keys_of(render(deepspeed, final), "ds.json")["fp16"]["initial_scale_power"] for final in (False, True)]
    assert powers == [10, 32]
