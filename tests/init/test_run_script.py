"""`init --run-script`, on scripts that are shaped like those that trainers ship."""

import sys

import psutil
import pytest

from raytuner.cli import main

MODEL = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 256 --micro-batch-size 1"


def script(folder, text):
    (folder / "train.sh").write_text(f"#!/bin/bash\n{text}\n")


@pytest.fixture(autouse=True)
def nothing_is_left(folder):
    yield
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder) and p != psutil.Process()]


def test_the_command_its_variables_and_its_folder_are_learned_and_the_script_goes_no_further(init, folder):
    (folder / "code").mkdir()
    script(
        folder,
        "export NCCL_DEBUG=WARN HF_TOKEN=hf_secret MASTER_PORT=1\ncd code\n"
        "GPUS=$(python -c 'print(2 * 2)')\npython tools/preprocess_data.py && touch ../prepared\n"
        f'ARGS=({MODEL} --global-batch-size $((GPUS * 4)) --save "$1")\n'
        'torchrun --nproc_per_node $GPUS pretrain_gpt.py "${ARGS[@]}" 2>&1 | tee log\ntouch ../after',
    )
    job = init("--run-script", "--", "bash", "train.sh", "my checkpoints")
    assert (
        job.command[:4] == ("torchrun", "--nproc_per_node", "4", "pretrain_gpt.py")
        and job.command[-1] == "my checkpoints"
    )
    assert (job.framework, job.gpus_per_node, job.model_cfg.global_batch_size) == ("megatron", 4, 16)
    assert (job.env, job.cwd) == ({"NCCL_DEBUG": "WARN"}, str(folder / "code"))
    assert "HF_TOKEN is a secret" in init.output.err and "preprocess_data.py` was not run" in init.output.err
    assert (folder / "prepared").exists() and not (folder / "after").exists()


@pytest.mark.parametrize(
    "line",
    [
        "srun --label python pretrain_gpt.py $ARGS",
        'srun bash -c "torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE pretrain_gpt.py $ARGS"',
    ],
)
def test_an_sbatch_script(init, folder, line):
    directives = "#SBATCH --nodes=2\n#SBATCH --gres=gpu:4  # per node\n"
    head = (
        'head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)\n[ "$(srun -w $head echo up)" = up ] || exit 1'
    )
    script(folder, f'{directives}{head}\nARGS="{MODEL}"\n{line}')
    job = init("--run-script", "--", "sbatch", "-J", "mine", "train.sh")
    assert (job.nodes, job.gpus_per_node, job.model_cfg.global_batch_size) == (2, 4, 8)
    assert job.command[0] in ("python", "torchrun")


def test_a_launcher_that_is_called_by_its_path_is_stopped_too(init, folder):
    (folder / "torchrun").write_text(f"#!{sys.executable}\nimport time\ntime.sleep(3)\nopen('trained', 'w')\n")
    (folder / "torchrun").chmod(0o700)
    script(folder, f"nohup $PWD/torchrun --nproc_per_node 2 pretrain_gpt.py {MODEL} &")
    assert init("--run-script", "--", "./train.sh").command[0] == str(folder / "torchrun")
    assert not (folder / "trained").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo no data; exit 3", "ended with code 3 without starting a training. Its last lines:\nno data"),
        ("ssh other torchrun t.py", "through ssh"),
        ("export A=1\r\ntorchrun t.py \\\r\n --lr 1\r", "Windows (CRLF) line ends"),
    ],
)
def test_a_script_that_cannot_be_followed(folder, capsys, text, message):
    script(folder, text)
    assert main(["init", "--run-script", "--", "train.sh"]) == 2
    assert message in capsys.readouterr().err


def test_a_config_that_the_script_removes_again_is_kept_beside_the_job(init, folder):
    script(
        folder,
        "CONFIG=$(mktemp --suffix .json)\ntrap 'rm -f $CONFIG' EXIT\n"
        """echo '{"zero_optimization": {"stage": 3}}' > $CONFIG\n"""
        "torchrun --nproc_per_node 2 train.py --model_name_or_path llama --deepspeed $CONFIG",
    )
    job = init("--run-script", "--", "bash", "train.sh")
    assert [job.command[-1]] == [str(path) for path in (folder / "job-files").iterdir()]
    assert job.current_layout["sharding_stage"] == 3
