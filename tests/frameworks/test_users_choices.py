"""What the user chose stays in trials and in the best command, unless the job searches it."""

import json
from dataclasses import replace

import pytest

from raytuner import Candidate, InputError, load_job
from raytuner.build import JobParts
from raytuner.cli import main
from raytuner.core.documents import parse_yaml
from raytuner.node.orders import OrderWriter
from tests.frameworks.support import job_for, keys_of, line, render, values_of

ALL_AXES = {"dp_degree": "auto", "sharding_degree": "auto", "sharding_stage": "auto"}
NVME = {"device": "nvme", "nvme_path": "/fast"}
STAGE_2 = {"sharding_degree": 8, "sharding_stage": 2}

pytestmark = pytest.mark.usefixtures("folder")


def yaml_of(command, name):
    return parse_yaml(command.files[name], name)


def write_zero(folder, **zero):
    (folder / "ds.json").write_text(json.dumps({"zero_optimization": zero}))


@pytest.mark.parametrize("framework", ["deepspeed", "huggingface"])
def test_offload_stays_and_bars_the_layouts_that_lack_it(folder, framework):
    write_zero(folder, stage=2, offload_optimizer=NVME)
    job = job_for(framework, "python t.py --deepspeed ds.json", **ALL_AXES)
    assert values_of(job, "sharding_degree", "sharding_stage") == {(8, 1), (8, 2), (8, 3)}
    assert keys_of(render(job, **STAGE_2), "ds.json")["zero_optimization"] == {"stage": 2, "offload_optimizer": NVME}
    assert keys_of(render(job), "ds.json")["zero_optimization"] == {"stage": 2, "offload_optimizer": NVME}


def test_offload_is_changed_only_where_it_is_searched(folder):
    write_zero(folder, stage=3, offload_optimizer=NVME, offload_param=NVME)
    command = "python t.py --deepspeed ds.json"
    assert values_of(job_for("deepspeed", command, **ALL_AXES), "sharding_stage") == {3}
    job = job_for("deepspeed", command, offload="auto", **ALL_AXES)
    assert len(values_of(job, "sharding_degree", "sharding_stage", "offload")) == 4 + 3 + 1
    assert keys_of(render(job, offload="none", **STAGE_2), "ds.json")["zero_optimization"] == {"stage": 2}


def test_an_override_after_a_removed_flag_stays():
    assert render(job_for("deepspeed", "python t.py --resume last model.layers=80")).argv[2] == "model.layers=80"
    assert "ckpt" not in line(render(job_for("deepspeed", "python t.py --resume epoch=3-step=9.ckpt")))


def test_trls_file_is_edited_so_that_a_trial_neither_pushes_nor_resumes(folder):
    (folder / "sft.yaml").write_text(
        "push_to_hub: true\nresume_from_checkpoint: a\nuse_peft: true\ndeepspeed: ds_config.json"
    )
    job = job_for("huggingface", "trl sft --config sft.yaml --per_device_train_batch_size 9")
    trial, final = (render(job, is_final, micro_batch_size=2, **STAGE_2) for is_final in (False, True))
    keys = yaml_of(trial, "sft.yaml")
    assert (keys["use_peft"], keys["per_device_train_batch_size"], keys["deepspeed"]) == (True, 2, "/t/ds_config.json")
    assert not {"push_to_hub", "resume_from_checkpoint", "fsdp"} & keys.keys() and " 9 " not in line(trial)
    assert yaml_of(final, "sft.yaml")["push_to_hub"] is True


def test_a_config_flag_that_is_not_the_trainers_is_left_alone(folder):
    (folder / "model.json").write_text('{"hidden_size": 8}')
    command = render(job_for("huggingface", "python t.py --config model.json --cfg gone.yaml"))
    assert " --config model.json --cfg gone.yaml --per_device" in line(command) and not command.files


def test_llamafactory_gets_its_own_recompute_switch_and_keeps_other_overrides(folder):
    (folder / "a.yaml").write_text("finetuning_type: lora\n")
    job = job_for("huggingface", "llamafactory-cli train a.yaml lora_rank=4 gradient_accumulation_steps=7 output_dir=o")
    trial = render(job, dp_degree=8, use_recompute=False)
    assert trial.argv == ["llamafactory-cli", "train", "/t/a.yaml", "lora_rank=4"]
    assert yaml_of(trial, "a.yaml")["disable_gradient_checkpointing"] is True


def test_a_hydra_script_gets_overrides():
    trial = line(render(job_for("huggingface", "python t.py args.per_device_train_batch_size=9 lr=1"), dp_degree=8))
    assert trial.startswith(" python t.py lr=1 ++args.per_device_train_batch_size=1 ") and " --" not in trial


@pytest.mark.parametrize(("preset", "becomes"), [("zero3", "zero2"), ("zero2_offload", "zero2_offload")])
def test_swifts_presets(preset, becomes):
    assert f" --deepspeed {becomes} " in line(
        render(job_for("huggingface", f"swift pt --deepspeed {preset}"), **STAGE_2)
    )


def test_fsdp_keeps_its_form_and_its_wrap_policy(folder):
    (folder / "f.json").write_text('{"fsdp_transformer_layer_cls_to_wrap": "Block", "activation_checkpointing": true}')
    job = job_for(
        "huggingface", "python t.py --fsdp 'hybrid_shard auto_wrap' --fsdp_config f.json", nodes=2, **ALL_AXES
    )
    hybrid = render(job, dp_degree=2, nodes=2, **STAGE_2)
    assert " --fsdp hybrid_shard_zero2 auto_wrap " in line(hybrid) and values_of(job, "sharding_degree") == {1, 8, 16}
    assert keys_of(hybrid, "fsdp_config.json") == {
        "transformer_layer_cls_to_wrap": "Block",
        "activation_checkpointing": True,
    }
    assert " --gradient_checkpointing true " in line(render(job, dp_degree=16))
    newer = render(job_for("huggingface", "python t.py --fsdp --bf16"), **STAGE_2)
    assert " --fsdp --" in line(newer) and keys_of(newer, "fsdp_config.json") == {"reshard_after_forward": False}


def test_accelerates_plugins_are_tuned_in_a_copy_of_its_file(folder):
    (folder / "a.yaml").write_text("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_min_num_params: 5}\n")
    job = job_for("huggingface", "accelerate launch --config_file a.yaml -m train")
    sharded, plain = render(job, **STAGE_2), render(job, dp_degree=8)
    assert yaml_of(sharded, "a.yaml")["fsdp_config"] == {
        "fsdp_version": 2,
        "fsdp_min_num_params": 5,
        "fsdp_reshard_after_forward": False,
    }
    assert " --config_file /t/a.yaml -m train " in line(sharded) and "--multi_gpu" not in sharded.argv
    assert "--multi_gpu" in plain.argv and yaml_of(plain, "a.yaml") == {"distributed_type": "NO"}
    preset = render(job_for("huggingface", "trl sft --accelerate_config zero3"), nodes=2, **STAGE_2)
    settings = yaml_of(preset, "accelerate.yaml")["deepspeed_config"]
    assert (settings["zero_stage"], settings["zero3_init_flag"], settings["deepspeed_multinode_launcher"]) == (
        2,
        False,
        "standard",
    )


def test_a_deepspeed_scripts_own_flags_agree_with_the_layout():
    flags = "--deepspeed_config ds_config.json --zero-stage 3 --micro-batch-size 16 --global-batch-size 256"
    trial = line(render(job_for("deepspeed", f"python t.py {flags}"), micro_batch_size=2, **STAGE_2))
    assert trial.endswith(" --micro-batch-size 2 --global-batch-size 32 --zero-stage 2 ")
    with pytest.raises(InputError, match="a --batch_size of its own"):
        render(job_for("deepspeed", "python t.py --batch_size 4", micro_batch_size="auto"))


def test_lightning_keeps_the_arguments_of_its_strategy(folder):
    (folder / "c.yaml").write_text(
        "trainer:\n  strategy: {class_path: FSDPStrategy, init_args: {auto_wrap_policy: [Block]}}\n"
        "model: {init_args: {micro_batch_size: 9}}\nckpt_path: last\n"
    )
    job = job_for("lightning", "python main.py fit --config c.yaml")
    final = line(render(job, True, **STAGE_2))
    assert " --config c.yaml --model.micro_batch_size 1 " in final and "ckpt_path" not in final
    assert final.endswith(" --trainer.num_nodes 1 --trainer.strategy.sharding_strategy SHARD_GRAD_OP ")
    assert line(render(job, **STAGE_2)).endswith(" --ckpt_path null ")


@pytest.mark.parametrize(
    ("script", "axes", "message"),
    [
        ("python t.py --save $1", {}, 'does not pass "\\$@" on'),
        (
            'python t.py --use-distributed-optimizer "$@"',
            {"sharding_degree": "auto"},
            "sharding_degree cannot be searched",
        ),
    ],
)
def test_a_script_that_flags_cannot_reach_is_refused(folder, script, axes, message):
    (folder / "train.sh").write_text(script)
    with pytest.raises(InputError, match=f"{message}.*raytuner init --run-script -- bash train.sh"):
        render(job_for("megatron", "bash train.sh", **axes))


RESUMES = "--load c --tensor-model-parallel-size 2 --use-distributed-optimizer"
STAGE_1 = {"sharding_degree": 4, "sharding_stage": 1, "mp_degree": 2}
INTERLEAVED = STAGE_1 | {"pp_degree": 2, "vpp_degree": 2}
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"


@pytest.mark.parametrize(
    ("framework", "flags", "layout", "message"),
    [
        ("megatron", RESUMES, STAGE_1, None),
        ("megatron", RESUMES, STAGE_1 | {"mp_degree": 4}, "tensor parallelism from 2 to 4, so it cannot load"),
        ("megatron", f"{RESUMES} --no-load-optim", STAGE_1 | {"mp_degree": 4}, None),
        ("megatron", f"{RESUMES} {RESHARDABLE}", STAGE_1 | {"mp_degree": 4}, None),
        ("megatron", f"{RESUMES} {RESHARDABLE}", {"mp_degree": 4}, "drops the distributed optimizer"),
        ("megatron", f"{RESUMES} --pipeline-model-parallel-size 2", INTERLEAVED, "virtual pipeline stages from 1 to 2"),
        ("megatron", "--load c --num-experts 4 --expert-model-parallel-size 2", {}, "expert parallelism from 2 to 1"),
        ("megatron", "--load c --num-experts 4 --expert-model-parallel-size 2", {"dp_degree": 4, "ep_degree": 4}, None),
        ("megatron", "--load c --ckpt-format torch", {"mp_degree": 2}, "own layout and --ckpt-format torch_dist,"),
        ("megatron", "--save c", STAGE_2, "saves checkpoints as fsdp_dtensor"),
        ("huggingface", "--deepspeed ds_config.json --resume_from_checkpoint c", STAGE_2 | {"sharding_stage": 1}, None),
        ("huggingface", "--deepspeed ds_config.json --resume_from_checkpoint c", {"dp_degree": 8}, "cannot load"),
        ("huggingface", "", STAGE_2, "saves checkpoints in another form"),
        ("paddlenlp", "--resume_from_checkpoint c", {"mp_degree": 8}, "unified_checkpoint"),
    ],
)
def test_a_winner_that_does_not_suit_the_checkpoints_gets_a_warning(framework, flags, layout, message):
    editors = JobParts(job_for(framework, f"python t.py {flags}")).builder.editors
    cautions = [each for editor in editors for each in editor.cautions(replace(Candidate(), **layout))]
    assert [message in each for each in cautions] == [True] * bool(message)


def test_experts_of_a_checkpoint_are_measured_with_even_routing():
    def is_forced(flags):
        return (
            "--moe-router-force-load-balancing"
            in render(job_for("megatron", f"python p.py {flags}", {"num_experts": 4})).argv
        )

    assert is_forced("--load old --save new") and not is_forced("--load new --save new")


@pytest.mark.parametrize(
    ("version", "is_old", "fsdp"),
    [("4.46.3", True, " --fsdp shard_grad_op auto_wrap "), ("5.12.0", False, " --fsdp --")],
)
def test_the_installed_release_decides_on_the_warning_and_on_fsdps_flag(folder, version, is_old, fsdp):
    job = job_for("huggingface", f"{with_release(folder, 'transformers', version)} t.py")
    assert ["4.46.3 is older than 4.51" in each for each in JobParts(job).builder.warnings] == [True] * is_old
    assert fsdp in line(render(job, **STAGE_2))


@pytest.mark.parametrize(
    ("flags", "on_cpu", "value"),
    [("", True, "true"), ("", False, None), ("--use_cpu", True, None), ("--deepspeed '{}'", True, None)],
)
def test_the_trainers_ranks_join_on_logical_gpus(tmp_path, flags, on_cpu, value):
    keys = {"framework": "huggingface", "command": f"torchrun train.py {flags}", "model_cfg": {"num_layers": 1}}
    job = load_job(keys)
    writer = OrderWriter(JobParts(job).builder, JobParts(job).log_format, on_cpu, None)
    assert writer.orders(Candidate(), tmp_path).command.env.get("ACCELERATE_USE_CPU") == value


def with_release(folder, package, version):
    """Returns the Python of an environment that has this release."""
    (info := folder / f"env/lib/python3.11/site-packages/{package.replace('-', '_')}-{version}.dist-info").mkdir(
        parents=True
    )
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    (folder / "env/bin").mkdir()
    (folder / "env/bin/python").touch(0o700)
    return "env/bin/python"


@pytest.mark.parametrize(("version", "is_fsdps"), [("4.57.1", False), ("5.6.0", True)])
def test_fsdp_does_the_recompute_only_where_that_does_not_crash(folder, version, is_fsdps):
    job = job_for("huggingface", f"{with_release(folder, 'transformers', version)} t.py")
    command = render(job, use_recompute=True, **STAGE_2)
    assert ("activation_checkpointing" in "".join(command.files.values())) == is_fsdps
    assert (" --gradient_checkpointing true " in line(command)) != is_fsdps


@pytest.mark.parametrize(
    ("version", "flags", "is_added"),
    [("0.21.0", "--bf16", True), ("0.21.0", "--bf16 --grad-reduce-in-bf16", False), ("0.14.0", "--bf16", False)],
)
def test_megatrons_fsdp_is_told_the_type_of_its_gradients(folder, version, flags, is_added):
    job = job_for("megatron", f"{with_release(folder, 'megatron-core', version)} p.py {flags}")
    assert (" --megatron-fsdp-main-grads-dtype fp32 " in line(render(job, **STAGE_2))) == is_added


@pytest.mark.parametrize(
    ("own", "flags", "gpu", "layout", "expected"),
    [
        (None, "", "H100", {"mp_degree": 8}, "1"),
        ("32", "", "H100", {"mp_degree": 8}, "1"),
        ("32", "", "B200", {"mp_degree": 8}, "32"),
        ("32", "--overlap-moe-expert-parallel-comm", "H100", {"mp_degree": 2, "dp_degree": 4, "ep_degree": 4}, "32"),
        ("1", "", "H100", STAGE_2, "8"),
        ("32", "", "H100", STAGE_2, "32"),
        (None, "", "H100", {"dp_degree": 8}, None),
    ],
)
def test_the_users_connections_stay_wherever_megatron_allows_them(own, flags, gpu, layout, expected):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": own} if own else {}
    job = job_for("megatron", f"python p.py {flags}", {"num_experts": 4}, env=env, gpu_name=gpu)
    assert render(job, **layout).env.get("CUDA_DEVICE_MAX_CONNECTIONS") == expected


def test_a_flag_that_a_layout_cannot_have_is_named(folder, capsys):
    job = job_for("megatron", "python p.py --lr 1 --overlap-param-gather --tp-comm-overlap --micro-batch-size 3")
    assert JobParts(job).builder.removed_settings(Candidate(mp_degree=8)) == ["--overlap-param-gather"]
    (folder / "job.json").write_text(
        job.model_dump_json(include={"framework", "command"})[:-1] + ', "gpus_per_node": 1}'
    )
    assert main(["plan", "job.json", "--set", "model_cfg={num_layers: 2, global_batch_size: 2}"]) == 0
    assert "--overlap-param-gather, --tp-comm-overlap: removed in every layout shown" in capsys.readouterr().out


def test_a_script_with_windows_line_ends_is_refused_with_the_way_to_convert_it(folder):
    (folder / "train.sh").write_bytes(b'#!/bin/bash\r\npython t.py \\\r\n "$@"\r\n')
    with pytest.raises(InputError, match=r"Windows \(CRLF\) line ends.*sed -i"):
        render(job_for("megatron", "bash train.sh"))
